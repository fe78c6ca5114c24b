"""Whole jobs on engines of several processes, with real launchers and GPUs that exist only by name."""

import os
import signal
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from support.jobs import finish, random_prompts, read_rows, read_stats, start_tokenmill, wait_until, write_job
from support.requests import generate, setup_for
from support.slurm import open_mpi, slurm  # noqa: F401
from support.tensorrt import MEDUSA, RELEASE_1_4, write_engine
from tokenmill.cluster.mpi import find_mpi

pytestmark = pytest.mark.openmpi

PROMPTS = random_prompts(48)
SAMPLING = {"max_tokens": 10, "temperature": 0.8, "ignore_eos": True}
SRUN = ("srun", f"--mpi={find_mpi().srun_plugin}", "--kill-on-bad-exit=1")
TWO_NODES = (*SRUN, "--nodes=2", "--ntasks-per-node=1", "--gpus-per-node=1")


@dataclass(frozen=True)
class Worker:
    pid: int
    role: str
    rank: int
    node: str
    gpus: str


class Run:
    """A job on the stand-in, whose workers sign in to a folder. Its engines pause midway until `assert_complete`."""

    def __init__(self, folder, launcher, engine, **variables):
        self.folder, self.out = folder / "workers", folder / "out"
        self.folder.mkdir()
        self.gate = folder / "gate"
        self.gate.touch()
        engine = {"max_batch_size": 4} | engine
        job = write_job(folder, PROMPTS, engine=engine, sampling=SAMPLING, output={"commit_seconds": 0.2})
        variables |= {"STANDIN_PROCESS_FOLDER": str(self.folder), "STANDIN_GATE": str(self.gate)}
        self.process = start_tokenmill("run", job, launcher=launcher, **variables)

    def workers(self):
        names = (path.name.split(" ") for path in self.folder.iterdir())
        return [Worker(int(pid), role, int(rank), node, gpus) for pid, role, rank, node, gpus in names]

    def wait_for_results(self, num_replicas=1):
        wait_until(lambda: self.process.poll() is not None or len([*self.out.glob("data/*.parquet")]) == num_replicas)
        assert self.process.poll() is None, finish(self.process, status=None)

    def assert_complete(self, expected):
        self.gate.unlink()
        finish(self.process)
        assert [(line["row"], line["output_ids"]) for line in read_rows(self.out)] == list(enumerate(expected))
        assert (self.out / "_SUCCESS").exists()
        wait_until(lambda: not any(is_alive(worker.pid) for worker in self.workers()), timeout=15)


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture
def start(tmp_path):
    runs = []
    yield lambda *arguments, **variables: runs.append(Run(tmp_path, *arguments, **variables)) or runs[-1]
    for run in runs:
        run.process.terminate()
        finish(run.process, status=None)


@pytest.fixture
def expected(standin, tiny_engine, open_mpi):
    """The answers of an unsharded engine in this process."""
    standin()
    return [line["output_ids"] for line in generate(setup_for(tiny_engine, SAMPLING), PROMPTS)]


@pytest.fixture
def two_way_engine(tiny_model, tmp_path):
    return {"model": write_engine(tmp_path / "engine", tiny_model, tp=2)}


def assert_two_replicas_ran(run):
    workers = {(worker.role, worker.rank, worker.gpus) for worker in run.workers()}
    assert workers == {("executorWorker", rank, gpus) for rank in (0, 1) for gpus in ("0,1", "2,3")}
    assert all(replica["rows"] for replica in read_stats(run.out)["attempts"][0]["replicas"])


def test_two_orchestrators_under_mpirun_and_a_killed_worker_costs_a_restart_and_no_row(
    start, expected, two_way_engine, open_mpi
):
    run = start([*open_mpi.launch(), "-n", "2"], two_way_engine, CUDA_VISIBLE_DEVICES="0,1,2,3")
    run.wait_for_results(num_replicas=2)
    victim = next(worker for worker in run.workers() if worker.rank == 1)
    os.kill(victim.pid, signal.SIGKILL)
    run.assert_complete(expected)
    assert_two_replicas_ran(run)
    stats = read_stats(run.out)
    assert (len(stats["attempts"]), stats["engine_failures"], stats["error_rows"]) == (1, 1, 0)
    assert stats["counters"]["iterations"] > 0


