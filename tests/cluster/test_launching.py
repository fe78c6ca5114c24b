"""Ranks and engines, started by the real launchers."""

import os
import pty
import shlex
import subprocess
import sys
from collections import namedtuple

import psutil
import pytest

from support.jobs import environment
from support.mpi_probe import PROBE, read_findings
from support.slurm import open_mpi, slurm  # noqa: F401
from tokenmill.cluster.engine_command import engine_command
from tokenmill.cluster.gpus import Gpu, count_real_gpus
from tokenmill.cluster.mpi import LIBRARY_VARIABLE, OPEN_MPI_LIBRARY, find_mpi, rank_command, under_launcher
from tokenmill.cluster.placement import Place
from tokenmill.errors import InvalidJob
from tokenmill.executors.protocol import Blueprint, Limits

LIMITS = Limits(1, 1, 1, 1)
ALL_CPUS = sorted(os.sched_getaffinity(0))
NOTE = 'it\'s "here"'


def run(argv, env=None, status=0):
    result = subprocess.run(argv, env=env or environment(), capture_output=True, text=True, timeout=120)
    assert (result.returncode == 0) == (status == 0), result.stdout + result.stderr
    return read_findings(result.stdout) if status == 0 else result.stderr


@pytest.fixture
def mpich():
    if find_mpi().vendor != "MPICH":
        pytest.skip("needs the MPICH wheel")
    return find_mpi()


@pytest.fixture
def no_driver():
    """These tests name GPUs that are not there, which a real driver would not allow."""
    if count_real_gpus():
        pytest.skip("needs a machine without GPUs")


@pytest.mark.parametrize("count", [1, 3])
def test_local_ranks_open_no_port_and_keep_no_file(mpich, tmp_path, count):
    command = rank_command(count, PROBE, tmp_path)
    (ranks,) = run(command.argv, command.environment | {"PATH": "/usr/bin:/bin"})
    assert [(rank["listens_on"], rank["shared_memory"]) for rank in ranks] == [([], [])] * count


def test_local_ranks_may_print_anything(tmp_path):
    command = rank_command(2, ["sh", "-c", "echo é━; sleep 0.2; echo ü >&2"], tmp_path)
    result = subprocess.run(command.argv, env=command.environment, capture_output=True, encoding="utf-8", check=True)
    assert (result.stdout, result.stderr) == ("é━\n" * 2, "ü\n" * 2)


def test_the_launcher_is_found_without_activation(mpich, monkeypatch):
    monkeypatch.setenv("PATH", "/usr/bin:/bin")
    assert find_mpi.__wrapped__() == mpich


@pytest.mark.openmpi
def test_with_only_open_mpi_its_launcher_is_used(open_mpi, monkeypatch, tmp_path):
    monkeypatch.setenv(LIBRARY_VARIABLE, OPEN_MPI_LIBRARY)
    monkeypatch.setattr("tokenmill.cluster.mpi.find_mpi", find_mpi.__wrapped__)
    command = rank_command(3, PROBE, tmp_path)
    (ranks,) = run(command.argv, command.environment)
    assert [(rank["vendor"], rank["cpus"], rank["shared_memory"]) for rank in ranks] == [("Open MPI", ALL_CPUS, [])] * 3


@pytest.mark.openmpi
@pytest.mark.parametrize(("mode", "task", "processes"), [("leader", [], 2), ("orchestrator", ["spawn"], 3)])
def test_on_one_host_open_mpi_needs_no_ssh(open_mpi, tmp_path, mode, task, processes):
    blueprint = Blueprint(LIMITS, 2, mode, environment={LIBRARY_VARIABLE: OPEN_MPI_LIBRARY, "PATH": str(tmp_path)})
    command = engine_command(Place(0, {"here": ()}), blueprint, PROBE + task, tmp_path)
    (engine,) = run(command.argv, command.environment)
    assert len(engine) == processes


def test_a_missing_library_is_named(mpich):
    with pytest.raises(InvalidJob, match="needs Open MPI"):
        find_mpi(f"/nowhere/{OPEN_MPI_LIBRARY}")


