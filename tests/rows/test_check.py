import json

import numpy as np
import pyarrow as pa
import pytest

from support.jobs import ECHO, read_stats, tokenmill, write_job
from tokenmill.errors import InvalidJob
from tokenmill.job.load import load_job
from tokenmill.tools.check.findings import Rate, check_job
from tokenmill.tools.check.text import describe


def test_check_foretells_the_run(tmp_path):
    prompts = [[5] * length for length in range(1, 101)] + [None, [999], [5] * 600]
    job = write_job(tmp_path, prompts, sampling={"n": 2, "temperature": 1})
    output = tokenmill("check", job, "--json", "--rate", 100, "--set", "max_error_rate=0.5")
    findings = json.loads(output)
    assert not (tmp_path / "out").exists()
    assert findings["prompt_lengths"] == {"min": 1, "p50": 50, "p90": 90, "p99": 99, "max": 100}
    failing = {code: list(error["examples"]) for code, error in findings["errors"].items()}
    assert failing == {"null_prompt": ["100"], "bad_token_id": ["101"], "prompt_too_long": ["102"]}
    assert findings["time"]["max_gpu_hours"] == pytest.approx(100 * 2 * 8 / 100 / 3600)
    assert "row 101: token 0 is 999" in tokenmill("check", job, status=3)

    tokenmill("run", job, status=3)
    stats = read_stats(tmp_path / "out")
    for foretold, measured in [
        ("rows",) * 2,
        ("error_rows",) * 2,
        ("prompt_tokens",) * 2,
        ("max_output_tokens", "output_tokens"),
    ]:
        assert findings[foretold] == stats[measured]
    assert check_job(load_job(job))["output_problem"] is None
    assert "sampling.seed was 0 and is now 1" in describe(check_job(load_job(job, ["sampling.seed=1"])))


def test_the_first_prompt_is_shown_as_the_model_sees_it_and_cannot_steer_the_terminal(tmp_path, tiny_model):
    rows = pa.table({"messages": [None, [{"role": "user", "content": "[red]ba\x1b[2J"}]]})
    text = describe(check_job(load_job(write_job(tmp_path, rows, engine={"model": tiny_model, "backend": ECHO}))))
    assert "row 1," in text and "| <s>user: [red]ba\\x1b[2J\n" in text and "| assistant:" in text


def test_signs_of_padding_and_of_a_wrong_bos(tmp_path, tiny_model):
    prompts = [[1, 5, 6], [1, 1, 5], [0, 0, 1, 5], [1, 5, 2, 2], [1, 5, 2, 2, 2], [1]]
    findings = check_job(load_job(write_job(tmp_path, prompts, engine={"model": tiny_model, "backend": ECHO})))
    assert findings["signs"] == {"double_bos": 1, "no_bos": 1, "left_padding": 1, "right_padding": 2}
    assert "start with BOS twice" in describe(findings)


def test_the_saving_of_planning_and_estimates_from_a_sample(tmp_path):
    random = np.random.default_rng(0)
    documents = random.integers(3, 300, (250, 96)).repeat(8, axis=0)
    job = load_job(
        write_job(tmp_path, random.permutation(np.hstack([documents, random.integers(3, 300, (2000, 32))])).tolist())
    )
    findings, sampled = check_job(job), check_job(job, sample_rows=500)
    assert findings["shared_prefill"]["planned"] == 7 / 8 * 96 / 128
    assert findings["shared_prefill"]["input_order"] < 0.02
    assert 400 < sampled["examined_rows"] < 600 and sampled["prompt_tokens"] == findings["prompt_tokens"] == 2000 * 128
    assert "estimates from" in describe(sampled)


def test_placement_under_slurm(tmp_path):
    job = write_job(tmp_path, engine={"tensor_parallel": 2}, slurm={"nodes": 2, "gpus_per_node": 5})
    findings = check_job(load_job(job), Rate(10))
    assert findings["placement"]["replicas"] == [{f"node {n}": gpus} for n in "12" for gpus in (["0", "1"], ["2", "3"])]
    assert findings["time"]["max_wall_hours"] == findings["time"]["max_gpu_hours"] / 8
    assert "2 GPUs would be left unused" in describe(findings)
    with pytest.raises(InvalidJob, match="needs 12 GPUs"):
        check_job(load_job(job, ["engine.tensor_parallel=12"]))


def test_a_rate_from_a_bench_report(tmp_path):
    job, report = write_job(tmp_path), tmp_path / "report.json"
    tokenmill("bench", job, "--requests", 20, "--report", report)
    rate = json.loads(report.read_text())["output_tokens_per_second"]
    hours = check_job(load_job(job), Rate.from_report(report))["time"]["gpu_hours_at_benchmark_lengths"]
    assert hours == pytest.approx(50 * 8 / rate / 3600)
    with pytest.raises(InvalidJob, match="is not a report"):
        Rate.from_report(tmp_path / "model/config.json")


def test_an_output_that_no_run_could_write_fails_the_check(tmp_path):
    with pytest.raises(InvalidJob, match=r"job\.yaml was not written by tokenmill"):
        check_job(load_job(write_job(tmp_path), [f"output.path={tmp_path}"]))
