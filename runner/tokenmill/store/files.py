"""The input and model files that results depend on. Each is known by all its bytes.

A digest is taken once, beside the run. From then on the file's stamp stands for it, so an untouched file is never read
for it again.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO, TypeVar

import xxhash
from pydantic import BaseModel

from tokenmill.errors import JobFailed, StoppedEarly
from tokenmill.inputs.files import InputFile
from tokenmill.inputs.stamps import Stamp
from tokenmill.store import version1

THREADS = 4
_BLOCK_BYTES = 8 << 20
Named = TypeVar("Named", InputFile, "TrackedFile")


class FileChanged(JobFailed):
    """A file changed under a running job."""


class FileRecord(BaseModel):
    """A file as the manifest has it. One from format version 1 has only a name and a digest of that version's kind."""

    name: str
    path: str | None = None
    first_row: int | None = None
    is_quoted: bool | None = None
    stamp: Stamp | None = None
    digest: str | None = None


@dataclass
class TrackedFile:
    name: str
    """It is the same for a copy."""
    path: str
    stamp: Stamp
    """From before the file was first read."""
    open: Callable[[], IO[bytes]]
    take_stamp: Callable[[], Stamp]
    rows: range | None = None
    """Of an input file, the job's rows in it."""
    is_quoted: bool | None = None
    """Of a CSV or TSV with quotes, whether they are taken to enclose cells."""
    digest: str | None = None

    @classmethod
    def local(cls, name: str, path: Path) -> "TrackedFile":
        with _explaining_failure(str(path)):
            return cls(name, str(path), Stamp.of(path), lambda: path.open("rb"), partial(Stamp.of, path))

    @property
    def is_used(self) -> bool:
        return self.rows is None or len(self.rows) > 0

    def record(self) -> FileRecord:
        first_row = None if self.rows is None else self.rows.start
        return FileRecord(
            name=self.name,
            path=self.path,
            first_row=first_row,
            is_quoted=self.is_quoted,
            stamp=self.stamp,
            digest=self.digest,
        )

    def adopt_digest(self, record: FileRecord) -> None:
        """If the file is untouched since it was recorded."""
        if self.stamp.version and self.stamp == record.stamp:
            self.digest = self.digest or record.digest

    def take_digest(self, cancelled: threading.Event | None = None) -> str:
        if self.digest is None:
            digest = xxhash.xxh3_128()
            with _explaining_failure(self.path), self.open() as source:
                while block := source.read(_BLOCK_BYTES):
                    if cancelled and cancelled.is_set():
                        raise StoppedEarly("stopped early")
                    digest.update(block)
            self.check()
            self.digest = digest.hexdigest()
        return self.digest

    def change_since(self, record: FileRecord) -> str | None:
        """What to say of the file if it is not the recorded one. It is read only if its stamp cannot tell."""
        self.adopt_digest(record)
        if record.stamp is None:
            with _explaining_failure(self.path), self.open() as source:
                is_same = version1.has_digest(source, record.digest)
        elif record.stamp.size != self.stamp.size:
            is_same = False
        elif record.digest:
            is_same = self.take_digest() == record.digest
        elif not (is_same := self.stamp.is_unwritten_since(record.stamp)):
            return "was changed, touched or copied before the job had read all of it"
        return None if is_same else "has changed"

    def check(self) -> None:
        """Raise `FileChanged` unless all that was read of the file so far is of one version.

        After a write, an equal digest would not prove that: the file may have been read while it was half written.
        """
        with _explaining_failure(self.path):
            try:
                stamp = self.take_stamp()
            except FileNotFoundError:
                raise self._changed("was removed") from None
        if stamp == self.stamp:
            return
        now = replace(self, stamp=stamp, digest=None)
        if not stamp.is_unwritten_since(self.stamp) or now.change_since(self.record()):
            raise self._changed("changed")
        self.stamp = stamp

    def _changed(self, how: str) -> FileChanged:
        return FileChanged(
            f"{self.path} {how} while the job ran. No result comes from the change. To go on, put the file back and "
            "run the same command, which checks it. To start again, pass --overwrite"
        )


def pair_up(records: Sequence[FileRecord], files: Sequence[Named]) -> list[Named | None]:
    """The input file of each record. Names serve once the input has moved; a second input folder changes them all."""
    by_path, by_name = {file.path: file for file in files}, {file.name: file for file in files}
    if all(record.path in by_path for record in records):
        return [by_path[str(record.path)] for record in records]
    return [by_name.get(record.name) for record in records]


@contextmanager
def _explaining_failure(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise JobFailed(f"cannot read {path}: {error.strerror or error}") from None
