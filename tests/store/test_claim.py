import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import store
from support.jobs import environment
from tokenmill.report.finish import finish_attempt
from tokenmill.store import claim
from tokenmill.store.claim import Claim, OutputBusy
from tokenmill.store.folder import OutputFolder
from tokenmill.store.progress import Progress
from tokenmill.store.staging import Fenced

OWNER = """
import pathlib, sys
from support import store
with store.attempt_on(pathlib.Path(sys.argv[1]), 10) as attempt:
    writer = store.writer_for(attempt)
    print(store.commit(writer, store.results([0, 1])), flush=True)
    sys.stdin.read()
    store.commit(writer, store.results([2]))
"""


@pytest.fixture(autouse=True)
def outside_slurm(monkeypatch):
    for name in ("SLURM_JOB_ID", "SLURM_RESTART_COUNT", "TOKENMILL_SUBMISSION"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def owner(tmp_path):
    """A process in the middle of an attempt. It commits once more when its input closes."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", OWNER, tmp_path], env=environment(), text=True, **pipes) as process:
        assert process.stdout.readline() == "[0, 1]\n"
        yield process
        process.kill()


def move_to_another_host(out):
    path = OutputFolder(out).attempt(1) / "owner.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"host": "elsewhere"}))


def test_a_live_owner_keeps_the_folder_here_and_on_another_host(tmp_path, owner):
    with pytest.raises(OutputBusy, match=f"process {owner.pid}"):
        store.run(tmp_path, 10, overwrite=True)
    move_to_another_host(tmp_path)
    with pytest.raises(OutputBusy, match="elsewhere"):
        store.run(tmp_path, 10)
    owner.communicate()
    assert store.run(tmp_path, 10)[0] == list(range(3, 10))


def test_a_dead_owner_is_replaced_even_before_it_is_reaped(tmp_path, owner):
    owner.kill()
    rows, stats = store.run(tmp_path, 10)
    assert rows == list(range(2, 10))
    assert [attempt["outcome"] for attempt in stats["attempts"]] == ["killed", "complete"]


def test_a_frozen_owner_loses_its_lease_and_commits_nothing_when_it_wakes(tmp_path, owner, monkeypatch):
    move_to_another_host(tmp_path)
    owner.send_signal(signal.SIGSTOP)
    os.waitpid(owner.pid, os.WUNTRACED)
    monkeypatch.setattr(claim, "LEASE_SECONDS", 1.5)
    assert store.run(tmp_path, 10)[0] == list(range(2, 10))
    owner.send_signal(signal.SIGCONT)
    assert "Fenced" in owner.communicate()[1]
    assert store.stored_lines(tmp_path) == store.result_lines(range(10))


@pytest.mark.parametrize(
    ("first", "second", "takes_over"),
    [
        ({"SLURM_JOB_ID": "7"}, {"SLURM_RESTART_COUNT": "1"}, True),
        ({"SLURM_JOB_ID": "7", "TOKENMILL_SUBMISSION": "a"}, {"SLURM_JOB_ID": "8"}, True),
        ({"SLURM_JOB_ID": "7"}, {}, False),
        ({"TOKENMILL_SUBMISSION": "a"}, {"TOKENMILL_SUBMISSION": "b"}, False),
    ],
)
def test_only_a_slurm_successor_takes_over_from_a_survivor(tmp_path, monkeypatch, first, second, takes_over):
    monkeypatch.setattr(os, "environ", os.environ | first)
    with store.attempt_on(tmp_path, 10) as survivor:
        os.environ.update(second)
        if not takes_over:
            with pytest.raises(OutputBusy):
                store.run(tmp_path, 10)
            return
        store.run(tmp_path, 10)
        before = store.snapshot(tmp_path)
        for act in (
            lambda: store.commit(store.writer_for(survivor), store.results([0])),
            lambda: survivor.publish(Progress(rows=0, error_rows=0)),
            lambda: finish_attempt(survivor),
        ):
            with pytest.raises(Fenced):
                act()
    assert store.snapshot(tmp_path) == before


def test_of_simultaneous_claims_one_wins(tmp_path):
    start = threading.Barrier(8)

    def try_claim(_):
        start.wait()
        try:
            return Claim(OutputFolder(tmp_path), 2)
        except OutputBusy:
            return None

    with ThreadPoolExecutor(8) as pool:
        (winner,) = filter(None, pool.map(try_claim, range(8)))
    winner.release()
    assert os.listdir(OutputFolder(tmp_path).attempts) == ["0001"]
