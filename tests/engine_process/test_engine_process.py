"""The engine's process, through the client that ranks and the Python API share."""

import contextlib
import subprocess
import sys

import psutil
import pyarrow as pa
import pytest

from support.executors import answer
from support.jobs import ECHO, environment, wait_until, write_bare_model
from support.models import TINY_VOCAB_SIZE
from tokenmill.engine_process.client import EngineFailure
from tokenmill.engine_process.local import LocalEngine
from tokenmill.executors.batches import REQUESTS
from tokenmill.job.engine import Engine
from tokenmill.job.sampling import Sampling
from tokenmill.runtime.resolve import resolve_engine


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", environment()["PYTHONPATH"])
    before = set(psutil.Process().children(recursive=True))

    def start(options=None, n=1, **settings):
        model = str(write_bare_model(tmp_path / "model"))
        engine = Engine(model=model, backend=ECHO, device="cpu", options=options or {}, **settings)
        resolved = resolve_engine(engine, Sampling(n=n, temperature=1))
        return LocalEngine(resolved.setup, resolved.blueprint, resolved.places[0], tmp_path / "engine.log")

    yield start
    assert set(psutil.Process().children(recursive=True)) <= before


def requests(*rows):
    return pa.RecordBatch.from_pylist([{"row": row, "input_ids": [5, 6], "max_tokens": 4} for row in rows], REQUESTS)


@pytest.mark.parametrize("tensor_parallel", [1, 2])
def test_answers_come_back(start, tensor_parallel):
    with start({"limits": {"max_prompt_tokens": 99}}, tensor_parallel=tensor_parallel) as engine:
        engine.submit(requests(7, 8))
        answers = engine.poll(30)["output_ids"].to_pylist()
        assert answers == [answer([5, 6], row, max_tokens=4, vocab_size=TINY_VOCAB_SIZE) for row in (7, 8)]
        assert engine.limits.max_prompt_tokens == 99
        assert engine.stats().generated_tokens == 8


def test_a_cancelled_row_is_never_mentioned_even_if_it_had_finished(start):
    with start() as engine:
        engine.submit(requests(1, 2))
        engine.cancel([1])
        assert engine.poll(30)["row"].to_pylist() == [2]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("crash", "SIGKILL"),
        ("out_of_memory", "CUDA out of memory"),
        ("hang", "no progress for 0.5 s"),
        ("spin", "no progress for 0.5 s"),
        ("answer_twice", "answered a row twice"),
        ("lose_a_sample", "without all of its 2 samples"),
    ],
)
def test_a_lost_engine_names_its_cause(start, fault, cause):
    patience = 0.5 if "no progress" in cause else 300
    with start({"fault": fault}, n=2, stall_seconds=patience) as engine, pytest.raises(EngineFailure, match=cause):
        engine.submit(requests(1))
        engine.poll(30)


def test_an_idle_engine_is_not_stuck(start):
    with start(stall_seconds=1) as engine:
        assert not len(engine.poll(1.5))
        engine.submit(requests(1))
        assert len(engine.poll(30)) == 1


def test_an_engine_that_cannot_load_says_why_and_logs_the_traceback(start, tmp_path):
    with pytest.raises(EngineFailure, match="fallen off the bus"):
        start({"fault": "fail_to_load"})
    assert "Traceback" in (tmp_path / "engine.log").read_text()


def test_loading_has_a_limit_of_its_own(start):
    with pytest.raises(EngineFailure, match="load_seconds"):
        start({"fault": "hang_at_load"}, load_seconds=1)


def test_nothing_outlives_a_killed_owner(tmp_path):
    """Not even a stopped process that ignores SIGTERM in a session of its own."""
    stubborn = "trap '' TERM; echo $$ > pid.tmp; mv pid.tmp pid; kill -STOP $$; sleep 100"
    owner = f"""
import os, pathlib, time
from tokenmill.engine_process.reaper import ReapedProcess
kept = ReapedProcess(["sh", "-c", 'setsid sh -c "$0" & wait', {stubborn!r}], os.environ, pathlib.Path("scratch"))
time.sleep(100)
"""
    (tmp_path / "scratch").mkdir()
    with subprocess.Popen([sys.executable, "-c", owner], cwd=tmp_path, env=environment()) as process:
        wait_until((tmp_path / "pid").exists)
        orphan = psutil.Process(int((tmp_path / "pid").read_text()))
        process.kill()
    wait_until(lambda: not (tmp_path / "scratch").exists())
    with contextlib.suppress(psutil.NoSuchProcess):
        assert orphan.status() == psutil.STATUS_ZOMBIE