@pytest.mark.openmpi
def test_ranks_take_the_library_of_their_launcher_and_shed_its_binding(open_mpi):
    (ranks,) = run([open_mpi.launcher, "--allow-run-as-root", "--bind-to", "hwthread", "-n", "1", *PROBE])
    assert [(rank["vendor"], rank["under_launcher"], rank["cpus"]) for rank in ranks] == [("Open MPI", True, ALL_CPUS)]


@pytest.mark.openmpi
def test_a_launcher_of_another_library_is_refused(mpich, open_mpi):
    complaint = run([mpich.launcher, "-n", "2", *PROBE], environment(MPI4PY_LIBMPI=OPEN_MPI_LIBRARY), status=1)
    assert "it started 2 ranks, but Open MPI sees a world of 1" in complaint


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"SLURM_NTASKS": "4", "SLURM_PROCID": "0"}, False),
        ({"SLURM_STEP_NUM_TASKS": "1", "PMIX_RANK": "0", "SLURM_PTY_PORT": "4000"}, False),
        ({"SLURM_STEP_NUM_TASKS": "1", "PMIX_RANK": "0"}, True),
        ({"SLURM_STEP_NUM_TASKS": "4"}, True),
        ({"SLURM_STEP_NUM_TASKS": "4", "SLURM_PTY_PORT": "4000", "SLURM_TASK_PID": str(2**22 + 1)}, False),
    ],
)
def test_batch_and_interactive_shells_are_not_ranks(monkeypatch, variables, expected):
    monkeypatch.setattr(os, "environ", variables)
    assert under_launcher() is expected


@pytest.mark.slurm
def test_what_is_typed_into_an_srun_shell_is_a_rank_only_under_a_further_launcher(slurm, mpich, tmp_path):
    source = "from tokenmill.cluster.mpi import launcher_size; print(launcher_size(), file=open('sizes', 'a'))"
    ask = shlex.join([sys.executable, "-c", source])
    typed = f"{ask}; srun --overlap -n 2 {ask}; {shlex.quote(str(mpich.launcher))} -launcher fork -n 1 {ask}; exit\n"
    keyboard, terminal = pty.openpty()
    os.write(keyboard, typed.encode())
    shell = slurm.command("srun", "--nodes=1", "--ntasks=4", "--mpi=pmi2", "--pty", "bash", "--norc")
    subprocess.run(shell, env=environment(), cwd=tmp_path, stdin=terminal, stdout=terminal, timeout=120, check=True)
    os.close(keyboard)
    os.close(terminal)
    assert (tmp_path / "sizes").read_text().split() == ["None", "2", "2", "1"]


@pytest.mark.slurm
def test_srun_gives_one_world_or_a_refusal(slurm, mpich):
    srun = ["srun", "--nodes=2", "--ntasks=2"]
    for plugin, vendor in (("pmi2", "MPICH"), ("pmix", "Open MPI")):
        (ranks,) = run(slurm.command(*srun, f"--mpi={plugin}", *PROBE))
        assert [(rank["node"], rank["vendor"]) for rank in ranks] == [("n1", vendor), ("n2", vendor)]
    assert "srun --mpi=pmi2" in run(slurm.command(*srun, "--mpi=none", *PROBE), status=1)


@pytest.mark.slurm
def test_between_nodes_mpich_avoids_the_transport_whose_addresses_overflow_srun(slurm, mpich):
    printed = slurm.run("srun", "--nodes=2", "--mpi=pmi2", *PROBE, env=environment(MPIR_CVAR_DEBUG_SUMMARY="1")).stdout
    assert "provider: tcp" in printed


@pytest.mark.openmpi
@pytest.mark.parametrize(("mode", "processes"), [("leader", 2), ("orchestrator", 3)])
def test_mpich_ranks_start_open_mpi_engines_on_their_own_gpus(mpich, open_mpi, no_driver, mode, processes):
    variables = environment(CUDA_VISIBLE_DEVICES="4,5,6,7", ENGINE_NEEDS_OPEN_MPI="1")
    engines = run([mpich.launcher, "-n", "2", *PROBE, "engine", mode, "2"], variables)
    assert sorted([process["gpus"] for process in engine] for engine in engines) == [
        ["4,5"] * processes,
        ["6,7"] * processes,
    ]
    for process in engines[0]:
        assert (process["vendor"], process["cpus"], process["note"]) == ("Open MPI", ALL_CPUS, NOTE)


