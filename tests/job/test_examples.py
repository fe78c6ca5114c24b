"""Runs each file in jobs/ on its first rows. slurm.yaml is the quickstart again, and the tests of Slurm submit it."""

import json
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from support.jobs import read_rows, read_stats, tokenmill
from tokenmill.checkpoint.locate import locate_model
from tokenmill.checkpoint.tokenizer import load_tokenizer
from tokenmill.job.load import load_job

JOBS = Path(__file__).parents[2] / "jobs"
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


CHECKS = (quickstart, synthetic_data, teacher_logprobs, rl_rollouts, labels)
EXPECTED = {check.__name__.replace("_", "-"): check for check in CHECKS}


def test_no_job_is_left_out():
    assert {path.stem for path in JOBS.glob("*.yaml")} == {*EXPECTED, "medusa", "slurm"}
    on_slurm, alone = (load_job(JOBS / f"{name}.yaml") for name in ("slurm", "quickstart"))
    assert on_slurm.model_dump(exclude={"output", "slurm"}) == alone.model_dump(exclude={"output", "slurm"})


@pytest.mark.parametrize("name", EXPECTED)
def test_the_job_runs(name, tmp_path):
    path = JOBS / f"{name}.yaml"
    overrides = [f"output.path={tmp_path}/out", f"input.limit={ROWS}"]
    if load_job(path).sampling.max_tokens > 12:
        overrides.append("sampling.max_tokens=12")
    tokenmill("run", path, *(f"--set={override}" for override in overrides), timeout=300)
    results = read_rows(tmp_path / "out")
    assert {(result["row"], result["error"]) for result in results} == {(row, None) for row in range(ROWS)}
    EXPECTED[name](results)


@pytest.mark.slow
def test_the_medusa_job_runs_on_heads_that_the_script_trains(tmp_path):
    script = JOBS.parent / "benchmarks/train_medusa_heads.py"
    # Heads learn the job's own answers by heart, which is all that so few tokens can teach them.
    questions = pq.read_table(JOBS / "inputs/quickstart.parquet", columns=["question"]).to_pylist()
    (tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, questions)))
    training = [tmp_path / "questions.jsonl", tmp_path / "heads", "--max-tokens=16", "--epochs=4"]
    subprocess.run([sys.executable, script, *training], check=True)
    ids = {}
    for way in ("medusa", "none"):
        settings = (f"output.path={tmp_path / way}", f"engine.medusa_heads={tmp_path}/heads", "sampling.max_tokens=16")
        tokenmill("run", JOBS / "medusa.yaml", *(f"--set={each}" for each in (*settings, f"engine.speculation={way}")))
        tokenmill("export", tmp_path / way, tmp_path / f"{way}.npy")
        ids[way] = np.load(tmp_path / f"{way}.npy")
    assert np.array_equal(ids["medusa"], ids["none"])
    assert read_stats(tmp_path / "medusa")["counters"]["accepted_draft_tokens"] > 30
    assert "Speculation drafted" in (tmp_path / "medusa/report.html").read_text()
    tokenmill("export", tmp_path / "medusa", tmp_path / "answers.csv")
    lines = (tmp_path / "answers.csv").read_text().splitlines()
    assert [json.loads(f"[{line}]") for line in lines] == [row[row >= 0].tolist() for row in ids["none"][:, 0]]


def test_the_quickstart_ids_are_its_questions_as_chats():
    tokenizer = load_tokenizer(locate_model(load_job(JOBS / "quickstart.yaml").engine, weights=False))
    table = pq.read_table(JOBS / "inputs/quickstart.parquet").to_pydict()
    chats = [tokenizer.render_chat([{"role": "user", "content": question}]) for question in table["question"]]
    assert tokenizer.encode(chats, is_chat=True) == table["input_ids"]
    assert [ids[ids >= 0].tolist() for ids in np.load(JOBS / "inputs/quickstart.npy")] == table["input_ids"]