@pytest.mark.slurm
def test_two_orchestrators_under_srun(start, expected, two_way_engine, slurm):
    run = start(slurm.command(*SRUN, "--nodes=1", "--ntasks=2", "--gpus-per-node=4"), two_way_engine)
    run.wait_for_results(num_replicas=2)
    run.assert_complete(expected)
    assert_two_replicas_ran(run)


@pytest.mark.slurm
def test_gpus_that_a_rank_cannot_see_are_refused(start, expected, two_way_engine, slurm):
    run = start(slurm.command(*SRUN, "--nodes=1", "--ntasks=2", "--gpus-per-task=1"), two_way_engine)
    assert "--gpus-per-node in place of --gpus-per-task" in finish(run.process, status=None)
    assert run.process.returncode and not run.workers()


@pytest.mark.slurm
@pytest.mark.parametrize("backend", ["tensorrt", "trtllm"])
def test_an_engine_over_two_nodes_survives_a_killed_rank(start, expected, two_way_engine, tiny_model, slurm, backend):
    checkpoint = {"model": tiny_model, "backend": "trtllm", "pipeline_parallel": 2}
    run = start(slurm.command(*TWO_NODES), two_way_engine if backend == "tensorrt" else checkpoint)
    run.wait_for_results()
    workers = sorted(run.workers(), key=lambda worker: worker.rank)
    assert [worker.node for worker in workers] == ["n1", "n2"]
    os.kill(workers[1].pid, signal.SIGKILL)
    run.assert_complete(expected)
    assert (len(run.workers()), read_stats(run.out)["engine_failures"]) == (4, 1)


@pytest.mark.slurm
def test_builtin_over_two_nodes_survives_a_killed_rank(tmp_path, quick_model, slurm, gate):
    prompts, sampling = random_prompts(16), SAMPLING | {"max_tokens": 20}
    engine = {"model": quick_model, "backend": gate.before("builtin"), "tensor_parallel": 2, "max_batch_size": 2}
    job = write_job(tmp_path, prompts, engine=engine, sampling=sampling, output={"commit_seconds": 0.2})
    process = start_tokenmill("run", job, launcher=slurm.command(*TWO_NODES), GLOO_SOCKET_IFNAME="lo")
    try:
        wait_until(lambda: process.poll() is not None or any(tmp_path.glob("out/data/*.parquet")), timeout=180)
        (rank,) = gate.engine_processes("n2")
        rank.kill()
    finally:
        gate.open()
        finish(process, timeout=240)
    unsharded = generate(setup_for(quick_model, sampling, backend="builtin", device="cpu"), prompts)
    assert [line["output_ids"] for line in read_rows(tmp_path / "out")] == [line["output_ids"] for line in unsharded]
    assert read_stats(tmp_path / "out")["engine_failures"] == 1


def test_a_sharded_checkpoint_runs_without_spawning_on_release_1_4(start, standin, tiny_model, open_mpi):
    standin(RELEASE_1_4)
    expected = [line["output_ids"] for line in generate(setup_for(tiny_model, SAMPLING, backend="trtllm"), PROMPTS)]
    engine = {
        "model": tiny_model,
        "backend": "trtllm",
        "tensor_parallel": 2,
        "expert_parallel": 2,
        "max_batch_size": 48,
    }
    run = start((), engine, CUDA_VISIBLE_DEVICES="0,1")
    run.assert_complete(expected)
    assert sorted((worker.role, worker.rank) for worker in run.workers()) == [("llm-worker", 0), ("llm-worker", 1)]


def test_a_medusa_job_with_its_own_executor_worker_reports_acceptance(standin, tiny_model, tmp_path, open_mpi):
    worker = Path(standin(editable=True), "tensorrt_llm/bin/executorWorker").rename(tmp_path / "my worker")
    engine = {"model": write_engine(tmp_path / "engine", tiny_model, **MEDUSA), "tokenizer": tiny_model}
    engine |= {"medusa_choices": [[0], [0, 0]], "mode": "orchestrator", "executor_worker": worker.name}
    job = write_job(tmp_path, [list(range(3, 70))] * 2 + [[384], [5] * 249], engine=engine, max_error_rate=1)
    finish(start_tokenmill("run", job))
    assert [line["error_code"] for line in read_rows(tmp_path / "out")] == [
        None,
        None,
        "bad_token_id",
        "prompt_too_long",
    ]
    counters = read_stats(tmp_path / "out")["counters"]
    assert counters["draft_tokens"] > counters["accepted_draft_tokens"] and counters["kv_reused_blocks"] == 2
