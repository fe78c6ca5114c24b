"""Checks a job, freezes it in its output folder, and queues it on Slurm."""

import logging
import re
import secrets
import shutil
import time
from functools import partial
from pathlib import Path

from huggingface_hub import constants

from tokenmill.checkpoint.files import ModelFiles
from tokenmill.checkpoint.locate import locate_model
from tokenmill.cluster.mpi import find_mpi
from tokenmill.cluster.placement import NoRoom
from tokenmill.cluster.slurm import ACTIVE_STATES, job_state, queue_script
from tokenmill.errors import InvalidJob
from tokenmill.inputs import hub
from tokenmill.inputs.dataset import open_dataset
from tokenmill.inputs.files import find_files
from tokenmill.job.io import is_url
from tokenmill.job.load import dump_job
from tokenmill.job.spec import Job
from tokenmill.launch.slurm.script import Allocation, Submission, allocated_hosts, batch_script, sbatch_options
from tokenmill.rollout.rollout import open_rollout
from tokenmill.rollout.source import Source
from tokenmill.rows.prepare import check_model_fits
from tokenmill.runtime.options import RunOptions
from tokenmill.runtime.preflight import preflight
from tokenmill.runtime.resolve import Resolved, resolve
from tokenmill.store.changes import check_output
from tokenmill.store.redact import HIDDEN, redact
from tokenmill.store.staging import explain_write_error

log = logging.getLogger(__name__)

_LOOKS_RANDOM = re.compile(r"[A-Za-z0-9]{16}")  # in code, `key` and `token` mostly name something else


def prepare_submission(job: Job, *, dry_run: bool, overwrite: bool = False, retry_errors: bool = False) -> Submission:
    """Make every check that needs no GPU. This writes nothing, but fetches the model: in a dry run, without weights."""
    _refuse_secrets(job)
    resolved = _resolve(job, overwrite)
    allocation, model = Allocation.of(job, resolved.blueprint.world_size), resolved.setup.model
    if source := resolved.source:
        _refuse_secrets_in(source)
    for name, path in (("image", job.slurm.image), ("python", None if job.slurm.container else job.slurm.python)):
        if path and path.startswith("/") and not Path(path).exists():
            log.warning("slurm.%s: there is no %s here, and the job will fail unless the nodes have it", name, path)
    is_ready = _input_is_ready(job, model)  # before the weights, which may take an hour to fetch
    if not dry_run and is_ready:
        job = _with_input_from_the_cache(job)
        checked = preflight(job, RunOptions(overwrite=overwrite), resolved.hosts)
        check_output(job, checked.fingerprint, checked.dataset.num_rows, overwrite=overwrite, sees_gpus=False)
        for warning in checked.warnings:
            log.warning("%s", warning)
    else:
        if source:
            open_rollout(job, source, resolved.setup)
        if not dry_run:
            locate_model(job.engine)

    if model.hub_commit:
        job = job.model_copy(update={"engine": job.engine.model_copy(update={"revision": model.hub_commit})})
    folders_read = [*_folders_read(job, model), *sorted(source.folders() if source else ())]
    return Submission(
        job=job,
        name=f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}",
        allocation=allocation,
        mpi_plugin=job.slurm.mpi or ("pmix" if job.slurm.container else find_mpi().srun_plugin),
        folders_read=folders_read,
        environment=_hub_settings(job, folders_read),
        first_options=["--overwrite"] * overwrite + ["--retry-errors"] * retry_errors,
        source=source,
    )


def queue(submission: Submission) -> str:
    """Returns the Slurm job's id."""
    out, id_file, script = submission.out, submission.job_id_file, batch_script(submission)
    earlier = id_file.read_text().strip() if id_file.exists() else None
    if earlier and not submission.job.slurm.dependency and job_state(earlier) in ACTIVE_STATES:
        raise InvalidJob(
            f"Slurm job {earlier} is already queued or running on {out.path}: wait, or `scancel {earlier}`"
        )
    try:
        out.create()
        submission.folder.mkdir(parents=True, mode=0o755)  # the script runs what is put here
        job = submission.job
        if source := submission.source:
            (saved := submission.folder / "rollout.json").write_text(source.model_dump_json(), encoding="utf-8")
            job = job.model_copy(update={"rollout": f"{saved}:{source.function}"})
        submission.job_file.write_text(dump_job(job), encoding="utf-8")
        submission.script_file.write_text(script)
    except OSError as error:
        raise explain_write_error(error, out.path) from error
    try:
        job_id = queue_script(submission.script_file, sbatch_options(submission))
    except InvalidJob:
        shutil.rmtree(submission.folder)
        raise
    id_file.write_text(f"{job_id}\n")
    return job_id


