import json
import re
import shutil

import pyarrow as pa
import pytest

from support.data import CONTEXT, LIMITS, ROOMY, echo, make_job, prompts_of, run_table, write_parquet
from support.jobs import write_bare_model
from tokenmill.checkpoint.locate import locate_model
from tokenmill.checkpoint.tokenizer import load_tokenizer
from tokenmill.errors import InvalidJob
from tokenmill.executors.batches import unpack_requests
from tokenmill.inputs.dataset import open_dataset
from tokenmill.job.engine import Engine
from tokenmill.rows.prepare import Preparer


@pytest.fixture
def tokenizer(tiny_model):
    return load_tokenizer(locate_model(Engine(model=str(tiny_model))))


@pytest.fixture
def prepare(tmp_path, tiny_model):
    def run(columns, limits=LIMITS, **sections):
        job = make_job(write_parquet(tmp_path / "a.parquet", columns), tiny_model, **sections)
        dataset = open_dataset(job)
        (window,) = dataset.windows()
        prepared = Preparer(job, dataset.layout, locate_model(job.engine), limits).prepare(window)
        errors = {error["row"]: f"{error['error_code']}: {error['error']}" for error in prepared.errors.to_pylist()}
        return list(unpack_requests(prepared.requests, job.sampling)), errors

    return run


def test_a_prompt_that_the_cache_cannot_hold_is_too_long_but_no_answer_is_shortened(prepare):
    columns, limits, sampling = {"input_ids": [[5] * 31, [5] * 32]}, ROOMY.with_cache(32), {"max_tokens": 9}
    (request,), errors = prepare(columns, limits, sampling=sampling)
    assert request.max_tokens == 9 and re.match("prompt_too_long: .* is 31, as the KV cache holds no more", errors[1])
    requests, _ = prepare(columns, limits, sampling=sampling, input={"too_long": "keep_end"})
    assert [(len(request.input_ids), request.max_tokens) for request in requests] == [(31, 9), (23, 9)]


def test_bad_rows_name_their_cause_and_harm_no_other(prepare):
    rows = [[5], None, [], [5, 384], [-1], [5, None], [5] * CONTEXT, [5] * 2000, [383] * (CONTEXT - 1)]
    requests, errors = prepare({"input_ids": rows}, input={"max_row_mb": 0.004}, sampling={"max_tokens": 9})
    assert [(r.row, r.input_ids.tolist(), r.max_tokens) for r in requests] == [(0, rows[0], 9), (8, rows[8], 1)]
    assert errors == {
        1: "null_prompt: the prompt is null",
        2: "empty_prompt: the prompt is empty",
        3: "bad_token_id: token 1 is 384, but the vocabulary's ids are 0 to 383",
        4: "bad_token_id: token 0 is -1, but the vocabulary's ids are 0 to 383",
        5: "bad_token_id: token 1 is null, but the vocabulary's ids are 0 to 383",
        6: "prompt_too_long: the prompt has 64 tokens, and the limit is 63; see input.too_long",
        7: "row_too_large: the prompt is larger than input.max_row_mb (0.004 MiB)",
    }


def test_an_id_that_would_wrap_into_the_vocabulary_is_refused(tmp_path, tiny_model):
    path = write_parquet(
        tmp_path / "a.parquet", {"input_ids": pa.array([[2**32 + 5], [2**64 - 1], [5]], pa.list_(pa.uint64()))}
    )
    assert prompts_of(path, tiny_model) == ["bad_token_id", "bad_token_id", [5]]


def test_a_prompt_that_is_only_scored_may_fill_the_context(prepare):
    requests, errors = prepare({"input_ids": [[5] * CONTEXT]}, sampling={"max_tokens": 0, "prompt_logprobs": True})
    assert ([request.max_tokens for request in requests], errors) == ([0], {})


