"""A submitted job on a real Slurm, through everything that a cluster does to it.

Each story has a cluster of its own. They spend their time waiting for Slurm, so they all run at once.
"""

import os
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path

import psutil
import pytest

from support.containers import install_runtime
from support.executors import read_traces
from support.jobs import TOKENMILL, UNUSED_ID, assert_echoed, environment, read_rows, read_stats, write_job
from support.slurm import local_cluster, wait_until
from tokenmill.store.claim import read_owner
from tokenmill.store.folder import OutputFolder
from tokenmill.store.verify import verify_output

pytestmark = [pytest.mark.slurm, pytest.mark.xdist_group("surviving")]

EXAMPLES = Path(__file__).parents[2] / "slurm"
NUM_ROWS, ROWS_BEFORE_STALL = 120, 10
PATIENCE_SECONDS = 240
STORIES = {}


def story(function):
    STORIES[function.__name__] = function
    return function


class Scene:
    """A job whose first engines stall after a few rows, so that it is unfinished until something has happened."""

    def __init__(self, cluster, folder):
        self.cluster, self.folder, self.out = cluster, folder, OutputFolder(folder / "out")

    def write(self, *, stalls=2, rows=NUM_ROWS, slurm=None, echo=None, **sections):
        stall = {"fault": "spin", "fault_after_rows": ROWS_BEFORE_STALL, "fault_times": stalls} if stalls else {}
        echo = {"rows_per_step": 2, "folder": str(self.folder), **stall, **(echo or {})}
        sections = {"output": {"commit_seconds": 0.5}, "slurm": {"nodes": 2, **(slurm or {})}, **sections}
        return write_job(self.folder, rows, echo=echo, **sections)

    def submit(self, *options, path=os.environ["PATH"], **settings):
        """From a shell whose defaults would hide the job from squeue, and overrule its drain signal."""
        command = [*TOKENMILL, "submit", self.write(**settings), "--parsable", *options]
        shell = environment(PATH=path, SQUEUE_PARTITION="urgent", SBATCH_SIGNAL="B:USR2@5")
        self.id = self.cluster.run(*command, env=shell, timeout=PATIENCE_SECONDS).stdout.strip()

    def wait(self, condition):
        def holds_while_a_job_lives():
            has_ended = not self.cluster.run("squeue", "--noheader").stdout
            value = condition()
            assert value or not has_ended, self.log
            return value

        return wait_until(holds_while_a_job_lives, PATIENCE_SECONDS, lambda: self.log)

    def wait_for_stall(self, engines=2):
        def stalled():
            return [steps for steps in read_traces(self.folder) if len(steps) * 2 > ROWS_BEFORE_STALL]

        self.wait(lambda: len(stalled()) >= engines)

    def follow_successor(self):
        first = self.id
        self.id = self.wait(lambda: {(self.out.slurm / "job_id").read_text().strip()} - {first, ""}).pop()

    @property
    def log(self):
        return "".join(path.read_text() for path in sorted(self.out.logs.glob("slurm-*.log")))

    @property
    def coordinator(self):
        return read_owner(self.out, self.out.attempt_numbers()[-1]).pid

    def end(self):
        """The job's state and exit status."""
        state = self.cluster.wait_for_end(self.id, PATIENCE_SECONDS)
        return state, int(self.cluster.show(self.id, "exit_code")) >> 8

    def assert_verified(self, *, restarts):
        self.wait(self.out.success.exists)
        assert self.end() == ("COMPLETED", 0), self.log
        assert int(self.cluster.show(self.id, "RestartCnt")) == restarts, self.log
        assert_echoed(self.out.path, NUM_ROWS)
        assert verify_output(self.out)[1] == []

    def assert_first_attempt_committed(self):
        first = read_stats(self.out.path)["attempts"][0]
        assert (first["outcome"], first["rows"]) == ("stopped", 2 * ROWS_BEFORE_STALL), self.log


NEVER_UNASKED = {"commit_seconds": 3600}
ONE_NODE = {"nodes": 1}


@story
def a_real_time_limit(scene):
    """Slurm looks at its limits every 30 s, whatever a busy machine got done, so the next attempt is given room."""
    scene.submit(slurm={"time": 1})
    scene.wait(lambda: scene.cluster.show(scene.id, "RestartCnt") == "1")
    scene.cluster.run("scontrol", "update", f"JobId={scene.id}", "TimeLimit=30")
    for number in range(2):
        (scene.folder / f"fault-{number}").touch()  # no stall is left for it
    scene.assert_verified(restarts=1)
    assert "drained" in scene.log