def _refuse_secrets(job: Job) -> None:
    for section, settings in job.model_dump(mode="json", include={"engine", "slurm"}).items():
        for name, value in settings.items():
            if redact(value) != value:
                raise InvalidJob(
                    f"{section}.{name} seems to hold a secret, and the submitted job is kept in the output folder. "
                    "Export it in your shell, whose environment the job inherits, or `source` a private file"
                )


def _refuse_secrets_in(source: Source) -> None:
    for place, name, value in source.named_strings():
        if _LOOKS_RANDOM.search(value) and redact({name: value}) == {name: HIDDEN}:
            raise InvalidJob(
                f"rollout: {place}: {name} seems to hold a secret, and the code is kept in the output folder. "
                "Export it in your shell, whose environment the job inherits, and read it from os.environ"
            )


def _resolve(job: Job, overwrite: bool) -> Resolved:
    try:
        resolved = resolve(job, partial(allocated_hosts, job), overwrite=overwrite, weights=False)
    except NoRoom as error:
        gpus = f" and gpus_per_node: {job.slurm.gpus_per_node}" if job.slurm.gpus_per_node else ""
        raise InvalidJob(f"with slurm.nodes: {job.slurm.nodes}{gpus}, {error}") from None
    for note in resolved.placement.notes:
        log.warning("%s", note)
    return resolved


def _input_is_ready(job: Job, model: ModelFiles) -> bool:
    try:
        check_model_fits(job, open_dataset(job).layout, model)
    except InvalidJob as error:
        if not job.slurm.dependency:
            raise
        log.warning("the input is not ready, which is fine if the jobs that this one waits for write it: %s", error)
        return False
    return True


def _with_input_from_the_cache(job: Job) -> Job:
    """Fetches the datasets that it names on the hub, which the nodes may not be able to reach."""

    def with_paths(*paths: str) -> Job:
        return job.model_copy(update={"input": job.input.model_copy(update={"path": paths})})

    def fetched(url: str) -> str:
        return hub.download(url, [file.path for file in find_files(with_paths(url))])

    return with_paths(*(fetched(path) if hub.is_dataset(path) else path for path in job.input.path))


def _input_folders(job: Job) -> list[Path]:
    """For a glob, or a path that is not there yet, the nearest folder that is."""
    paths = [Path(path.removeprefix("file://")) for path in job.input.path if not is_url(path.removeprefix("file://"))]
    folders = [next(folder for folder in (path, *path.parents) if folder.is_dir()) for path in paths]
    return [*folders, *(folder.resolve() for folder in folders)]


def _folders_read(job: Job, model: ModelFiles) -> list[Path]:
    """A snapshot in the hub's cache is made of links to files elsewhere in it."""
    folders = [
        *_input_folders(job),
        *filter(None, (model.folder, model.tokenizer_folder, model.adapter_folder, model.medusa_folder)),
    ]
    return [next((root for root in _cache_paths() if folder.is_relative_to(root)), folder) for folder in folders]


def _hub_settings(job: Job, folders_read: list[Path]) -> dict[str, str]:
    """The nodes read what was fetched here and need no network, unless some input is still on the hub."""
    if set(folders_read).isdisjoint(_cache_paths()):
        return {}
    needs_hub = any(path.startswith("hf://") for path in job.input.path)
    return {"HF_HUB_CACHE": constants.HF_HUB_CACHE} | ({} if needs_hub else {"HF_HUB_OFFLINE": "1"})


def _cache_paths() -> tuple[Path, Path]:
    """The hub's library gives paths in its cache both as it is named and with links resolved."""
    return Path(constants.HF_HUB_CACHE), Path(constants.HF_HUB_CACHE).resolve()
