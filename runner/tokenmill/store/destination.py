"""Where an export goes: a local file or a URL, at which it appears whole or not at all."""

import os
import posixpath
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path
from typing import BinaryIO

from pyarrow import fs

from tokenmill.errors import InvalidJob, JobFailed
from tokenmill.inputs.remote import connect
from tokenmill.store.atomic import publish
from tokenmill.store.redact import redact
from tokenmill.store.staging import explain_write_error

# These show an object only once its upload is complete, and S3 could not rename one of over 5 GB.
_ATOMIC_UPLOADS = ("s3", "gcs")


class Destination:
    def __init__(self, file: str | PathLike[str]) -> None:
        self.shown: str = redact(os.fspath(file))
        try:
            self._filesystem, self._path = connect(os.fspath(file))
        except (OSError, ValueError, ImportError) as error:
            raise InvalidJob(f"cannot export to {self.shown}: {redact(str(error))}") from None
        self.suffix = posixpath.splitext(self._path)[1].lower()
        self.local = Path(self._path) if isinstance(self._filesystem, fs.LocalFileSystem) else None
        self.scratch = self.local.parent if self.local else None
        """The folder for temporary files, or None for the system's."""

    def exists(self) -> bool:
        if self.local:
            return os.path.lexists(self.local)
        with self._explaining_failure():
            return bool(self._filesystem.get_file_info(self._path).type != fs.FileType.NotFound)

    def size(self) -> int:
        with self._explaining_failure():
            return int(self._filesystem.get_file_info(self._path).size)

    @contextmanager
    def writing(self) -> Iterator[BinaryIO]:
        """Always to a local file first: Arrow cannot abandon an upload, and would publish the half that it has."""
        try:
            if self.scratch:
                self.scratch.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".tokenmill-export-", dir=self.scratch) as folder:
                draft = Path(folder, "draft")
                with draft.open("wb") as sink:
                    yield sink
                    if self.local:
                        publish(sink, self.local)
                if not self.local:
                    with self._explaining_failure():
                        self._upload(draft)
        except OSError as error:
            raise explain_write_error(error, self.local or Path(tempfile.gettempdir())) from error

    def _upload(self, draft: Path) -> None:
        remote = self._filesystem
        if remote.type_name in _ATOMIC_UPLOADS:
            fs.copy_files(str(draft), self._path, destination_filesystem=remote)
            return
        hidden = posixpath.join(posixpath.dirname(self._path), f".tokenmill-export-{uuid.uuid4().hex}")
        try:
            fs.copy_files(str(draft), hidden, destination_filesystem=remote)
            try:
                remote.move(hidden, self._path)
            except NotImplementedError:  # as on Azure without a hierarchical namespace, where a copy is atomic
                remote.copy_file(hidden, self._path)
        finally:
            with suppress(Exception):
                remote.delete_file(hidden)

    @contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except NotImplementedError:
            raise InvalidJob(f"cannot export to {self.shown}: this kind of URL can only be read") from None
        except Exception as error:  # each of fsspec's file systems raises its own client's errors
            raise JobFailed(f"cannot write to {self.shown}: {redact(str(error))}") from error
