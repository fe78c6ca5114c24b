"""`tokenmill run` when engines, ranks and launchers die or freeze, and when it is told to stop."""

import contextlib
import os
import signal
import time

import psutil
import pyarrow as pa
import pytest

from support.jobs import (
    ECHO,
    UNUSED_ID,
    assert_echoed,
    environment,
    finish,
    random_prompts,
    read_rows,
    read_stats,
    wait_until,
    write_job,
)
from support.processes import watched  # noqa: F401
from support.s3 import s3  # noqa: F401
from support.slurm import open_mpi  # noqa: F401
from tokenmill import run
from tokenmill.cluster.mpi import find_mpi
from tokenmill.errors import StoppedEarly
from tokenmill.runtime.control import ControlFolder
from tokenmill.store.folder import OutputFolder

pytestmark = pytest.mark.usefixtures("watched")
SLOW = {"rows_per_step": 2, "step_seconds": 0.05}


@pytest.fixture
def out(tmp_path):
    return OutputFolder(tmp_path / "out")


@pytest.fixture
def start_slow_job(watched, out, gate):
    """Returns once every replica has committed something. The job cannot finish until the test opens the gate."""

    def start(*, num_rows=160, launcher=(), replicas=2, stall_seconds=300):
        engine = {"backend": gate.before(ECHO), "stall_seconds": stall_seconds}
        sections = {"output": {"commit_seconds": 0.2}, "engine": engine, "replicas": replicas}
        command = watched.start("run", write_job(out.path.parent, num_rows, echo=SLOW, **sections), launcher=launcher)
        wait_until(lambda: len(out.parts()) >= replicas or command.poll() is not None)
        return command

    return start


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("crash", "SIGKILL"), ("hang", "no progress"), ("out_of_memory", "out of memory"), ("fail_requests", "refused")],
)
def test_a_failed_engine_is_restarted_and_no_row_takes_the_blame(tmp_path, out, watched, fault, cause):
    echo = {"rows_per_step": 10, "fault": fault, "fault_after_rows": 20, "fault_times": 1, "folder": tmp_path}
    engine = {"stall_seconds": 3} if fault == "hang" else {}
    printed = watched.run("run", write_job(tmp_path, 60, echo=echo, engine=engine))
    assert cause in printed and printed.count("Restarting") == 1
    assert_echoed(out.path, 60)


def test_a_row_that_kills_its_engine_becomes_an_error_row_and_its_neighbours_succeed(tmp_path, out, watched):
    prompts = random_prompts(16)
    prompts[11] = [5, UNUSED_ID]
    job = write_job(tmp_path, prompts, echo={"poison_id": UNUSED_ID}, max_error_rate=0.1)
    assert "row 11 keeps ending its engine" in watched.run("run", job)
    assert_echoed(out.path, 16, errors=[11])
    assert read_rows(out.path)[11]["error_code"] == "engine_crash"


def test_a_replica_that_cannot_start_is_retired_and_the_others_finish(tmp_path, out, watched):
    job = write_job(tmp_path, 200, echo={"fault": "fail_to_load", "fault_on_gpu": "0"})
    printed = watched.run("run", job, CUDA_VISIBLE_DEVICES="0,1")
    assert "replica 0" in printed and "is retired" in printed and "fallen off the bus" in printed
    assert_echoed(out.path, 200)


def test_the_job_does_not_wait_for_an_engine_that_never_finishes_loading(tmp_path, out, watched):
    job = write_job(tmp_path, 200, echo={"fault": "hang_at_load", "fault_on_gpu": "1"}, engine={"stall_seconds": 1})
    assert "still loading" in watched.run("run", job, CUDA_VISIBLE_DEVICES="0,1")
    assert_echoed(out.path, 200)


@pytest.mark.parametrize(
    ("fault", "status", "cause"),
    [("refuse_job", 2, "the model does not fit"), ("fail_requests", 1, "fails every request"), ("crash", 1, "SIGKILL")],
)
def test_a_job_whose_engines_never_work_says_why_and_blames_no_row(tmp_path, out, watched, fault, status, cause):
    printed = watched.run("run", write_job(tmp_path, 5000, echo={"fault": fault}), status=status)
    assert cause in printed.splitlines()[-1] and "Traceback" not in printed
    assert not out.parts() and not out.success.exists()


def test_a_job_stops_early_if_every_real_request_fails(tmp_path, out, watched):
    job = write_job(tmp_path, [[UNUSED_ID]] * 20_000, echo={"refused_id": UNUSED_ID})
    assert "requests in a row: refused" in watched.run("run", job, status=1)
    assert 1000 <= read_stats(out.path)["rows"] < 10_000


