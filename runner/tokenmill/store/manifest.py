"""The record of which job an output folder belongs to."""

import json
import re
from datetime import datetime
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from tokenmill.errors import InvalidJob
from tokenmill.store import version1
from tokenmill.store.bounds import Bounds
from tokenmill.store.files import FileRecord
from tokenmill.store.folder import OutputFolder
from tokenmill.store.scan import ROUTINE_CHECK_BYTES, PartScan
from tokenmill.store.stale import retry_if_stale

FORMAT_VERSION = 2


class UnknownFormat(InvalidJob):
    """A later release wrote the output folder."""


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    job_id: str
    """Each part has it too."""
    began_at: datetime
    """When the first attempt began, in its time zone. It is "now" to the chat template in all of them."""
    num_rows: int
    job: dict[str, Any]
    """As it last ran, without credentials."""
    tokenizer_folder: Path | None = None
    settings: dict[str, str]
    """This and the rest are the job's `Fingerprint`, which holds for every row in the parts."""
    mends: list[str]
    bounds: Bounds
    model_files: list[FileRecord]
    input_files: list[FileRecord]
    """In the order of their rows."""

    @property
    def backend(self) -> str:
        return self.settings["engine.backend"]

    def public_name(self, setting: str = "model") -> str:
        """Of the model or the adapter: its hub id, also from the path of a cached copy, or its folder's name alone."""
        name: str = self.job["engine"][setting]
        if cached := re.search(r"/models--([^/]+)/snapshots/", name):
            return cached[1].replace("--", "/")
        return Path(name).name if Path(name).is_absolute() else name

    def scan(self, parts: list[Path], check_bytes: float = ROUTINE_CHECK_BYTES) -> PartScan:
        return PartScan(self.job_id, self.num_rows).read(parts, check_bytes)


def read_manifest(out: OutputFolder) -> Manifest:
    try:
        content = json.loads(retry_if_stale(out.manifest.read_bytes))
        version = content["format_version"]
        if version in (1, FORMAT_VERSION):
            return Manifest.model_validate(version1.migrate(content) if version == 1 else content)
    except (FileNotFoundError, NotADirectoryError):
        why = f"it has no {out.manifest.name}" if out.path.exists() else "there is no such folder"
        raise InvalidJob(f"{out.path} is not the output folder of a job that has started: {why}") from None
    except OSError as error:
        raise InvalidJob(f"cannot read {out.manifest}: {error.strerror}") from error
    except (ValueError, KeyError, TypeError):
        raise InvalidJob(f"{out.manifest} is damaged, or is not tokenmill's") from None
    raise UnknownFormat(
        f"{out.path} has format version {version}, and this tokenmill knows up to {FORMAT_VERSION}. Upgrade tokenmill"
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
