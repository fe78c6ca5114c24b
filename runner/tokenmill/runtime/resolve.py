"""Chooses a job's backend, inspects its engine and places its replicas, for every command and for the Python API."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tokenmill.checkpoint.generation import settle_sampling
from tokenmill.checkpoint.locate import locate_model
from tokenmill.cluster.gpus import Gpu
from tokenmill.cluster.placement import Place, Placement, RankHost, Replicas, local_hosts, place_replicas
from tokenmill.errors import InvalidJob
from tokenmill.executors.backends import BACKENDS, choose_backend, get_backend, inspect_with
from tokenmill.executors.limits import checkpoint_dtype
from tokenmill.executors.protocol import Blueprint, Setup
from tokenmill.job.engine import Engine
from tokenmill.job.sampling import Sampling
from tokenmill.job.spec import Job
from tokenmill.rollout.options import Usage
from tokenmill.rollout.source import Source, read_source
from tokenmill.store.folder import OutputFolder
from tokenmill.store.manifest import recorded_backend

Hosts = Sequence[RankHost] | Callable[[int], Sequence[RankHost]]
"""The ranks that there are, or those that would be started for an engine of a given number of GPUs."""


@dataclass(frozen=True)
class Resolved:
    setup: Setup
    """It names its backend."""
    backend_reason: str
    blueprint: Blueprint
    hosts: Sequence[RankHost]
    placement: Placement
    source: Source | None = None
    """The code of the job's rollout, whose options the engine is set up for."""

    @property
    def dtype(self) -> str:
        """The type that the model will run in."""
        return self.blueprint.dtype or checkpoint_dtype(self.setup)

    @property
    def places(self) -> list[Place]:
        """Of each replica."""
        return [place for place in self.placement.places if place]


def resolve(
    job: Job, hosts: Hosts | None = None, *, overwrite: bool = False, streaming: bool = False, weights: bool = True
) -> Resolved:
    """Raises `InvalidJob` for an engine that cannot run there. A resumed job keeps the backend that it began with.

    The hosts are by default this machine. With `weights=False`, a hub model's weights are not fetched.
    """
    began_with = None if overwrite else recorded_backend(OutputFolder(job.output.path))
    source = read_source(job.rollout) if job.rollout else None
    sampling = Usage.of(source).sampling(job.sampling) if source else job.engine_sampling
    try:
        resolved = resolve_engine(
            job.engine, sampling, hosts, job.replicas, streaming=streaming, weights=weights, began_with=began_with
        )
    except InvalidJob as error:
        if job.sampling.prompt_logprobs or "sampling.prompt_logprobs" not in str(error):
            raise
        scoring = "llm.score" if source else "input.answer"
        raise InvalidJob(f"{scoring} needs the prompt's log-probabilities, but {error}") from None
    return replace(resolved, source=source)


def resolve_engine(
    engine: Engine,
    sampling: Sampling,
    hosts: Hosts | None = None,
    replicas: Replicas = 1,
    *,
    streaming: bool = False,
    weights: bool = True,
    began_with: str | None = None,
) -> Resolved:
    """`resolve` for an engine that has no output folder."""
    hosts = hosts or partial(local_hosts, RankHost.here(engine.device), replicas)
    model = locate_model(engine, weights=weights)
    sampling = settle_sampling(sampling, model)
    capability = _lowest_capability(hosts(1) if callable(hosts) else hosts, engine.device)
    setup = Setup(engine=engine, sampling=sampling, model=model, streaming=streaming, gpu_capability=capability)
    name, reason = choose_backend(setup)
    # Never a module:Class, as the output folder must not choose what code runs.
    if engine.backend == "auto" and began_with in BACKENDS and began_with != name:
        name, reason = began_with, "the job began with it"
    setup, blueprint = inspect_with(setup, name)
    hosts = hosts(blueprint.world_size) if callable(hosts) else hosts
    placement = place_replicas(hosts, blueprint.world_size, replicas)
    if (num_nodes := len(next(filter(None, placement.places)).nodes)) > 1:
        setup = setup.model_copy(update={"num_nodes": num_nodes})
        blueprint = get_backend(name).inspect(setup)
    return Resolved(setup, reason, blueprint, hosts, placement)


def _lowest_capability(hosts: Sequence[RankHost], device: str) -> tuple[int, int] | None:
    """A job that insists on GPUs can be checked on a machine that has none."""
    capabilities = [gpu.capability for host in hosts for gpu in host.gpus if gpu.uuid]
    return min(capabilities, default=Gpu.capability if device == "cuda" else None)