def test_rows_at_fault_never_count_against_the_engine(tmp_path, out, watched):
    """The planner starts the longest rows first, so those that an engine refuses come all in a row."""
    echo = {"refused_id": UNUSED_ID, "error_code": "rejected", "rows_per_step": 100, "limits": {"cache_tokens": 100}}
    prompts = [[5]] * 10 + [[UNUSED_ID] * 50] * 3000 + [[5] * 100]
    assert "Restarting" not in watched.run("run", write_job(tmp_path, prompts, echo=echo), status=3)
    assert_echoed(out.path, 3011, errors=range(10, 3011))
    assert read_rows(out.path)[-1]["error_code"] == "prompt_too_long"


def test_errors_in_a_row_do_not_end_a_job_that_may_have_so_many(tmp_path, out, watched):
    echo = {"refused_id": UNUSED_ID, "rows_per_step": 500}
    watched.run("run", write_job(tmp_path, [[5]] * 3000 + [[UNUSED_ID] * 50] * 2500, echo=echo, max_error_rate=0.5))
    assert read_stats(out.path)["error_rows"] == 2500


def test_an_outage_of_the_input_is_outlasted(tmp_path, out, watched, s3):
    echo = {"rows_per_step": 10, "step_seconds": 0.5, "hurry_flag": tmp_path / "hurry"}
    settings = {"input": {"path": "s3://prompts/a", "window_mb": 0.02}, "engine": {"stall_seconds": 2}}
    job = write_job(tmp_path, 400, echo=echo, output={"commit_seconds": 0.1}, **settings)
    s3.put("a", (tmp_path / "prompts.parquet").read_bytes())
    command = watched.start("run", job)
    wait_until(out.parts)
    s3.is_down = True
    (tmp_path / "hurry").touch()
    assert any("could not be reached for 2 s" in line and "Starting the ranks" in line for line in command.stdout)
    s3.is_down = False
    finish(command)
    assert_echoed(out.path, 400)


@pytest.mark.parametrize("hanging", ["model/generation_config.json", "out/data/part-0001-00000-00001.parquet"])
def test_a_read_that_hangs_is_noticed(tmp_path, monkeypatch, hanging):
    monkeypatch.setattr("tokenmill.launch.supervisor.MAX_FRUITLESS_STARTS", 1)
    monkeypatch.setenv("PYTHONPATH", environment()["PYTHONPATH"])
    job = write_job(tmp_path, engine={"stall_seconds": 1})
    if hanging.startswith("out"):
        run(job, ["engine.stall_seconds=300"])
        (tmp_path / hanging).unlink()
    os.mkfifo(tmp_path / hanging)
    with pytest.raises(StoppedEarly, match=r"reading the (input or the model|output folder) hangs.*same command"):
        run(job)


@pytest.mark.slow
def test_a_chunk_of_rows_whose_template_loops_does_not_look_like_a_frozen_replica(tmp_path, out, watched, tiny_model):
    template = "{% for _ in range(n) %}{% for _ in range(n) %}{% endfor %}{% endfor %}ba"
    engine = {"model": tiny_model, "backend": ECHO, "stall_seconds": 8}
    rows = pa.table({"n": [99_999] * 13 + [1]})
    job = write_job(tmp_path, rows, input={"template": template}, engine=engine, max_error_rate=1)
    assert "frozen" not in watched.run("run", job)
    assert [line["error_code"] for line in read_rows(out.path)] == ["template_error"] * 13 + [None]


def test_a_job_whose_first_thousand_rows_are_bad_is_refused(tmp_path, out, watched):
    bad, good = [[9999]], [[5]]
    assert "bad_token_id" in watched.run("run", write_job(tmp_path, bad * 1000 + good * 50), status=2)
    assert not out.path.exists()
    watched.run("run", write_job(tmp_path, bad * 999 + good + bad * 50), status=3)


@pytest.mark.parametrize("how", ["SIGINT", "SIGTERM", "flag"])
def test_a_stop_commits_what_has_finished_and_the_same_command_resumes(tmp_path, out, watched, how):
    # The first engine goes no further than 20 rows, so the job cannot finish before the stop reaches it.
    echo = {"rows_per_step": 10, "fault": "spin", "fault_after_rows": 20, "fault_times": 1, "folder": tmp_path}
    job = write_job(tmp_path, 100, echo=echo)
    command = watched.start("run", job)
    next(line for line in command.stdout if "20/100 rows" in line)
    assert not out.parts()
    ControlFolder.of(out).stop_flag.touch() if how == "flag" else command.send_signal(getattr(signal, how))
    assert "same command resumes" in finish(command, status=75, timeout=15)
    assert not watched.processes()
    assert len(read_rows(out.path)) == read_stats(out.path)["rows"] == 20 and not out.success.exists()
    if how == "flag":  # which must not stop the next run too
        watched.run("run", job)
        assert_echoed(out.path, 100)


