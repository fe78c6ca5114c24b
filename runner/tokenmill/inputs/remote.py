"""Reaches the files behind a URL, and rides out the outages of their store."""

import io
import logging
import os
import random
import re
import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

import pyarrow as pa
from pyarrow import fs

from tokenmill.errors import StorageUnreachable, TokenmillError
from tokenmill.inputs import hub
from tokenmill.inputs.stamps import Stamp
from tokenmill.job.io import is_url

log = logging.getLogger(__name__)

T = TypeVar("T")

COMPRESSIONS = (".gz", ".bz2", ".zst", ".lz4")
_ARROW_SCHEMES = ("s3", "gs", "gcs", "hdfs", "abfs", "abfss")
_FIRST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 10.0
_LASTING = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError, ImportError, MemoryError)
# Arrow raises a plain OSError for every answer of a store. Of the 4xx, a time-out and a rate limit pass.
_REFUSAL = re.compile(
    r"ACCESS_DENIED|NO_SUCH_|NOT_FOUND|INVALID_ACCESS_KEY|SIGNATURE_|PERMISSION_DENIED|UNAUTHENTICATED|"
    r"Bucket '.*' not found|(HTTP status |Client error '|^)(30[17]|4(?!08|29)\d\d)\b"
)
_VERSION_KEY = re.compile("etag|md5|digest|blob_id|generation|mtime|modif|created", re.IGNORECASE)


def is_remote(location: str) -> bool:
    return is_url(location) and not location.startswith("file://")


def connect(location: str) -> tuple[fs.FileSystem, str]:
    """The file system of a path or a URL, and the path within it."""
    if not is_remote(location):
        return fs.LocalFileSystem(), unquote(location[7:]) if is_url(location) else location
    if location.partition("://")[0] in _ARROW_SCHEMES:
        url = urlsplit(location)
        options = (_s3_options() if url.scheme == "s3" else {}) | dict(parse_qsl(url.query))
        url = url._replace(path=quote(url.path), query=urlencode(options))
        filesystem, path = fs.FileSystem.from_uri(url.geturl())
        return filesystem, path.rstrip("/")
    import fsspec

    filesystem, path = fsspec.core.url_to_fs(location)
    return fs.PyFileSystem(fs.FSSpecHandler(filesystem)), path


def _s3_options() -> dict[str, str]:
    """Arrow asks Amazon for a bucket's region, even a private store's, unless the URL names the endpoint."""
    endpoint = urlsplit(os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL") or "")
    return {"scheme": endpoint.scheme, "endpoint_override": endpoint.netloc} if endpoint.netloc else {}


class RemoteFiles:
    """The reading half of Arrow's `FileSystem`. Each request is retried for up to `patience_seconds`."""

    def __init__(self, url: str, patience_seconds: float) -> None:
        self.patience_seconds, self._url = patience_seconds, url
        self._filesystem, self.path = self.retry(lambda: connect(hub.pin(url) if hub.is_dataset(url) else url))

    def get_file_info(self, paths: str | list[str] | fs.FileSelector) -> Any:
        return self.retry(partial(self._filesystem.get_file_info, paths))

    def open_input_file(self, path: str) -> pa.NativeFile:
        file = self.retry(partial(self._filesystem.open_input_file, path))
        return pa.PythonFile(_RetryingFile(file, self), mode="r")

    def open_input_stream(self, path: str, compression: str | None = "detect") -> pa.NativeFile:
        file = self.open_input_file(path)
        if compression and path.endswith(COMPRESSIONS):
            return pa.CompressedInputStream(file, pa.Codec.detect(path).name)
        return file

    def stamp(self, path: str) -> Stamp:
        return self.retry(partial(self._stamp, path))

    def _stamp(self, path: str) -> Stamp:
        """From an ETag or the like where there is one, as a store's times go by whole seconds."""
        if isinstance(self._filesystem, fs.PyFileSystem):
            store = self._filesystem.handler.fs
            if not hub.is_dataset(self._url):  # which is pinned to a commit
                store.invalidate_cache()
            facts = store.info(path)
        else:
            with self._filesystem.open_input_file(path) as file:
                facts = file.metadata() | {"size": file.size()}
        versions = [value for key, value in sorted(facts.items()) if value and _VERSION_KEY.search(key)]
        versions = versions or list(filter(None, [self._filesystem.get_file_info(path).mtime_ns]))
        version = " ".join(value.decode() if isinstance(value, bytes) else str(value) for value in versions)
        return Stamp(facts["size"] or 0, version or None)

    def retry(self, request: Callable[[], T]) -> T:
        deadline, pause = None, _FIRST_PAUSE_SECONDS
        while True:
            try:
                return request()
            except Exception as error:  # each of fsspec's packages has errors of its own
                if isinstance(error, (*_LASTING, ValueError, TokenmillError)):
                    raise
                cause = " ".join(str(error).split()) or type(error).__name__
                if _REFUSAL.search(cause):
                    raise OSError(cause) from None
            if deadline is None:
                deadline = time.monotonic() + self.patience_seconds
                log.warning("cannot reach %s. Trying again for up to %g s: %s", self._url, self.patience_seconds, cause)
            if (left := deadline - time.monotonic()) <= 0:
                raise StorageUnreachable(f"{self._url} could not be reached for {self.patience_seconds:g} s ({cause})")
            time.sleep(min(left, pause * random.uniform(0.5, 1)))
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


class _RetryingFile(io.RawIOBase):
    """Keeps its own position and reads by range, so that a read that failed half way can be made again."""

    def __init__(self, file: pa.NativeFile, files: RemoteFiles) -> None:
        self._file, self._retry = file, files.retry
        self._position, self._size = 0, files.retry(file.size)

    def read(self, size: int | None = -1) -> bytes:
        left = self._size - self._position
        size = left if size is None or size < 0 else min(size, left)
        data: bytes = self._retry(partial(self._file.read_at, size, self._position)) if size > 0 else b""
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readable(self) -> bool:
        return True

    def close(self) -> None:
        super().close()
        self._file.close()