@pytest.mark.parametrize(("max_tokens", "kept"), [(10, 54), (1000, 32)])
def test_truncation_leaves_room_for_the_answer_and_spares_rows_that_fit(prepare, max_tokens, kept):
    long, fitting = list(range(100)), list(range(60))
    for how, expected in [("keep_start", long[:kept]), ("keep_end", long[-kept:])]:
        columns = {"input_ids": [long, None, fitting]}
        requests, _ = prepare(columns, input={"too_long": how}, sampling={"max_tokens": max_tokens})
        assert [(r.input_ids.tolist(), r.max_tokens) for r in requests] == [(expected, CONTEXT - kept), (fitting, 4)]


@pytest.mark.parametrize("words", [100, 50_000])
def test_truncated_text_keeps_its_bos_however_long_it_is(prepare, tokenizer, words):
    text = " ".join(map(str, range(words)))
    (ids,) = tokenizer.encode([text])
    for how, expected in [("keep_start", ids[:54]), ("keep_end", [1, *ids[-53:]])]:
        (request,), _ = prepare({"text": [text]}, input={"too_long": how}, sampling={"max_tokens": 10})
        assert request.input_ids.tolist() == expected
    assert ("far more than 63" in prepare({"text": [text]})[1][0]) == (words > 100)


def test_bad_text_and_bad_messages(tmp_path, tiny_model, tokenizer):
    texts = pa.array([b"ba", b"", None, b"\xff", b"x" * 5000]).view(pa.string())
    path = write_parquet(tmp_path / "a.parquet", {"text": texts})
    expected = [*tokenizer.encode(["ba"]), "empty_prompt", "null_prompt", "bad_text", "row_too_large"]
    assert prompts_of(path, tiny_model, input={"max_row_mb": 0.004}, output={"columns": []}) == expected

    chats = [[{"role": "user", "content": "ba"}], [], None, [{"role": "user"}], [{"content": "ba"}], [None]]
    expected = [*tokenizer.encode(["user: ba\nassistant:"]), "empty_prompt", "null_prompt", *["bad_messages"] * 3]
    assert prompts_of(write_parquet(tmp_path / "b.parquet", {"messages": chats}), tiny_model) == expected
    as_strings = write_parquet(tmp_path / "c.parquet", {"messages": [chat and json.dumps(chat) for chat in chats[:1]]})
    assert prompts_of(as_strings, tiny_model) == expected[:1]


def test_templates(prepare, tokenizer):
    columns = {"Review text": ["<b>{{ 1 }}", "ki", None], "range": [1, None, 3], "tags": [["a", "b"], [], []]}
    text = "{{ Review_text }}{% if range %} #{{ range + 1 }}{% endif %} {{ tags | join('+') }}\n"
    requests, errors = prepare(columns, ROOMY, input={"template": text})
    assert tokenizer.decode([r.input_ids.tolist() for r in requests]) == ["<s><b>{{ 1 }} #2 a+b\n", "<s>ki \n"]
    hint = "To allow that, write Review_text | default('')"
    assert errors == {2: f"template_error: input.template: Review_text is null or an empty cell. {hint}"}

    chat = [{"role": "system", "content": "Hi"}, {"role": "user", "content": "{{ Review_text | default('-') }}"}]
    requests, _ = prepare(columns, ROOMY, input={"template": chat})
    assert tokenizer.decode([requests[2].input_ids.tolist()]) == ["<s>system: Hi\nuser: -\nassistant:"]