@story
def a_launcher_that_never_exits_does_not_hold_the_allocation(scene):
    (srun := scene.folder / "bin/srun").parent.mkdir()
    srun.write_text(f'#!/bin/bash\n{shutil.which("srun")} "$@"\ntrap "" TERM\nexec sleep 1000\n')
    srun.chmod(0o755)
    scene.submit(stalls=0, slurm=ONE_NODE, path=f"{srun.parent}:{os.environ['PATH']}")
    scene.assert_verified(restarts=0)
    assert "the ranks are done, but srun has not exited" in scene.log


@story
def an_outage_gives_the_nodes_back_for_a_while(scene):
    scene.submit(stalls=0, slurm=ONE_NODE | {"options": ["--hold"]}, engine={"stall_seconds": 20})
    os.mkfifo(hanging := scene.folder / "model/generation_config.json")
    scene.cluster.run("scontrol", "release", scene.id)
    scene.wait(lambda: "storage does not answer" in scene.log)
    hanging.unlink()
    scene.assert_verified(restarts=1)
    (said,) = (line[:19] for line in scene.log.splitlines() if "storage does not answer" in line)
    waited = datetime.fromisoformat(scene.cluster.show(scene.id, "EligibleTime")) - datetime.fromisoformat(said)
    assert waited.total_seconds() >= 20, scene.log  # Slurm by itself waits 11 s


@story
def a_nodes_slurmd_is_killed(scene):
    """It is the node of the batch script and of rank 0, and both live on unaware."""
    scene.submit()
    scene.wait_for_stall()
    scene.cluster.kill_node("n1")
    scene.wait(lambda: scene.cluster.show(scene.id, "RestartCnt") == "1")
    scene.cluster.boot_node("n1")
    scene.assert_verified(restarts=1)


@story
def a_drain_signal_commits_and_requeues_and_overwrites_only_once(scene):
    scene.submit("--overwrite", output=NEVER_UNASKED)
    scene.wait_for_stall()
    for path in (scene.out.manifest, *scene.out.slurm.glob("*/began")):
        os.utime(path, (10**9, 10**9))  # written within one second, on a file system that keeps no fractions
    scene.cluster.run("scancel", "--batch", "--signal=USR1", scene.id)
    scene.assert_verified(restarts=1)
    scene.assert_first_attempt_committed()


@story
def an_operator_requeues_it(scene):
    scene.submit(output=NEVER_UNASKED)
    scene.wait_for_stall()
    scene.cluster.run("scontrol", "requeue", scene.id)
    scene.assert_verified(restarts=1)
    scene.assert_first_attempt_committed()


@story
def without_requeue_a_drain_submits_a_successor(scene):
    scene.submit(slurm=ONE_NODE | {"requeue": False}, stalls=1)
    scene.wait_for_stall(engines=1)
    scene.cluster.run("scancel", "--batch", "--signal=USR1", scene.id)
    assert scene.end() == ("FAILED", 75)
    scene.follow_successor()
    scene.assert_verified(restarts=0)


@story
def without_requeue_preemption_submits_a_successor(scene):
    scene.submit(slurm={"requeue": False}, output=NEVER_UNASKED)
    scene.wait_for_stall()
    scene.cluster.run("srun", "--partition=urgent", "--nodes=2", "--gres=gpu:4", "true")
    scene.follow_successor()
    scene.assert_verified(restarts=0)
    scene.assert_first_attempt_committed()


@story
def slowly_preemption_requeues_it(scene):
    scene.submit(output=NEVER_UNASKED)
    scene.wait_for_stall()
    scene.cluster.run("srun", "--partition=urgent", "--nodes=2", "--gres=gpu:4", "true")
    scene.assert_verified(restarts=1)
    scene.assert_first_attempt_committed()


@story
def slowly_the_limit_strikes_with_no_warning(scene):
    scene.submit(slurm={"time": 1, "setup": "trap '' USR1"}, output=NEVER_UNASKED)
    scene.assert_verified(restarts=1)
    scene.assert_first_attempt_committed()
    assert "out of time" in scene.log


@story
def scancel_commits_and_is_final(scene):
    scene.submit(output=NEVER_UNASKED)
    scene.wait_for_stall()
    scene.cluster.run("scancel", scene.id)
    assert scene.end()[0] == "CANCELLED"
    assert scene.cluster.run("squeue", "--noheader").stdout == ""
    assert len(read_rows(scene.out.path)) == 2 * ROWS_BEFORE_STALL, scene.log


