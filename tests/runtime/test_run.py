"""`tokenmill run`, alone and under launchers, when nothing breaks."""

import os
import pty
import re
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

from support.executors import read_traces
from support.jobs import (
    TOKENMILL,
    UNUSED_ID,
    assert_echoed,
    environment,
    random_prompts,
    read_rows,
    read_stats,
    tokenmill,
    write_job,
)
from support.processes import watched  # noqa: F401
from support.slurm import open_mpi, slurm  # noqa: F401
from tokenmill.cluster.mpi import find_mpi
from tokenmill.inputs.dataset import open_dataset
from tokenmill.job.load import load_job
from tokenmill.rows.plan import plan


@pytest.fixture(params=["mpich", pytest.param("open_mpi", marks=pytest.mark.openmpi)])
def mpiexec(request):
    mpi = find_mpi() if request.param == "mpich" else request.getfixturevalue("open_mpi")
    return [*mpi.launch(), "-n", "2"]


def test_a_job_runs_and_a_rerun_loads_no_engine(tmp_path, watched):
    job = write_job(tmp_path, 300, input={"window_mb": 0.01}, sampling={"n": 3, "temperature": 1})
    summary = watched.run("run", job)
    assert "300 of 300" in summary and str(tmp_path / "out" / "data") in summary
    assert_echoed(tmp_path / "out", 300, n=3)
    parts = {path: path.stat().st_mtime_ns for path in (tmp_path / "out").glob("[dl]*/*")}
    assert "there already" in watched.run("run", job)
    assert {path: path.stat().st_mtime_ns for path in (tmp_path / "out").glob("[dl]*/*")} == parts


def test_each_gpu_gets_a_replica_and_each_replica_rows(tmp_path, watched):
    job = write_job(tmp_path, 600, echo={"folder": tmp_path, "rows_per_step": 8})
    watched.run("run", job, CUDA_VISIBLE_DEVICES="4,5,6")
    assert_echoed(tmp_path / "out", 600)
    assert sorted(steps[0]["gpu"] for steps in read_traces(tmp_path)) == ["4", "5", "6"]


def test_under_mpiexec_the_exit_status_is_tokenmills(tmp_path, watched, mpiexec):
    job = write_job(tmp_path, [*random_prompts(49), []])
    printed = watched.run("run", job, launcher=mpiexec, status=3)
    assert printed.count("1 of 50 rows failed") == 1 and "2 replicas" in printed
    assert_echoed(tmp_path / "out", 50, errors=[49])
    assert watched.run("run", job, "--quiet", "--set=max_error_rate=1", launcher=mpiexec) == ""


def test_under_mpiexec_a_mistake_is_reported_once(tmp_path, mpiexec):
    printed = tokenmill("run", write_job(tmp_path, sampling={"max_token": 3}), launcher=mpiexec, status=2)
    assert printed.count("max_tokens") == 1 and "Traceback" not in printed


@pytest.mark.slurm
def test_under_srun_on_two_nodes_with_a_rank_to_spare(tmp_path, slurm):
    srun = slurm.command(
        "srun", "-N2", "-n3", "--gres=gpu:1", "--kill-on-bad-exit=1", f"--mpi={find_mpi().srun_plugin}"
    )
    assert "1 of 3 ranks run no replica" in tokenmill("run", write_job(tmp_path, 200), launcher=srun)
    assert_echoed(tmp_path / "out", 200)


def test_rows_run_in_planned_order_and_arrive_before_the_executor_runs_dry(tmp_path):
    """A replica that asked for rows too late would leave this executor waiting for ever, however fast the machine."""
    table = pa.table({"input_ids": random_prompts(2000), "budget": np.random.default_rng(0).integers(1, 99, 2000)})
    echo = {"folder": tmp_path, "rows_per_step": 50, "hoards_until_rows": 2000}
    path = write_job(
        tmp_path, table, echo=echo, engine={"max_batch_size": 512}, sampling={"max_tokens": {"column": "budget"}}
    )
    tokenmill("run", path)
    job = load_job(path)
    dataset = open_dataset(job)
    (steps,) = read_traces(tmp_path)
    planned = plan(next(dataset.windows()), dataset.layout, job).order.tolist()
    assert [row for step in steps for row in step["rows"]] == planned != sorted(planned)
    assert len(steps) == 2000 / 50


