"""`check` and `run` speak up where a job probably does not do what is meant, and their advice works."""

import json
import re
import shutil

import pyarrow as pa
import pytest
import yaml

from support.data import make_job, run_table, texts_of, write_lines
from support.jobs import read_rows, tokenmill, write_job
from tokenmill.errors import InvalidJob
from tokenmill.inputs.dataset import open_dataset
from tokenmill.job.load import dump_job, load_job
from tokenmill.rows.warnings import job_warnings
from tokenmill.runtime.resolve import resolve
from tokenmill.tools.check.findings import check_job
from tokenmill.tools.check.text import describe

CHAT = [{"role": "user", "content": "ba"}]
ASKED = {"temperature": 0.6, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.1}


@pytest.fixture
def model(quick_model, tmp_path):
    folder = shutil.copytree(quick_model, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": True, **ASKED}))
    return folder


def warnings_of(path, model, **sections):
    job = make_job(path, model, **sections)
    return "\n".join(job_warnings(job, open_dataset(job), resolve(job).setup))


@pytest.mark.parametrize(
    ("row", "column"), [({"prompt": "ba"}, None), ({"My text": "ba"}, "My text"), ({"body": {"q": "ba"}}, "body.q")]
)
def test_plain_text_for_a_chat_model_gets_advice_that_works(tmp_path, tiny_model, row, column):
    path = write_lines(tmp_path / "a.jsonl", [row])
    warning = warnings_of(path, tiny_model, input={"column": column})
    assert "chat template is not applied" in warning and ("in place of input.column" in warning) == bool(column)
    advised = {"template": yaml.safe_load(re.search(r"input\.template: (\[.*\])", warning)[1])}
    assert texts_of(path, tiny_model, input=advised) == ["<s>user: ba\nassistant:"]
    assert warnings_of(path, tiny_model, input=advised) == ""


def test_chats_rendered_text_and_scoring_get_no_warning(tmp_path, tiny_model):
    for row in ({"messages": CHAT}, {"messages": json.dumps(CHAT)}, {"text": "user: ba\nassistant:"}, {"tokens": [5]}):
        assert warnings_of(write_lines(tmp_path / "a.jsonl", [row]), tiny_model) == ""
    path = write_lines(tmp_path / "a.jsonl", [{"text": "ba"}])
    assert warnings_of(path, tiny_model, sampling={"max_tokens": 0, "prompt_logprobs": True}) == ""
    assert "write input.template as a list" in warnings_of(path, tiny_model, input={"template": "Q: {{ text }}"})


def test_tools_that_the_template_has_no_place_for(tmp_path, tiny_model):
    rows = [{"messages": CHAT, "tools": tools} for tools in ([{"name": "f"}], [], "[]", None)]
    path, plain = write_lines(tmp_path / "a.jsonl", rows), "<s>user: ba\nassistant:"
    error, *others = texts_of(path, tiny_model)
    assert error.startswith("bad_option: the model's chat template has no place for tools") and others == [plain] * 3
    advised = {"chat_options": yaml.safe_load(error.partition("input.chat_options: ")[2])}
    assert texts_of(path, tiny_model, input=advised) == [plain] * 4


def test_a_greedy_job_on_a_model_that_asks_for_sampling(tmp_path, model):
    path = write_lines(tmp_path / "a.jsonl", [{"input_ids": [5]}])
    assert json.dumps(ASKED) in warnings_of(path, model)
    for sampling in ({"temperature": 0}, {"from_model": True}, {"top_p": 0.5}, {"beam_width": 2}):
        assert warnings_of(path, model, sampling=sampling) == ""


@pytest.mark.parametrize(
    ("config", "own", "expected"),
    [
        ({"do_sample": True, **ASKED}, {"n": 2}, ASKED),
        (ASKED, {"top_k": 5, "repetition_penalty": 1}, ASKED | {"top_k": 5, "repetition_penalty": 1}),
        ({"do_sample": True, "top_k": 0, "top_p": 1.0}, {}, {"temperature": 1, "top_k": None, "top_p": None}),
        ({"do_sample": False, **ASKED}, {}, {"effective_temperature": 0, "repetition_penalty": 1.1}),
    ],
)
def test_from_model_fills_in_what_the_job_leaves_unset(tmp_path, model, config, own, expected):
    (model / "generation_config.json").write_text(json.dumps(config))
    job = make_job("a.jsonl", model, sampling={"from_model": True, **own})
    for each in (job, load_job(yaml.safe_load(dump_job(job)))):
        sampling = resolve(each).setup.sampling
        assert {name: getattr(sampling, name) for name in expected} == expected


def test_from_model_is_judged_with_the_models_values(tmp_path, model):
    with pytest.raises(InvalidJob, match=r"sampling\.from_model: .*beam search does not sample"):
        resolve(make_job("a.jsonl", model, sampling={"from_model": True, "beam_width": 2}))
    (model / "generation_config.json").write_text("{}")
    path = write_lines(tmp_path / "a.jsonl", [{"input_ids": [5], "n": n} for n in (1, 2)])
    results = run_table(make_job(path, model, sampling={"from_model": True, "n": {"column": "n"}}))
    assert results["error_code"].to_pylist()[:2] == [None, "bad_option"]


def test_check_and_run_both_warn_and_from_model_samples(tmp_path, model):
    job = write_job(tmp_path, pa.table({"prompt": ["ba"]}), engine={"model": model})
    assert "Decoding is greedy" in describe(check_job(load_job(job)))
    assert "chat template is not applied" in tokenmill(
        "run", job, "--set=sampling.from_model=true", "--set=sampling.n=4"
    )
    assert len({tuple(line["output_ids"]) for line in read_rows(tmp_path / "out")}) > 1
    (model / "generation_config.json").write_text('{"temperature": 0.7, "eos_token_id": 2}')
    changed = load_job(job, ["sampling.from_model=true", "sampling.n=4"])
    assert "the model's sampling was" in describe(check_job(changed))


def test_a_refusal_names_only_backends_that_accept_the_job(model):
    def refusal(**engine):
        with pytest.raises(InvalidJob) as error:
            resolve(make_job("a.jsonl", model, engine=engine, sampling={"beam_width": 2}))
        return str(error.value)

    assert refusal(backend="vllm").endswith("\nengine.backend: builtin accepts this job")
    (model / "config.json").write_text('{"model_type": "nosuch", "vocab_size": 384, "max_position_embeddings": 64}')
    assert "builtin" not in refusal(backend="vllm")
