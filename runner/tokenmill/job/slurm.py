"""What `tokenmill submit` asks of Slurm."""

import os
import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator

from tokenmill.job.section import OneOrMore, Section

_CLOCK = re.compile(r"(?:(?P<days>\d+)-)?(?P<hours>\d+):(?P<minutes>\d+):(?P<seconds>\d+)")
_DAYS = re.compile(r"(?P<days>\d+)-(?P<hours>\d+)(?::(?P<minutes>\d+))?")
_MINUTES = re.compile(r"(?P<minutes>\d+)")
_SECONDS_IN = {"days": 86400, "hours": 3600, "minutes": 60, "seconds": 1}

# The batch script depends on these, so they are set through their own keys or not at all.
_OWN_OPTIONS = {
    "--nodes": "use slurm.nodes",
    "--time": "use slurm.time",
    "--dependency": "use slurm.dependency",
    "--cpus-per-(task|gpu)": "use slurm.cpus_per_task",
    "--(no-)?requeue": "use slurm.requeue",
    "--signal": "use slurm.drain_seconds",
    "--gpus(-per-node|-per-task)?|--gres=(.*,)?gpu.*": "use slurm.gpus_per_node and slurm.gpu_type",
    "--ntasks(-per-node|-per-gpu)?": "there is one task for each replica",
    "--array|--wrap": "a job is one script with one output folder",
}


def _limit_seconds(time: str) -> int:
    match = _CLOCK.fullmatch(time) or _DAYS.fullmatch(time) or _MINUTES.fullmatch(time)
    if re.fullmatch(r"\d+:\d+", time):
        raise ValueError(f"Slurm would read {time} as minutes and seconds: write {time}:00 for hours, or 0:{time}")
    seconds = sum(_SECONDS_IN[unit] * int(count) for unit, count in match.groupdict("0").items()) if match else 0
    if not seconds:
        raise ValueError(f"{time} is no time limit: write hours:minutes:seconds, days-hours, or a number of minutes")
    return seconds


def _check_time(time: str) -> str:
    _limit_seconds(time)
    return time


def _check_option(option: str) -> str:
    if not re.fullmatch(r"--[a-z][\w-]*(=.*)?", option):
        raise ValueError(f"write one long option per item, as --name or --name=value, not {option!r}")
    for pattern, remedy in _OWN_OPTIONS.items():
        if re.fullmatch(f"({pattern})(=.*)?", option):
            raise ValueError(f"{option} would clash with the batch script: {remedy}")
    return option


def _number_as_text(value: Any) -> Any:
    return str(value) if type(value) is int else value


def _check_line(text: str) -> str:
    if not text or not text.isprintable():
        raise ValueError("must be one line of text")
    return text


Line = Annotated[str, AfterValidator(_check_line)]
PathLine = Annotated[Line, AfterValidator(os.path.expanduser)]  # the script quotes it, so no shell expands a ~


class Slurm(Section):
    """The allocation that `tokenmill submit` asks for. What is unset is left to the cluster's defaults."""

    nodes: PositiveInt = 1
    """Nodes to ask for."""
    gpus_per_node: NonNegativeInt | None = None
    """By default, those of one engine, or none with `engine.device: cpu`."""
    gpu_type: Line | None = None
    """The cluster's name for the kind of GPU, such as `h100`."""
    cpus_per_task: PositiveInt | None = None
    """CPUs for one replica on one node. By default, four for each of its GPUs."""
    memory: Annotated[Line, BeforeValidator(_number_as_text)] | None = None
    """Host memory for each node, such as `256G`. 0 is all of it."""
    time: Annotated[str, BeforeValidator(_number_as_text), AfterValidator(_check_time)] | None = None
    """The limit of one allocation: `4:00:00`, `2-12` or a number of minutes. The job goes on in the next."""
    partition: Line | None = None
    """The partition, or several with commas between them."""
    account: Line | None = None
    """The account to charge."""
    qos: Line | None = None
    """The quality of service."""
    dependency: Line | None = None
    """Start after other jobs, as in `afterok:1234`. The input need not exist until then."""
    name: Line | None = None
    """The job's name. By default, that of the output folder."""
    options: OneOrMore[Annotated[Line, AfterValidator(_check_option)]] = ()
    """Further options for sbatch, such as `--exclusive` or `--constraint=hbm3`."""
    setup: OneOrMore[str] = ()
    """Shell lines that run at the start of each allocation, such as `module load cuda`."""
    container: Literal["pyxis", "apptainer"] | None = None
    """Run in `image`, with this container runtime."""
    image: PathLine | None = None
    """The container image, as a URI or an absolute path. tokenmill must be installed in it."""
    mounts: OneOrMore[PathLine] = ()
    """Further mounts, as `SOURCE:TARGET`. The input, the model and the output are mounted anyway."""
    python: PathLine | None = None
    """The interpreter on the nodes. By default the one that submits, or in a container `python3`."""
    mpi: Line | None = None
    """The plugin for `srun --mpi=`. By default `pmi2` for MPICH, and `pmix` for Open MPI and in a container."""
    requeue: bool = True
    """Go on under the same job id. Otherwise, or where the cluster forbids it, a new job is submitted."""
    drain_seconds: int | None = Field(None, ge=5, le=65535)
    """How long before the limit the job stops and commits. By default 120, or half of a shorter limit."""
    max_idle_attempts: PositiveInt = 5
    """The job is given up after this many attempts in a row have committed nothing."""

    @property
    def effective_drain_seconds(self) -> int:
        return self.drain_seconds or (min(120, max(60, _limit_seconds(self.time)) // 2) if self.time else 120)

    @model_validator(mode="after")
    def _refuse_contradictions(self) -> "Slurm":
        if (self.container is None) != (self.image is None):
            raise ValueError("container (pyxis or apptainer) and image go together")
        if self.mounts and not self.container:
            raise ValueError("mounts needs a container")
        if self.time and self.drain_seconds and self.drain_seconds >= _limit_seconds(self.time):
            raise ValueError(f"drain_seconds ({self.drain_seconds}) leaves nothing of the time limit ({self.time})")
        return self
