"""OpenAI's batch files, in and out."""

import json
import shutil

import pytest

from support.builtin import reference_logprobs
from support.data import ROOMY, make_job, run_table, write_lines
from support.jobs import tokenmill
from support.models import CHAT_TEMPLATE
from tokenmill import read_results
from tokenmill.checkpoint.tokenizer import Tokenizer
from tokenmill.cluster.placement import RankHost
from tokenmill.errors import InvalidJob
from tokenmill.inputs.dataset import open_dataset
from tokenmill.job.load import load_job
from tokenmill.runtime.openai_batch import fit_to_batch
from tokenmill.runtime.options import RunOptions
from tokenmill.runtime.preflight import preflight
from tokenmill.runtime.resolve import resolve

HI = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]


def chat(**body):
    return {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": {"messages": HI, **body}}


def text(**body):
    return {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": {"prompt": "ba", **body}}


@pytest.fixture(scope="module")
def model(quick_model, tmp_path_factory):
    folder = shutil.copytree(quick_model, tmp_path_factory.mktemp("batch") / "with-tools")
    (folder / "chat_template.jinja").write_text("{% if tools %}{{ tools[0].function.name }}{% endif %}" + CHAT_TEMPLATE)
    return folder


@pytest.fixture
def reaching(tmp_path, model):
    """For each line, its prompt's text and its sampling as the engine gets them; or its error."""

    def run(*lines, resolver=resolve, **sections):
        job, seen = make_job(write_lines(tmp_path / "a.jsonl", lines), model, **sections), {}
        job, _ = fit_to_batch(job, open_dataset(job), resolver)

        def answer(request):
            seen[request.row] = Tokenizer(model).decode([request.input_ids.tolist()])[0], request.sampling
            return [{"output_ids": [], "finish_reason": "stop"}] * request.sampling.num_samples

        errors = {line["row"]: line["error"] for line in run_table(job, answer, ROOMY).to_pylist()}
        return [errors[row] or seen[row] for row in range(len(lines))]

    return run


def test_each_body_has_its_own_options_over_the_jobs_and_openais_defaults(reaching):
    schema = {"type": "json_schema", "json_schema": {"name": "x", "strict": True, "schema": {"type": "integer"}}}
    own = {"temperature": 0.5, "n": 2, "max_completion_tokens": 7, "stop": '["]', "seed": -1, "response_format": schema}
    harmless = {"model": "gpt-4o", "user": "u", "stream": False, "logit_bias": {}, "logprobs": False, "top_p": None}
    (_, first), (_, second) = reaching(chat(**own), chat(**harmless), sampling={"top_p": 0.9})
    assert (first.temperature, first.n, first.max_tokens, first.stop, first.top_p) == (0.5, 2, 7, ('["]',), 0.9)
    assert (first.seed, first.json_schema) == (2**63 - 1, '{"type": "integer"}')
    assert (second.temperature, second.top_p, second.json_schema) == (1, 0.9, None) and second.max_tokens > 10**6
    ((_, third),) = reaching(chat(), sampling={"max_tokens": 9, "temperature": 0})
    assert (third.max_tokens, third.temperature) == (9, 0)


def test_prompts_of_each_kind(reaching):
    lines = chat(), chat(tools=TOOLS), chat(tools=TOOLS, tool_choice="none"), text(), text(prompt=[[1, 2]])
    plain = "<s>user: Hi\nassistant:"
    assert [prompt for prompt, _ in reaching(*lines)] == [plain, f"f{plain}", plain, "<s>ba", "<s></s>"]


def test_what_cannot_be_honoured_fails_its_own_line_by_name(reaching):
    strict = [{"type": "function", "function": {"name": "f", "strict": True}}]
    causes = {
        "body.logit_bias cannot": chat(logit_bias={"5": 9}),
        "body.tool_choice cannot": chat(tools=TOOLS, tool_choice="required"),
        "body.parallel_tool_calls cannot": chat(tools=TOOLS, parallel_tool_calls=False),
        "strict cannot": chat(tools=strict),
        "does not read reasoning_effort": chat(reasoning_effort="low"),
        "body.temprature cannot": chat(temprature=1),
        "body.temperature) should be": chat(temperature=-1),
        "body.response_format should": chat(response_format={"type": "grammar"}),
        "max_completion_tokens differ": chat(max_tokens=1, max_completion_tokens=2),
        "logprobs: true": chat(top_logprobs=3),
        "body.echo cannot": text(echo=True),
        "body.tools cannot": text(tools=TOOLS),
        "several prompts": text(prompt=["a", "b"]),
        "a list of messages": chat(messages="Hi"),
        "has no messages": chat(messages=None),
        "/v1/embeddings": chat() | {"url": "/v1/embeddings"},
        "JSON object": chat() | {"body": "Hi"},
    }
    *errors, good = reaching(*causes.values(), chat())
    assert [cause for cause, error in zip(causes, errors, strict=True) if cause not in error] == []
    assert good[0].endswith("assistant:")


def test_an_option_that_the_backend_lacks_fails_only_the_lines_that_have_it(reaching):
    def resolver(job):
        if job.sampling.uses("min_p") or job.sampling.top_logprobs > 2:
            raise InvalidJob("it cannot")
        return resolve(job)

    lines = chat(min_p=0.1), chat(logprobs=True, top_logprobs=5), chat(top_p=0.5, logprobs=True, top_logprobs=2.0)
    *errors, (_, sampling) = reaching(*lines, resolver=resolver)
    assert errors == [f"this job's backend cannot honour {option}" for option in ("min_p", "top_logprobs")]
    assert (sampling.top_p, sampling.top_logprobs) == (0.5, 2)


def test_further_lines_with_other_options_leave_it_the_same_job(tmp_path, model):
    path = write_lines(tmp_path / "a.jsonl", [chat(), chat(top_p=0.5)])
    jobs = (make_job(path, model, input={"limit": limit}) for limit in (1, 2))
    first, second = (preflight(job, RunOptions(), [RankHost.here("cpu")]) for job in jobs)
    assert first.job.sampling != second.job.sampling and first.fingerprint.settings == second.fingerprint.settings


def test_a_batch_runs_as_it_is_and_exports_its_output_file(tmp_path, model):
    schema = {"type": "json_schema", "json_schema": {"schema": {"const": {"a": 1}}}}
    lines = [
        chat(max_tokens=3, n=2, logprobs=True, top_logprobs=2),
        text(max_tokens=4, temperature=0, logprobs=1),
        chat(logit_bias={"5": 9}),
        chat(response_format=schema),
    ]
    write_lines(tmp_path / "in.jsonl", [line | {"custom_id": f"id-{row}"} for row, line in enumerate(lines)])
    job = tmp_path / "job.yaml"
    job.write_text(f"input: {{path: in.jsonl}}\noutput: {{path: out}}\nengine: {{model: {model}}}\nmax_error_rate: 1")
    assert "Row 0: Hi\n" in tokenmill("run", job)
    tokenmill("export", tmp_path / "out", tmp_path / "done.jsonl", "--as", "openai-batch")
    done = list(map(json.loads, (tmp_path / "done.jsonl").read_text().splitlines()))
    assert [line["custom_id"] for line in done] == ["id-0", "id-1", "id-2", "id-3"]
    assert (done[2]["response"], done[2]["error"]["code"]) == (None, "bad_option")
    sampled, continued, _, constrained = (line["response"] and line["response"]["body"] for line in done)
    results, tokenizer = list(read_results(tmp_path / "out")), Tokenizer(model)

    assert (sampled["object"], sampled["model"]) == ("chat.completion", "with-tools")
    assert sampled["usage"]["total_tokens"] == results[0].num_prompt_tokens + 6
    for choice, result in zip(sampled["choices"], results[:2], strict=True):
        assert (choice["index"], choice["finish_reason"]) == (result.sample, "length")
        scores = choice["logprobs"]["content"]
        spelt = bytes(byte for score in scores for byte in score["bytes"]).decode(errors="replace")
        assert spelt == choice["message"]["content"] == result.output_text
        assert [len(score["top_logprobs"]) for score in scores] == [2, 2, 2]

    (choice,), (prompt,), answer = continued["choices"], tokenizer.encode(["ba"]), results[2].output_ids
    reference = reference_logprobs(model, prompt + answer)[len(prompt) - 1 : -1]
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(reference.max(1), abs=2e-4)
    assert (continued["object"], choice["text"]) == ("text_completion", results[2].output_text)

    (choice,) = constrained["choices"]
    assert (json.loads(choice["message"]["content"]), choice["logprobs"]) == ({"a": 1}, None)
    as_it_ran = load_job(tmp_path / "out" / "job.yaml")
    assert fit_to_batch(as_it_ran, open_dataset(as_it_ran), resolve)[0] == as_it_ran


def test_other_files_with_these_columns_are_no_batches(tmp_path):
    for row in ({"custom_id": 1, "body": "Dear Ann"}, {"custom_id": "a", "body": {"n": 1}, "prompt": "Hi"}):
        assert open_dataset(make_job(write_lines(tmp_path / "a.jsonl", [row]))).layout.kind == "text"


def test_a_tokens_bytes_may_be_part_of_a_character(model):
    tokenizer, whole = Tokenizer(model), "ba é\x7f\xad😀\n"
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode([whole], is_chat=True)[0])) == whole.encode()
