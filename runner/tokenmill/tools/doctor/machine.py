"""Checks that need no job."""

import importlib.util
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from tokenmill.cluster.engine_command import engine_command
from tokenmill.cluster.environment import Command
from tokenmill.cluster.gpus import Gpu, GpuReading, read_gpu, visible_gpus
from tokenmill.cluster.mpi import OPEN_MPI_LIBRARY, Mpi, find_mpi, rank_command
from tokenmill.cluster.placement import Place
from tokenmill.engine_process.reaper import ReapedProcess, make_scratch
from tokenmill.errors import InvalidJob
from tokenmill.executors import vllm
from tokenmill.executors.protocol import Blueprint, Limits
from tokenmill.executors.tensorrt_llm.installation import ENVIRONMENT, find_installation
from tokenmill.tools.doctor.finding import Finding

PROBE_SECONDS = 60
SUCCESS = "the probe succeeded"
_JOIN = f"""
from tokenmill.cluster.mpi import join_world
if join_world().allreduce(1) == 2:
    print("{SUCCESS}")
"""
_SPAWN = f"""
import sys
from mpi4py import MPI
worker = "from mpi4py import MPI; parent = MPI.Comm.Get_parent(); parent.Barrier(); parent.Disconnect()"
workers = MPI.COMM_SELF.Spawn(sys.executable, ["-c", worker], 2)
workers.Barrier()
workers.Disconnect()
print("{SUCCESS}")
"""


def check_mpi() -> Iterator[Finding]:
    try:
        mpi = find_mpi()
    except InvalidJob as error:
        yield Finding("MPI", "FAIL", str(error))
        return
    name = f"{mpi.vendor} {mpi.version} with {mpi.launcher}"
    if fault := _probe(lambda scratch: rank_command(2, [sys.executable, "-c", _JOIN], scratch)):
        remedy = "Mend that, or run `pip install mpich` for an MPI that needs no set-up"
        yield Finding("MPI", "FAIL", f"{name} cannot start two ranks. {remedy}\n{fault}")
    else:
        yield Finding("MPI", "ok", f"{name} started two ranks; under Slurm, use srun --mpi={mpi.srun_plugin}")
    if mpirun := shutil.which("mpirun"):
        yield _check_mpirun(mpirun, mpi)


def _check_mpirun(mpirun: str, mpi: Mpi) -> Finding:
    """Ranks can change over to Open MPI's library for its launcher, but to no other."""
    banner = subprocess.run([mpirun, "--version"], capture_output=True, text=True, stdin=subprocess.DEVNULL).stdout
    is_open_mpi = "Open MPI" in banner or "OpenRTE" in banner
    try:
        library = find_mpi(OPEN_MPI_LIBRARY) if is_open_mpi else mpi
    except InvalidJob:
        library = mpi
    if library.is_open_mpi == is_open_mpi:
        return Finding("mpirun", "ok", f"{mpirun}, the first on PATH, fits {library.vendor} {library.version}")
    mismatch = f"{mpirun}, the first on PATH, does not belong to {mpi.vendor}, so every rank would be rank 0"
    return Finding("mpirun", "FAIL", f"{mismatch}. Put {mpi.launcher.parent} first on PATH, or use no launcher")


def check_spawning(*, is_needed: bool) -> Finding:
    """As orchestrator mode does it, with the same launcher and environment."""
    blueprint = Blueprint(Limits(0, 0, 0, 0), 2, "orchestrator", environment=ENVIRONMENT)
    argv = [sys.executable, "-c", _SPAWN]
    if fault := _probe(lambda scratch: engine_command(Place(0, {"localhost": ()}), blueprint, argv, scratch)):
        remedy = "Only sharded TensorRT engines spawn, and with engine.mode: leader they do not"
        return Finding("spawning", "FAIL" if is_needed else "note", f"MPI_Comm_spawn does not work. {remedy}\n{fault}")
    return Finding("spawning", "ok", "Open MPI spawned two workers, as orchestrator mode does")