def test_ctrl_c_while_the_engine_loads(tmp_path, watched):
    command = watched.start("run", write_job(tmp_path, echo={"fault": "hang_at_load"}))
    watched.first("engine")
    command.send_signal(signal.SIGINT)
    assert "Traceback" not in finish(command, status=75, timeout=15)


def test_a_signal_to_any_rank_stops_them_all(watched, start_slow_job):
    command = start_slow_job(launcher=[*find_mpi().launch(), "-n", "2"])
    watched.first("rank 1").terminate()
    finish(command, status=75, timeout=15)


def test_a_second_run_on_a_live_output_is_refused_and_harms_nothing(tmp_path, out, watched, start_slow_job):
    first = start_slow_job(replicas=1)
    assert "is in use" in watched.run("run", tmp_path / "job.yaml", "--overwrite", status=2)
    assert first.poll() is None and len(list(out.logs.iterdir())) == 1
    first.kill()  # of the supervisor: the fixture sees that everything else goes too
    finish(first, status=-signal.SIGKILL)


@pytest.mark.parametrize("victim", ["rank 1", "launcher"])
def test_the_supervisor_starts_the_ranks_again(out, watched, start_slow_job, gate, victim):
    command = start_slow_job()
    watched.first(victim).kill()
    gate.open()
    assert "Starting the ranks again" in finish(command)
    assert_echoed(out.path, 160)


def test_the_supervisor_gives_up_when_starts_make_no_progress(tmp_path, watched):
    command = watched.start("run", write_job(tmp_path, echo={"fault": "hang_at_load"}))
    while command.poll() is None:
        for rank in watched.processes().get("rank 0", []):
            with contextlib.suppress(psutil.NoSuchProcess):
                rank.kill()
        time.sleep(0.1)
    assert "committed nothing" in finish(command, status=1)


@pytest.mark.parametrize("library", ["mpich", pytest.param("open_mpi", marks=pytest.mark.openmpi)])
def test_a_frozen_rank_is_named_and_cannot_hold_the_job(out, watched, start_slow_job, gate, request, library):
    mpi = find_mpi() if library == "mpich" else request.getfixturevalue("open_mpi")
    command = start_slow_job(launcher=[*mpi.launch(), "-n", "2"], stall_seconds=1)
    watched.first("rank 1").suspend()
    gate.open()
    assert "rank 1 on" in (printed := finish(command)) and "is frozen" in printed
    assert_echoed(out.path, 160)


def test_a_frozen_rank_that_wakes_commits_nothing_twice(out, watched, start_slow_job, gate):
    command = start_slow_job(num_rows=280, stall_seconds=1)
    (rank := watched.first("rank 1")).suspend()
    next(line for line in command.stdout if "is frozen" in line)
    rank.resume()
    gate.open()
    finish(command)
    assert_echoed(out.path, 280)


@pytest.mark.parametrize("replicas", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_frozen_rank_0_is_named_and_replaced(out, watched, start_slow_job, gate, replicas):
    command = start_slow_job(num_rows=60 * replicas, replicas=replicas, stall_seconds=1)
    watched.first("rank 0").suspend()
    gate.open()
    assert "rank 0 on" in (printed := finish(command)) and "is frozen" in printed
    assert_echoed(out.path, 60 * replicas)


@pytest.mark.parametrize("num_ranks", [1, 2])
def test_with_no_supervisor_a_frozen_rank_0_ends_the_job(watched, start_slow_job, num_ranks):
    launcher = [*find_mpi().launch(), "-n", num_ranks]
    command = start_slow_job(launcher=launcher, replicas=num_ranks, stall_seconds=1)
    watched.first("rank 0").suspend()
    assert "rank 0 on" in finish(command, status=None, timeout=60) and command.returncode


def test_a_full_disk_is_a_clear_error_and_loses_nothing_committed(tmp_path, out, watched, start_slow_job, gate):
    command = start_slow_job(num_rows=100, replicas=1)
    watched.first("rank 0").rlimit(psutil.RLIMIT_FSIZE, (2000, 2000))
    gate.open()
    assert "the disk is full" in (printed := finish(command, status=1)) and "Traceback" not in printed
    assert 0 < len(read_rows(out.path)) < 100
    watched.run("run", tmp_path / "job.yaml")
    assert_echoed(out.path, 100)


@pytest.mark.slow
def test_a_job_that_is_suspended_whole_takes_nobody_for_frozen(out, watched, start_slow_job, gate):
    command = start_slow_job(stall_seconds=4)
    processes = [process for of_a_role in watched.processes().values() for process in of_a_role]
    for process in processes:
        process.suspend()
    time.sleep(12)
    for process in processes:
        process.resume()
    gate.open()
    printed = finish(command)
    assert "frozen" not in printed and "no progress" not in printed
    assert_echoed(out.path, 160)
