"""Kills and freezes of every kind of process lose no row, double none, and change no token."""

import contextlib
import os
from collections import Counter
from itertools import count

import psutil
import pytest

from support.chaos import VICTIMS, Chaos
from support.jobs import assert_echoed, finish, read_rows, read_stats, tokenmill, wait_until, write_job
from support.processes import watched  # noqa: F401
from tokenmill.store.folder import OutputFolder

MANY_FAULTS = int(os.environ.get("CHAOS_FAULTS", 200))


def survive(folder, watched, *, seed, num_faults, num_rows):
    """Runs jobs until there have been enough faults, and returns a count of each kind."""
    faults = Counter()
    for number in count():
        settings = {"output": {"commit_seconds": 0.15, "part_mb": 0.01}, "engine": {"stall_seconds": 1.5}}
        echo = {"rows_per_step": 4, "step_seconds": 0.05}
        job = write_job(folder / str(number), num_rows, echo=echo, sampling={"n": 2, "temperature": 1}, **settings)
        chaos = Chaos(watched, job, seed + number, longest_freeze_seconds=12)
        chaos.run(num_faults - faults.total())
        assert_echoed(job.parent / "out", num_rows, n=2)
        assert read_stats(job.parent / "out")["output_tokens"] == num_rows * 2 * 8
        faults += chaos.faults
        if faults.total() >= num_faults:
            return faults


@pytest.mark.slow
def test_a_few_faults(tmp_path, watched):
    survive(tmp_path, watched, seed=1, num_faults=5, num_rows=1200)


@pytest.mark.slow
@pytest.mark.timeout(20 * MANY_FAULTS + 600)
def test_many_faults(tmp_path, watched):
    print(survive(tmp_path, watched, seed=100, num_faults=MANY_FAULTS, num_rows=4000))


@pytest.mark.parametrize("num_faults", [3, pytest.param(MANY_FAULTS // 5, marks=pytest.mark.slow)])
@pytest.mark.timeout(20 * MANY_FAULTS)
def test_a_rollout_gives_the_records_of_an_undisturbed_run(tmp_path, watched, num_faults):
    settings = {
        "rollout": "support.rollouts:branches",
        "rollout_timeout_seconds": 2,
        "output": {"commit_seconds": 0.15, "part_mb": 0.01},
        "engine": {"stall_seconds": 1.5, "max_batch_size": 16},
    }
    calm = write_job(tmp_path / "calm", 100 * num_faults, **settings)
    troubled = write_job(
        tmp_path / "troubled", 100 * num_faults, echo={"rows_per_step": 8, "step_seconds": 0.05}, **settings
    )
    tokenmill("run", calm)
    chaos = Chaos(watched, troubled, seed=2, longest_freeze_seconds=8, victims=VICTIMS + ("worker",) * 5)
    chaos.run(num_faults)
    print(chaos.faults)

    lines = read_rows(troubled.parent / "out")
    assert chaos.faults and lines == read_rows(calm.parent / "out")
    assert {line["finish_reason"] for line in lines} == {"stop", "dropped"}
    assert any(
        left["ids"] != right["ids"] for left, right in zip(lines, lines[2:], strict=False) if right["sample"] == 2
    )
    assert read_stats(troubled.parent / "out")["output_tokens"] == 100 * num_faults * 2 * (3 + 2 * 8)


def test_sampled_tokens_of_a_real_model_are_those_of_an_undisturbed_run(tmp_path, watched, quick_model, gate):
    settings = {
        "engine": {"model": quick_model, "backend": gate.before("builtin"), "device": "cpu", "max_batch_size": 4},
        "sampling": {"n": 2, "temperature": 1.0, "top_p": 0.95, "max_tokens": 24, "seed": 5},
        "output": {"commit_seconds": 0.05},
    }
    troubled, quickly = write_job(tmp_path, 150, **settings), "--set=engine.max_batch_size=32"
    calm = ("--set=engine.backend=builtin", f"--set=output.path={tmp_path / 'calm'}")
    tokenmill("run", troubled, quickly, *calm, timeout=300)

    command, out = watched.start("run", troubled), OutputFolder(troubled.parent / "out")
    wait_until(out.parts, timeout=300)
    engine, rank = watched.first("engine"), watched.first("rank 0")
    has_torch = {each: any("libtorch" in file.path for file in each.memory_maps()) for each in (engine, rank)}
    assert has_torch == {engine: True, rank: False}
    for process in (command, rank, engine):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    finish(command, status=None)
    assert 0 < len(read_rows(out.path)) < 300
    gate.open()
    finish(watched.start("run", troubled, quickly, "--set=replicas=2"), timeout=300)

    results = read_rows(out.path)
    assert results == read_rows(tmp_path / "calm")
    assert len({tuple(line["output_ids"]) for line in results}) > 250