def test_rows_keep_within_limits_that_turn_out_lower_than_the_blueprints(tmp_path):
    limits = {"max_prompt_tokens": 11, "max_sequence_tokens": 12}
    job = write_job(tmp_path, [[5] * 3, [5] * 10, [5] * 30], echo={"limits": limits}, max_error_rate=0.5)
    tokenmill("run", job)
    results = [(line["num_output_tokens"], line["error_code"]) for line in read_rows(tmp_path / "out")]
    assert results == [(8, None), (2, None), (0, "prompt_too_long")]


def test_retry_errors_runs_only_the_error_rows_and_overwrite_runs_all(tmp_path):
    prompts = random_prompts(40)
    prompts[7] = [UNUSED_ID]
    echo = {"folder": tmp_path, "fault_times": 1, "refused_id": UNUSED_ID}
    job = write_job(tmp_path, prompts, echo=echo)
    assert "--retry-errors" in tokenmill("run", job, status=3)
    assert_echoed(tmp_path / "out", 40, errors=[7])
    tokenmill("run", job, "--retry-errors")
    assert_echoed(tmp_path / "out", 40)
    assert [7] in [[row for step in steps for row in step["rows"]] for steps in read_traces(tmp_path)]

    assert "sampling.max_tokens" in tokenmill("run", job, "--set", "sampling.max_tokens=3", status=2)
    tokenmill("run", job, "--set", "sampling.max_tokens=3", "--overwrite")
    assert_echoed(tmp_path / "out", 40, max_tokens=3)
    assert read_stats(tmp_path / "out")["output_tokens"] == 120


@pytest.mark.parametrize("launch", ["alone", "mpich", pytest.param("open_mpi", marks=pytest.mark.openmpi)])
def test_a_terminal_gets_a_bar_also_from_behind_a_launcher(tmp_path, request, launch):
    job = write_job(tmp_path, 60, echo={"rows_per_step": 1, "step_seconds": 0.05}, replicas=2)
    mpi = {"alone": lambda: None, "mpich": find_mpi, "open_mpi": lambda: request.getfixturevalue("open_mpi")}[launch]()
    screen, terminal = pty.openpty()
    command = [*([*mpi.launch(), "-n", "2"] if mpi else []), *TOKENMILL, "run", job]
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": terminal, "timeout": 120}
    subprocess.run(command, env=environment(TERM="xterm", PYTHONUTF8="1"), check=True, **options)
    os.close(terminal)
    shown = b""
    with open(screen, "rb", buffering=0) as file, pytest.raises(OSError):  # how a terminal's output ends
        while True:
            shown += file.read(4096)
    assert re.search(r"\r\x1b\[K█+░+ \d+%  \d+/60 rows  [\d.,]+ tokens/s  ETA (up to )?\d", shown.decode())
    assert shown.endswith(b"\r\x1b[K")


def test_a_log_gets_plain_lines(tmp_path):
    printed = tokenmill("run", write_job(tmp_path, 60, echo={"rows_per_step": 1, "step_seconds": 0.05}))
    assert re.search(r"^\d{4}-\d\d-\d\d [\d:]{8} \d+%  \d+/60 rows", printed, re.M) and "\x1b" not in printed


def test_the_working_directory_may_hold_the_backend_but_shadows_nothing(tmp_path):
    job = write_job(tmp_path / "données d'été", 5, engine={"backend": "mine:Echo"}, replicas=2)
    (tmp_path / "mine.py").write_text("from support.executors import Echo\n")
    if sys.version_info >= (3, 11):
        (tmp_path / "tokenize.py").write_text("raise SystemExit('shadowed')\n")
    command = [*TOKENMILL, "run", job]
    subprocess.run(command, cwd=tmp_path, env=environment(PYTHONSAFEPATH="1"), check=True, timeout=120)
    assert_echoed(job.parent / "out", 5)
