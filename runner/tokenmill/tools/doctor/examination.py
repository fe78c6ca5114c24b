"""The doctor's checks, in order."""

from collections.abc import Iterator

from tokenmill.cluster.mpi import join_world, under_launcher
from tokenmill.cluster.placement import RankHost
from tokenmill.errors import InvalidJob
from tokenmill.job.spec import Job
from tokenmill.report.format import counted
from tokenmill.runtime.resolve import resolve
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
        resolved = resolve(job.model_copy(update={"replicas": 1}), hosts)
        if (place := resolved.placement.places[0]) is None:
            raise InvalidJob("rank 0 has no GPUs for an engine: give every rank the same, with --gpus-per-node")
    except InvalidJob as error:
        yield Finding("job", "FAIL", str(error))
        return
    setup, reason, blueprint = resolved.setup, resolved.backend_reason, resolved.blueprint
    yield check_spawning(is_needed=blueprint.mode == "orchestrator")
    shape = f"{counted(blueprint.world_size, 'worker')} on {counted(len(place.nodes), 'node')}"
    yield Finding("job", "ok", f"backend {setup.engine.backend}, as {reason}; {blueprint.mode} mode, {shape}")
    yield from try_engine(setup, place)
