"""Runs each file in jobs/ that uses SmolLM2, on its first rows."""

import math
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from support.jobs import read_rows, tokenmill
from support.models import SMOLLM
from tokenmill.checkpoint.locate import locate_model
from tokenmill.checkpoint.tokenizer import load_tokenizer
from tokenmill.job.load import load_job

JOBS = Path(__file__).parents[2] / "jobs"
ENGINES = {path: load_job(path).engine for path in sorted(JOBS.glob("*.yaml"))}
ROWS = 2


def quickstart(results):
    assert "Paris" in results[0]["output_text"]


def synthetic_data(results):
    assert [result["topic"] for result in results] == ["how rainbows form"] * 2 + ["compound interest"] * 2
    assert len({result["output_text"] for result in results}) > ROWS


def teacher_logprobs(results):
    for result in results:
        assert len(result["prompt_logprobs"]) == len(result["prompt_top_ids"]) == len(result["output_ids"])
        assert {len(ids) for ids in result["prompt_top_ids"][1:]} == {8}


def rl_rollouts(results):
    assert [result["answer"] for result in results] == [24] * 8 + [8] * 8
    for result in results:
        assert len(result["logprobs"]) == len(result["output_ids"]) - result["num_prompt_tokens"] > 0
        assert math.isclose(sum(result["logprobs"]), result["cumulative_logprob"], abs_tol=1e-4)


def labels(results):
    assert [result["output_text"] for result in results] == [" positive", " negative"]


EXPECTED = {check.__name__: check for check in (quickstart, synthetic_data, teacher_logprobs, rl_rollouts, labels)}


@pytest.mark.parametrize(
    "path",
    [path for path, engine in ENGINES.items() if engine.model == SMOLLM and engine.backend in ("auto", "builtin")],
    ids=lambda path: path.stem,
)
def test_the_job_runs(path, tmp_path):
    overrides = [f"output.path={tmp_path}/out", f"input.limit={ROWS}"]
    if load_job(path).sampling.max_tokens > 12:
        overrides.append("sampling.max_tokens=12")
    tokenmill("run", path, *(f"--set={override}" for override in overrides), timeout=300)
    results = read_rows(tmp_path / "out")
    assert {(result["row"], result["error"]) for result in results} == {(row, None) for row in range(ROWS)}
    if check := EXPECTED.get(path.stem.replace("-", "_")):
        check(results)


def test_the_quickstart_ids_are_its_questions_as_chats():
    tokenizer = load_tokenizer(locate_model(ENGINES[JOBS / "quickstart.yaml"], weights=False))
    table = pq.read_table(JOBS / "inputs/quickstart.parquet").to_pydict()
    chats = [tokenizer.render_chat([{"role": "user", "content": question}]) for question in table["question"]]
    assert tokenizer.encode(chats, is_chat=True) == table["input_ids"]
