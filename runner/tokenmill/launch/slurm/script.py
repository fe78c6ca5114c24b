"""Writes the sbatch script of one submission. The part that is the same for every job is in script.sh."""

import math
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path

from tokenmill.cluster import step_request
from tokenmill.cluster.engine_command import PLUGIN_VARIABLE
from tokenmill.cluster.gpus import Gpu
from tokenmill.cluster.placement import RankHost
from tokenmill.engine_process.reaper import SCRATCH_VARIABLE
from tokenmill.errors import InvalidJob
from tokenmill.job.spec import Job
from tokenmill.rollout.source import Source
from tokenmill.runtime import timeouts
from tokenmill.runtime.control import ControlFolder
from tokenmill.store.claim import SUBMISSION_VARIABLE
from tokenmill.store.folder import OutputFolder

CPUS_PER_GPU = 4
_TRAPS = """\
# Written by `tokenmill submit`. Slurm sends USR1 shortly before the time limit, and TERM when it ends the job.
drain_began='' terminated=''
trap 'drain_began=${drain_began:-$SECONDS}' USR1
trap 'terminated=yes' TERM
"""


@dataclass(frozen=True)
class Allocation:
    """What a job asks for on each node."""

    nodes: int
    gpus: int
    tasks: int
    cpus_per_task: int

    @classmethod
    def of(cls, job: Job, world_size: int) -> "Allocation":
        slurm = job.slurm
        wanted = 1 if job.replicas == "auto" else math.ceil(job.replicas / slurm.nodes)
        gpus = slurm.gpus_per_node
        if gpus is None:
            gpus = 0 if job.engine.device == "cpu" else wanted * world_size
        tasks = wanted
        if gpus and job.engine.device != "cpu":
            room = max(1, gpus // world_size)
            tasks = room if job.replicas == "auto" else min(room, wanted)
        return cls(slurm.nodes, gpus, tasks, slurm.cpus_per_task or CPUS_PER_GPU * min(world_size, gpus or world_size))


def allocated_hosts(job: Job, world_size: int) -> list[RankHost]:
    """What the ranks will find in the job's allocation."""
    allocation = Allocation.of(job, world_size)
    num_gpus = 0 if job.engine.device == "cpu" else allocation.gpus
    gpus = tuple(Gpu(str(index), f"GPU-{index}") for index in range(num_gpus))
    return [RankHost(f"node {node + 1}", gpus) for node in range(allocation.nodes) for _ in range(allocation.tasks)]


@dataclass(frozen=True)
class Submission:
    """A job as it was submitted, and what was worked out for it then."""

    job: Job
    name: str
    allocation: Allocation
    mpi_plugin: str
    folders_read: Sequence[Path] = ()
    """What a container must see, besides the output folder."""
    environment: Mapping[str, str] = field(default_factory=dict)
    first_options: Sequence[str] = ()
    """Options of `tokenmill run` that hold only until an attempt has begun, such as --overwrite."""
    source: Source | None = None
    """The code of its rollout."""

    @property
    def out(self) -> OutputFolder:
        return OutputFolder(self.job.output.path)

    @property
    def folder(self) -> Path:
        return self.out.slurm / self.name

    @property
    def job_file(self) -> Path:
        return self.folder / "job.yaml"

    @property
    def script_file(self) -> Path:
        return self.folder / "job.sbatch"

    @property
    def job_id_file(self) -> Path:
        """The newest Slurm job on this output folder."""
        return self.out.slurm / "job_id"


def batch_script(submission: Submission) -> str:
    setup = submission.job.slurm.setup
    sections = [
        "#!/bin/bash\n" + "".join(f"#SBATCH {_directive(option)}\n" for option in sbatch_options(submission)),
        _TRAPS,
        "# slurm.setup\nset -e\n" + "".join(f"{line.rstrip()}\n" for line in setup) + "set +eu\n" if setup else "",
        "".join(f"export {name}={shlex.quote(value)}\n" for name, value in _environment(submission).items()),
        "".join(f"{name}={_shell_value(value)}\n" for name, value in _variables(submission).items()),
        resources.files(__package__).joinpath("script.sh").read_text(),
    ]
    return "\n".join(filter(None, sections))


def sbatch_options(submission: Submission) -> Iterator[str]:
    slurm, allocation, logs = submission.job.slurm, submission.allocation, str(submission.out.logs)
    if "\\" in logs or not logs.isprintable():
        raise InvalidJob(f"output.path: Slurm cannot write its log to {logs!r}: avoid backslashes and line breaks")
    options = {
        "job-name": slurm.name or submission.out.path.name,
        "partition": slurm.partition,
        "account": slurm.account,
        "qos": slurm.qos,
        "dependency": slurm.dependency,
        "time": slurm.time,
        "nodes": allocation.nodes,
        "ntasks-per-node": allocation.tasks,
        "cpus-per-task": allocation.cpus_per_task,
        # --gres, unlike --gpus-per-node, works with every select plugin.
        "gres": ":".join(filter(None, ("gpu", slurm.gpu_type, str(allocation.gpus)))) if allocation.gpus else None,
        "mem": slurm.memory,
        "signal": f"B:USR1@{slurm.effective_drain_seconds}",
        "output": f"{logs.replace('%', '%%')}/slurm-%j.log",
        "open-mode": "append",
    }
    yield from (f"--{name}={value}" for name, value in options.items() if value is not None)
    yield "--requeue" if slurm.requeue else "--no-requeue"
    yield from slurm.options


def _directive(option: str) -> str:
    """sbatch reads its directives itself, and knows only quotes and the backslash."""
    name, equals, value = option.partition("=")
    if any(character in value for character in " \"'#\\"):
        value = '"{}"'.format(value.replace("\\", "\\\\").replace('"', '\\"'))
    return name + equals + value


def _environment(submission: Submission) -> dict[str, str]:
    environment = {
        SUBMISSION_VARIABLE: submission.name,
        PLUGIN_VARIABLE: submission.mpi_plugin,
        "PYTHONSAFEPATH": "1",  # or a tokenize.py in the working directory would be taken for Python's own
    }
    if submission.job.slurm.container:
        environment[step_request.FOLDER_VARIABLE] = str(submission.folder)
        environment[SCRATCH_VARIABLE] = "/tmp"  # a TMPDIR may lie inside one container
    return {**environment, **submission.environment}


def _variables(submission: Submission) -> dict[str, object]:
    job, out, allocation = submission.job, submission.out, submission.allocation
    control = ControlFolder.of(out)
    python = job.slurm.python or ("python3" if job.slurm.container else sys.executable)
    return {
        "submission": submission.folder,
        "script": submission.script_file,
        "job_id_file": submission.job_id_file,
        "parts": out.data,
        "manifest": out.manifest,
        "stop_flag": control.stop_flag,
        "status_file": control.exit_status,
        "heartbeat": control.heartbeat,
        "may_requeue": "yes" if job.slurm.requeue else "no",
        "max_idle_attempts": job.slurm.max_idle_attempts,
        "drain_seconds": job.slurm.effective_drain_seconds,
        "load_seconds": math.ceil(job.engine.load_seconds),
        "frozen_seconds": math.ceil(job.engine.stall_seconds + timeouts.BATCH_SCRIPT_MARGIN),
        "stall_seconds": math.ceil(job.engine.stall_seconds),
        "exit_seconds": math.ceil(timeouts.SUPERVISED_EXIT),
        "step_options": [
            f"--mpi={submission.mpi_plugin}",
            f"--cpus-per-task={allocation.cpus_per_task}",
            "--cpu-bind=none",
            "--kill-on-bad-exit=1",
        ],
        "container": _container(submission),
        "run": [python, "-m", "tokenmill", "run", str(submission.job_file)],
        "first_options": list(submission.first_options),
    }


def _container(submission: Submission) -> list[str]:
    """The words between srun's options and the command."""
    slurm = submission.job.slurm
    if slurm.image is None:
        return []
    # An engine across nodes runs in a container of its own, and finds its rank's socket in the node's /tmp.
    shared = [Path("/tmp")] if slurm.container == "pyxis" else []  # Apptainer mounts it unasked
    folders = sorted({*shared, submission.out.path, *submission.folders_read})
    folders = [folder for folder in folders if not any(other in folder.parents for other in folders)]
    for folder in folders:
        if "," in str(folder) or ":" in str(folder):
            raise InvalidJob(f"{folder} cannot be mounted in a container, as it has a comma or a colon in it")
    mounts = ",".join([*(f"{folder}:{folder}" for folder in folders), *slurm.mounts])
    if slurm.container == "apptainer":
        gpus = ["--nv"] if submission.allocation.gpus else []
        return ["apptainer", "exec", *gpus, "--bind", mounts, slurm.image]
    # Pyxis removes a container only if it has no name. By default Enroot's root is read-only and no home is mounted,
    # which leaves Triton, FlashInfer and transformers nowhere to write their caches.
    return [f"--container-image={slurm.image}", "--container-writable", f"--container-mounts={mounts}"]


def _shell_value(value: object) -> str:
    return f"({shlex.join(value)})" if isinstance(value, list) else shlex.quote(str(value))
