"""The doctor's checks, in order."""

from collections.abc import Iterator

from tokenmill.checkpoint.files import locate_model
from tokenmill.cluster.mpi import join_world, under_launcher
from tokenmill.cluster.placement import RankHost, place_replicas
from tokenmill.errors import InvalidJob
from tokenmill.executors.backends import get_backend
from tokenmill.job.spec import Job
from tokenmill.report.format import counted
from tokenmill.runtime.options import RunOptions
from tokenmill.runtime.preflight import resolve_setup
from tokenmill.tools.doctor.finding import Finding
from tokenmill.tools.doctor.machine import check_gpus, check_libraries, check_mpi, check_spawning
from tokenmill.tools.doctor.trial import try_engine


def examine(job: Job | None) -> Iterator[Finding]:
    """Under mpirun or srun, rank 0 examines for all, and an engine may span the ranks' nodes."""
    return _examine_as_rank(job) if under_launcher() else _examine(job, None)


def _examine_as_rank(job: Job | None) -> Iterator[Finding]:
    try:
        host, world = RankHost.here(job.engine.device if job else "auto"), join_world()
    except InvalidJob as error:
        yield Finding("launcher", "FAIL", str(error))
        return
    from mpi4py import MPI

    hosts, vendor = world.gather(host), MPI.get_vendor()[0]
    MPI.Finalize()  # so that the other ranks can leave
    if hosts:
        nodes = counted(len({host.node for host in hosts}), "node")
        yield Finding("launcher", "ok", f"{counted(len(hosts), 'rank')} on {nodes} joined one world of {vendor}")
        yield from _examine(job, hosts)


def _examine(job: Job | None, hosts: list[RankHost] | None) -> Iterator[Finding]:
    yield from check_mpi()
    yield check_gpus()
    yield from check_libraries()
    if job is None:
        yield check_spawning(is_needed=False)
        yield Finding("engine", "note", "not tried: name a job file to send requests through its engine")
        return
    try:
        hosts = hosts or [RankHost.here(job.engine.device)]
        has_gpu = any(gpu.uuid for host in hosts for gpu in host.gpus)
        setup, reason = resolve_setup(job, locate_model(job.engine), RunOptions(), has_gpu=has_gpu)
        backend = get_backend(setup.engine.backend)
        places = place_replicas(hosts, backend.inspect(setup).world_size, replicas=1).places
        if (place := places[0]) is None:
            raise InvalidJob("rank 0 has no GPUs for an engine: give every rank the same, with --gpus-per-node")
        setup = setup.model_copy(update={"num_nodes": len(place.nodes)})
        blueprint = backend.inspect(setup)
    except InvalidJob as error:
        yield Finding("job", "FAIL", str(error))
        return
    yield check_spawning(is_needed=blueprint.mode == "orchestrator")
    shape = f"{counted(blueprint.world_size, 'worker')} on {counted(len(place.nodes), 'node')}"
    yield Finding("job", "ok", f"backend {setup.engine.backend}, as {reason}; {blueprint.mode} mode, {shape}")
    yield from try_engine(job, setup, place)
