"""Which job an output folder belongs to, and whether another may write there."""

import json
import os
from datetime import datetime
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from tokenmill.errors import InvalidJob
from tokenmill.job.spec import Job
from tokenmill.store.fingerprint import Fingerprint, describe_changes, digest_of
from tokenmill.store.folder import OutputFolder
from tokenmill.store.scan import ROUTINE_CHECK_BYTES, PartScan
from tokenmill.store.stale import retry_if_stale

FORMAT_VERSION = 1
_WAY_OUT = "Choose another output.path, or pass --overwrite to delete those results and start again"


class UnknownFormat(InvalidJob):
    """A later release wrote the output folder."""


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    began_at: datetime
    """When the first attempt began, in its time zone. It is "now" to the chat template in all of them."""
    num_rows: int
    job: dict[str, Any]
    """As it last ran, without credentials."""
    tokenizer_folder: Path | None = None
    fingerprint: Fingerprint

    @property
    def job_digest(self) -> str:
        return digest_of(self.fingerprint)

    @property
    def backend(self) -> str:
        return self.fingerprint["engine.backend"]

    def scan(self, parts: list[Path], check_bytes: float = ROUTINE_CHECK_BYTES) -> PartScan:
        return PartScan(self.job_digest, self.num_rows).read(parts, check_bytes)


def read_manifest(out: OutputFolder) -> Manifest:
    try:
        content = json.loads(retry_if_stale(out.manifest.read_bytes))
        version = content["format_version"]
        if version == FORMAT_VERSION:
            return Manifest.model_validate(content)
    except (FileNotFoundError, NotADirectoryError):
        why = f"it has no {out.manifest.name}" if out.path.exists() else "there is no such folder"
        raise InvalidJob(f"{out.path} is not the output folder of a job that has started: {why}") from None
    except OSError as error:
        raise InvalidJob(f"cannot read {out.manifest}: {error.strerror}") from error
    except (ValueError, KeyError, TypeError):
        raise InvalidJob(f"{out.manifest} is damaged, or is not tokenmill's") from None
    raise UnknownFormat(
        f"{out.path} has format version {version}, and this tokenmill knows only {FORMAT_VERSION}. Upgrade tokenmill"
    )


def find_manifest(out: OutputFolder) -> Manifest | None:
    """None where there is none that can be read."""
    try:
        return read_manifest(out)
    except InvalidJob:
        return None


def recorded_backend(out: OutputFolder) -> str | None:
    """The backend that wrote the results, if there are any."""
    manifest = find_manifest(out)
    return manifest.backend if manifest and out.parts() else None


def check_output(job: Job, fingerprint: Fingerprint, num_rows: int, *, overwrite: bool = False) -> None:
    """Raise `InvalidJob` unless the job can write to its output folder without harm. Changes nothing."""
    out = OutputFolder(job.output.path)
    _refuse_overlap(out, job.input.path)
    manifest = None if overwrite else _manifest_of_results(out)
    _refuse_foreign_files(out)
    if manifest is None:
        return
    changes = describe_changes(manifest.fingerprint, fingerprint)
    if not changes and num_rows < manifest.num_rows:
        changes = [f"input.limit now allows {num_rows:,} rows of the earlier {manifest.num_rows:,}; it may only rise"]
    if changes:
        listed = "".join(f"  {change}\n" for change in changes)
        raise InvalidJob(f"{out.path} holds the results of a different job:\n{listed}{_WAY_OUT}")


def _manifest_of_results(out: OutputFolder) -> Manifest | None:
    """None while there are no results to keep."""
    try:
        manifest = read_manifest(out)
    except UnknownFormat:
        raise  # its results may lie where this release does not look
    except InvalidJob as error:
        if out.parts():
            raise InvalidJob(f"the results in {out.data} cannot be resumed: {error}. {_WAY_OUT}") from None
        return None
    return manifest if out.parts() else None


def _refuse_overlap(out: OutputFolder, input_paths: tuple[str, ...]) -> None:
    """Deeper inside an input folder is fine, because the search for input files leaves the output out."""
    for text in input_paths:
        source = Path(text.removeprefix("file://")).resolve()
        if source == out.path.resolve() or source.is_relative_to(out.data.resolve()):
            raise InvalidJob(
                f"output.path ({out.path}) overlaps input.path ({text}), so prompts and results would be mixed. "
                "Give the output a folder of its own"
            )


def _refuse_foreign_files(out: OutputFolder) -> None:
    for folder in (*reversed(out.path.parents), out.path, out.data):
        if os.path.lexists(folder) and not folder.is_dir():
            raise InvalidJob(f"output.path: {folder} is not a folder")
    in_the_way = [path for path in out.strangers() if path.suffix == ".parquet" or path.is_dir()]
    if not (out.attempt_numbers() or find_manifest(out) or out.parts()):
        in_the_way += filter(os.path.lexists, (out.manifest, out.job_file, out.stats, out.report, out.success))
    if in_the_way:
        raise InvalidJob(
            f"output.path: {in_the_way[0]} was not written by tokenmill, and is in the way of the results. "
            "Move it, or choose another folder (--overwrite removes only what tokenmill wrote)"
        )
