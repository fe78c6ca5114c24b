"""The MPI world. A process that no launcher started is alone, and leaves MPI untouched unless it must spawn."""

import os
import time
from pathlib import Path

IDLE_SECONDS = 0.001


def mpi():
    from mpi4py import MPI

    if MPI.get_vendor()[0] != "Open MPI":
        raise ImportError(f"TensorRT-LLM is linked against Open MPI, but mpi4py loaded {MPI.get_vendor()[0]}")
    return MPI


def world():
    return mpi().COMM_WORLD if {"PMIX_RANK", "PMI_RANK"} & os.environ.keys() else None


def join_world():
    """Importing upstream is a collective operation."""
    if comm := world():
        comm.Split_type(mpi().COMM_TYPE_SHARED).Free()


def receive(comm, source):
    """A blocking receive would spin on a core."""
    while not comm.iprobe(source):
        time.sleep(IDLE_SECONDS)
    return comm.recv(source=source)


def announce(role, rank):
    """Tell the test who runs where, so that it can end a process by its id."""
    if folder := os.environ.get("STANDIN_PROCESS_FOLDER"):
        node, gpus = os.environ.get("SLURMD_NODENAME", "here"), os.environ.get("CUDA_VISIBLE_DEVICES", "")
        (Path(folder) / f"{os.getpid()} {role} {rank} {node} {gpus}").touch()


def check(condition, message):
    if not condition:
        raise RuntimeError(f"[TensorRT-LLM][ERROR] Assertion failed: {message}")