def _probe(make_command: Callable[[Path], Command]) -> str | None:
    """What went wrong, if anything. Some launchers exit with 0 whatever happened, so only the output counts."""
    scratch = make_scratch()
    try:
        command = make_command(scratch)
    except InvalidJob as error:
        shutil.rmtree(scratch)
        return str(error)
    with tempfile.TemporaryFile() as log:
        process = ReapedProcess(command.argv, command.environment, scratch, log)
        try:
            status = process.wait(PROBE_SECONDS)
        finally:
            process.end()
        log.seek(0)
        output = log.read().decode(errors="replace").strip()
    if status == 0 and SUCCESS in output:
        return None
    ending = f"It hung for {PROBE_SECONDS} s" if status is None else f"It exited with status {status}"
    return "\n".join((ending, *output.splitlines()[-6:]))


def check_gpus() -> Finding:
    try:
        gpus = visible_gpus()
    except InvalidJob as error:
        return Finding("GPUs", "FAIL", str(error))
    readings = {gpu: read_gpu(gpu.uuid) for gpu in gpus if gpu.uuid}
    if not readings:
        remedy = "If there should be some, check nvidia-smi and CUDA_VISIBLE_DEVICES, and a container's --gpus or --nv"
        return Finding("GPUs", "note", f"none, so only builtin runs, on the CPU. {remedy}")
    known = {gpu: reading for gpu, reading in readings.items() if reading}
    if len(known) < len(readings):
        return Finding("GPUs", "note", f"{len(readings)} visible, but the driver says no more of them")
    cards = [f"{count} x {card}" for card, count in Counter(map(_describe_gpu, known, known.values())).items()]
    return Finding("GPUs", "ok", "; ".join([*cards, f"driver {next(iter(known.values())).driver}"]))


def _describe_gpu(gpu: Gpu, reading: GpuReading) -> str:
    room = f"{(reading.total_bytes - reading.used_bytes) / 2**30:.0f} of {reading.total_bytes / 2**30:.0f} GiB free"
    return f"{reading.model} ({room}, compute capability {gpu.capability[0]}.{gpu.capability[1]})"


def check_libraries() -> Iterator[Finding]:
    if importlib.util.find_spec("torch"):
        yield Finding("PyTorch", "ok", "installed, for the builtin backend")
    else:
        yield Finding("PyTorch", "note", 'not installed. For the builtin backend, pip install "tokenmill[builtin]"')
    if vllm.is_installed():
        yield Finding("vLLM", "ok", "installed, for the vllm backend")
    else:
        yield Finding("vLLM", "note", 'not installed. For the vllm backend, pip install "tokenmill[vllm]"')
    installation = find_installation()
    if installation is None:
        remedy = 'use NVIDIA\'s container or pip install "tokenmill[tensorrt]"'
        yield Finding("TensorRT-LLM", "note", f"not installed. For the tensorrt and trtllm backends, {remedy}")
        return
    loads = "engine folders and checkpoints" if installation.has_engines else "checkpoints, but no engine folders"
    yield Finding("TensorRT-LLM", "ok", f"{installation.release} in {installation.folder} loads {loads}")
    if installation.has_cpp_sampler:
        yield Finding("its sampler", "note", "it would mix rows' penalties, so jobs with them need another backend")
    elif not installation.has_row_seeds:
        yield Finding("its sampler", "note", "it has one seed for each batch, so sampled answers cannot be repeated")
    if not installation.has_engines:
        return
    if shutil.which(installation.executor_worker):
        yield Finding("executorWorker", "ok", str(installation.executor_worker))
    else:
        remedy = "For a sharded engine, name one in engine.executor_worker, or set engine.mode: leader"
        yield Finding(
            "executorWorker", "note", f"{installation.executor_worker} is missing or not executable. {remedy}"
        )