@pytest.mark.openmpi
def test_an_engine_under_a_binding_launcher_gets_every_core(open_mpi, no_driver):
    variables = {name: value for name, value in environment().items() if name != "OMP_NUM_THREADS"}
    ((engine,),) = run(
        [open_mpi.launcher, "--allow-run-as-root", "-n", "1", *PROBE, "engine", "single", "1"], variables
    )
    assert (engine["cpus"], engine["under_launcher"]) == (ALL_CPUS, False)
    assert int(engine["threads"]) == len(ALL_CPUS) * psutil.cpu_count(logical=False) // psutil.cpu_count()


@pytest.mark.slurm
def test_an_engine_across_nodes_is_a_step_of_its_own(slurm, no_driver):
    srun = ["srun", "--nodes=2", "--ntasks-per-node=1", "--gres=gpu:2", "--mpi=pmi2"]
    (engine,) = run(slurm.command(*srun, *PROBE, "engine", "leader", "4"), environment(ENGINE_NEEDS_OPEN_MPI="1"))
    assert [(process["node"], process["gpus"], process["note"]) for process in engine] == [
        (node, "0,1", NOTE) for node in ("n1", "n1", "n2", "n2")
    ]


@pytest.mark.parametrize("library", [None, pytest.param(OPEN_MPI_LIBRARY, marks=pytest.mark.openmpi)])
def test_without_slurm_an_engine_across_nodes_starts_from_a_host_list(request, tmp_path, monkeypatch, library):
    """The two hosts are two names of this one."""
    if library:
        request.getfixturevalue("open_mpi")
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    place = Place(0, {"localhost": (Gpu("2"),), "127.0.0.1": (Gpu("5"),)})
    settings = {"NOTE": NOTE, "HYDRA_LAUNCHER": "fork", "OMPI_MCA_btl": "self,vader", "UCX_TLS": "self,sm"}
    blueprint = Blueprint(LIMITS, 2, "leader", environment=settings | ({LIBRARY_VARIABLE: library} if library else {}))
    command = engine_command(place, blueprint, PROBE, tmp_path)
    (engine,) = run(command.argv, command.environment)
    assert [(process["gpus"], process["note"]) for process in engine] == [("2", NOTE), ("5", NOTE)]


def test_an_orchestrator_cannot_span_nodes(tmp_path):
    place = Place(0, {"a": (Gpu("0"),), "b": (Gpu("0"),)})
    with pytest.raises(InvalidJob, match="leader mode"):
        engine_command(place, Blueprint(LIMITS, 2, "orchestrator"), PROBE, tmp_path)


def test_an_engine_keeps_the_sites_settings_but_not_the_launchers(monkeypatch, tmp_path):
    kept = {"OPAL_PREFIX": "/opt/mpi", "OMPI_MCA_coll": "^hcoll", "NCCL_DEBUG": "INFO", "OMP_NUM_THREADS": "5"}
    dropped = {"OMPI_MCA_ess": "pmi", "PMIX_RANK": "3", "PMI_FD": "7", "SLURM_PROCID": "3", "MPI_LOCALNRANKS": "2"}
    for name, value in (kept | dropped).items():
        monkeypatch.setenv(name, value)
    command = engine_command(Place(0, {"a": ()}), Blueprint(LIMITS, wrapper=("nice",)), ["python"], tmp_path)
    assert command.argv == ["nice", "python"]
    assert kept.items() <= command.environment.items() and not dropped.keys() & command.environment.keys()


@pytest.mark.parametrize(("file_system", "is_moved"), [(None, True), ("nfs4", True), ("lustre", True), ("ext4", False)])
def test_the_triton_cache_leaves_a_networked_or_missing_home(monkeypatch, tmp_path, file_system, is_moved):
    Mount = namedtuple("Mount", "mountpoint fstype")
    monkeypatch.setattr(
        psutil, "disk_partitions", lambda all: [Mount("/", "xfs"), Mount(str(tmp_path), file_system or "xfs")]
    )
    monkeypatch.setenv("HOME", str(tmp_path if file_system else tmp_path / "not mounted"))
    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
    command = engine_command(Place(0, {"a": ()}), Blueprint(LIMITS), ["python"], tmp_path)
    assert command.environment.get("TRITON_CACHE_DIR", "").startswith("/tmp/tokenmill-triton-") is is_moved