@story
def a_lost_rank_starts_the_step_again(scene):
    scene.submit()
    scene.wait_for_stall()
    os.kill(scene.coordinator, signal.SIGKILL)
    scene.assert_verified(restarts=0)
    assert "starting the step again" in scene.log


@story
def a_frozen_rank_0_with_no_peer_is_ended(scene):
    scene.submit(slurm=ONE_NODE, stalls=1, engine={"stall_seconds": 15})
    scene.wait_for_stall(engines=1)
    os.kill(scene.coordinator, signal.SIGSTOP)
    scene.assert_verified(restarts=0)
    assert "rank 0 is frozen" in scene.log


@story
def attempts_without_progress_end_the_job(scene):
    scene.submit(slurm={"python": "/bin/false", "max_idle_attempts": 4})
    scene.wait(lambda: "giving up" in scene.log)
    assert scene.end() == ("FAILED", 1)
    assert scene.cluster.show(scene.id, "RestartCnt") == "1"  # the last attempt was given other nodes
    assert "4 attempts in a row committed nothing" in scene.log


@story
def the_exit_status_is_tokenmills_own(scene):
    scene.submit(stalls=0, rows=[[5], [UNUSED_ID]], echo={"refused_id": UNUSED_ID})
    assert scene.end() == ("FAILED", 3)


def an_engine_across_nodes_in_a_container(scene, runtime):
    image, path = install_runtime(scene.folder / "runtime", runtime)
    slurm = {"container": runtime, "image": image, "gpus_per_node": 1, "mounts": "/a:/b"}
    scene.submit(slurm=slurm, engine={"tensor_parallel": 2}, path=path)
    scene.wait_for_stall(engines=1)
    *mounts, own = (scene.folder / "runtime/mounts").read_text().strip().split(",")
    assert own == "/a:/b" and ("/tmp:/tmp" in mounts) == (runtime == "pyxis")
    assert any(scene.folder.is_relative_to(mount.partition(":")[0]) for mount in mounts)


@story
def in_apptainer_a_lost_engine_across_nodes_gets_a_new_step(scene):
    an_engine_across_nodes_in_a_container(scene, "apptainer")
    (trace,) = scene.folder.glob("trace-*")
    psutil.Process(int(trace.name.removeprefix("trace-"))).kill()
    scene.assert_verified(restarts=0)
    assert read_stats(scene.out.path)["engine_failures"] == 1


@story
def in_pyxis_a_job_drains_with_no_scontrol_at_hand(scene):
    an_engine_across_nodes_in_a_container(scene, "pyxis")
    scene.cluster.run("scancel", "--batch", "--signal=USR1", scene.id)
    scene.assert_verified(restarts=1)


@story
def the_bare_example_drains_and_requeues(scene):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    command = ["sbatch", "--parsable", "--ntasks-per-node=1", EXAMPLES / "bare.sbatch", scene.write(), scene.out.path]
    scene.id = scene.cluster.run(*command, env=environment(PATH=path), cwd=scene.folder).stdout.strip()
    scene.wait_for_stall()
    scene.cluster.run("scancel", "--batch", "--signal=USR1", scene.id)
    scene.assert_verified(restarts=1)


@story
def the_container_example_runs(scene):
    image, path = install_runtime(scene.folder / "runtime", "pyxis")
    arguments = [EXAMPLES / "container.sbatch", image, scene.folder, scene.write(stalls=0)]
    command = ["sbatch", "--parsable", "--ntasks-per-node=1", *arguments]
    scene.id = scene.cluster.run(*command, env=environment(PATH=path), cwd=scene.folder).stdout.strip()
    scene.assert_verified(restarts=0)


def tell(name, folder):
    with local_cluster() as cluster:
        STORIES[name](Scene(cluster, folder))


@pytest.fixture(scope="module")
def endings(request, tmp_path_factory):
    """The stories that were selected, under way. The first ones are the longest."""
    names = [item.callspec.params["name"] for item in request.session.items if item.module is request.module]
    with ThreadPoolExecutor(4) as pool:
        yield {name: pool.submit(tell, name, tmp_path_factory.mktemp("story")) for name in names}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * name.startswith("slowly")) for name in STORIES]
)
def test_surviving(endings, name):
    endings[name].result()