@pytest.mark.parametrize(
    ("template", "error"),
    [
        ("{{ q.__class__.__mro__ }}", "template_error: .* is unsafe"),
        ("{{ q | center(10**10) }}", "template_error: .* too long"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{{ q }}{% endfor %}{% endfor %}", "row_too_large"),
    ],
)
def test_templates_are_sandboxed(prepare, template, error):
    assert re.match(error, prepare({"q": ["ba"]}, input={"template": template, "max_row_mb": 0.01})[1][0])


def test_what_would_fail_every_row_is_refused(prepare, tmp_path):
    with pytest.raises(InvalidJob, match=r"input\.template, line 1"):
        prepare({"q": ["ba"]}, input={"template": "{{ q"})
    with pytest.raises(InvalidJob, match=r"has no tokenizer\. Set engine\.tokenizer"):
        prepare({"q": ["ba"]}, engine={"model": write_bare_model(tmp_path / "bare"), "weights": "random"})


def test_options_from_columns(prepare):
    columns = {
        "input_ids": [[5]] * 6,
        "budget": [3.0, None, -1.0, 2.5, 3.0, 3.0],
        "heat": ["0.5", "1", "1", "1", "hot", "0"],
        "ends": [["a"], None, [], [], [], []],
        "shape": [{"minimum": None, "type": "string"}, {"minimum": 1, "type": "integer"}, None, None, None, None],
    }
    by_row = {"max_tokens": "budget", "temperature": "heat", "stop": "ends", "json_schema": "shape"}
    requests, errors = prepare(columns, sampling={"n": 2, "max_tokens": 7, "columns": by_row})
    assert [(r.max_tokens, r.sampling.temperature, r.sampling.stop, r.sampling.json_schema) for r in requests] == [
        (3, 0.5, ("a",), '{"type": "string"}'),
        (7, 1.0, (), '{"minimum": 1, "type": "integer"}'),
    ]
    assert errors[2] == "bad_option: max_tokens (column budget) should be greater than or equal to 0, not -1.0"
    assert "fractional part" in errors[3] and "'hot'" in errors[4] and "greedy" in errors[5]


def test_json_schemas_from_json_lines_stay_as_written(tmp_path, tiny_model):
    schemas, seen = [{"properties": {"a": {}, "b": {"const": None}}}, {"properties": {"b": {}, "a": {}}}], []
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"text": "ba", "shape": schema}) for schema in schemas))
    job = make_job(tmp_path / "a.jsonl", tiny_model, sampling={"json_schema": {"column": "shape"}})
    run_table(job, lambda request: seen.append(request.sampling.json_schema) or echo(request))
    assert seen == list(map(json.dumps, schemas))


def test_options_from_a_csv(tmp_path, tiny_model):
    (tmp_path / "a.csv").write_text('text,n,stop\nba,2,"[""x"", ""y""]"\nba,,[1]\nba,3,7\nba,,[\'z\']\n')
    seen = {}

    def answer(request):
        seen[request.row] = request.sampling.stop
        return [{"output_ids": [5], "finish_reason": "length"}] * request.sampling.num_samples

    sampling = {"temperature": 1, "n": {"column": "n"}, "stop": {"column": "stop"}}
    results = run_table(make_job(tmp_path / "a.csv", tiny_model, sampling=sampling), answer)
    assert results["row"].to_pylist() == [0, 0, 1, 2, 2, 2, 3]
    assert seen == {0: ("x", "y"), 1: ("[1]",), 2: ("7",), 3: ("z",)}


def test_chat_options_take_effect_or_are_refused(prepare, tmp_path, tiny_model, tokenizer):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / "chat_template.jinja").write_text(
        "{{ messages[0].content }}{{ 'think' if enable_thinking or effort != 'off' else 'answer' }}"
    )

    def prompt(**options):
        chats = {"messages": [[{"role": "user", "content": "ba"}]]}
        (request,), _ = prepare(chats, input={"chat_options": options}, engine={"model": model})
        return tokenizer.decode([request.input_ids.tolist()])[0]

    assert (prompt(), prompt(enable_thinking=False, effort="off")) == ("bathink", "baanswer")
    with pytest.raises(InvalidJob, match=r"no variable enable_thinkng. Did you mean enable_thinking\?"):
        prompt(enable_thinkng=False)
    with pytest.raises(InvalidJob, match="write true or false, not no"):
        prompt(enable_thinking="no")
    with pytest.raises(InvalidJob, match="plain text, which gets no chat template"):
        prepare({"prompt": ["ba"]}, input={"chat_options": {"enable_thinking": False}}, engine={"model": model})
