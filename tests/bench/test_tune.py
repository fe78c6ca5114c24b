import json
import math
import os
import signal

from support.jobs import environment, finish, start_tokenmill, tokenmill, wait_until, write_job
from tokenmill.job.load import load_job
from tokenmill.tools.bench.workload import WorkloadShape
from tokenmill.tools.tune.search import Search
from tokenmill.tools.tune.tuner import tune_job

# Echo answers `rows_per_step` rows in each step, so its rate follows that setting and not the machine's.
ECHO = {"step_seconds": 0.4}


def read_trials(folder):
    journal = folder / "job.tuned.trials.jsonl"
    return [json.loads(line)["trial"] for line in journal.read_text().splitlines()] if journal.exists() else []


def test_an_interrupted_search_resumes_outlives_a_failure_and_writes_a_profile(tmp_path):
    (second := tmp_path / "second").mkdir()  # that trial hangs the first time, so the search cannot outrun the signal
    grid = {
        "engine.options": [
            ECHO | {"rows_per_step": 32, "fault": "hang_at_load", "fault_times": 1, "folder": str(second)},
            ECHO | {"fault": "out_of_memory", "fault_times": 1, "folder": str(tmp_path)},
        ]
    }
    job = write_job(tmp_path, 32, echo=ECHO | {"rows_per_step": 6}, tune={"grid": grid})
    first = start_tokenmill("tune", job)
    wait_until(lambda: any(second.iterdir()))
    first.send_signal(signal.SIGINT)
    assert "the same command resumes" in finish(first, status=75)
    before = read_trials(tmp_path)

    printed = tokenmill("tune", job, timeout=300)
    trials = read_trials(tmp_path)
    assert before and trials[: len(before)] == before
    assert len(trials) == 3 + 2 * 2  # each once, and the two that ran twice more
    assert [trial["failure"] for trial in trials if trial["failure"] and "out of memory" in trial["failure"]]
    assert "remove engine.options from it" in printed

    base = {"input": {"path": "in"}, "output": {"path": "out"}, "engine": {"model": "a/b"}}
    assert load_job({"extends": tmp_path / "job.tuned.yaml", **base}).engine.options["rows_per_step"] == 32
    assert not (tmp_path / "out").exists()


def test_with_no_time_only_the_jobs_own_settings_are_timed(tmp_path):
    printed = tokenmill("tune", write_job(tmp_path), "--minutes", 0)
    assert [trial["settings"] for trial in read_trials(tmp_path)] == [{}]
    assert "no time to time it again" in printed
    assert load_job(tmp_path / "job.yaml", [f"extends={tmp_path}/job.tuned.yaml"]) == load_job(tmp_path / "job.yaml")


def test_the_budget_cuts_a_trial_short(tmp_path):
    job = write_job(tmp_path, echo={"step_seconds": 3600})
    assert "raise --minutes" in tokenmill("tune", job, "--minutes", 0.05, status=1)
    assert not read_trials(tmp_path)


def test_a_hopeless_trial_is_given_up_and_the_search_goes_on(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", environment())
    monkeypatch.setattr(Search, "hopeless_seconds", property(lambda search: 1 if search.num_tried else math.inf))
    job = load_job(write_job(tmp_path, tune={"grid": {"engine.options": [{"step_seconds": 3600}]}}))
    search = tune_job(job, WorkloadShape(), tmp_path / "job.tuned.yaml", max_trials=2, budget_seconds=3600)
    assert "given up" in search.ranking()[-1].failure and len(search.winner().rates) == 3


def test_a_search_in_which_nothing_ran_starts_afresh(tmp_path):
    job = write_job(tmp_path, echo={"fault": "out_of_memory", "fault_times": 1, "folder": str(tmp_path)})
    assert "no trial succeeded" in tokenmill("tune", job, "--minutes", 0, status=1)
    assert "extends:" in tokenmill("tune", job, "--minutes", 0)


def test_mistakes_cost_no_trial(tmp_path):
    job = write_job(tmp_path)
    assert "max_batch_size" in tokenmill("tune", job, "--set", "tune.grid.engine.max_batchsize=[1, 2]", status=2)
    assert "cannot be tuned" in tokenmill("tune", job, "--set", "tune.grid.sampling.n=[1, 2]", status=2)
    assert "tune did not write it" in tokenmill("tune", job, "--profile", job, status=2)
    assert not read_trials(tmp_path)
