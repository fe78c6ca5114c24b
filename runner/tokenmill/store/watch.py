"""Takes the digests of a job's files beside the run, and notices when one of them changes."""

import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

from tokenmill.errors import TokenmillError
from tokenmill.store.files import THREADS, FileChanged, TrackedFile

_SMALL_FILE_BYTES = 64 << 20
_PAUSE_SECONDS = 1.0
_PAUSE_PER_SECOND_OF_WORK = 100  # so that many files do not keep the file system busy


class FileWatch:
    def __init__(self, files: Iterable[TrackedFile], save: Callable[[], None]) -> None:
        """`save` is called, on another thread, when there are new digests to record."""
        self._files, self._save = [file for file in files if file.is_used], save
        self.change: FileChanged | None = None
        """The first that was found."""
        self._closed, self._digested, self._saving = threading.Event(), threading.Event(), threading.Lock()
        self._num_saved = self._count_digests()

    def __enter__(self) -> None:
        for file in self._files:
            if file.stamp.version is None:  # nothing could show later that it is still the file that was read
                file.take_digest()
        self._save_new_digests()
        threading.Thread(target=self._watch, name="files", daemon=True).start()

    def __exit__(self, *error: object) -> None:
        self.close()

    def check(self, rows: range | None = None) -> None:
        """Raise `FileChanged` if a file has changed that these rows depend on; by default, any row."""
        self._check([file for file in self._files if rows is None or file.rows is None or _overlap(file.rows, rows)])

    def close(self, patience_seconds: float = 0) -> None:
        """Digests that are not there by then are left to the next attempt."""
        self._digested.wait(patience_seconds)
        self._closed.set()
        self._save_new_digests()

    def _check(self, files: list[TrackedFile]) -> None:
        try:
            with ThreadPoolExecutor(THREADS) as pool:
                list(pool.map(TrackedFile.check, files))
        except FileChanged as change:
            self.change = self.change or change
            raise

    def _watch(self) -> None:
        """What fails here can wait: a missing digest for the next attempt, and a missed change for `check`."""
        pool, pause = ThreadPoolExecutor(THREADS), _PAUSE_SECONDS
        small_first = sorted(self._files, key=lambda file: file.stamp.size > _SMALL_FILE_BYTES)
        digests = [pool.submit(file.take_digest, self._closed) for file in small_first if not file.digest]
        local = [file for file in self._files if file.stamp.inode is not None]  # a store charges for each question
        while not self._closed.is_set():
            if self._digested.is_set():
                self._closed.wait(pause)
            elif not wait(digests, pause).not_done:
                self._digested.set()
            began = time.monotonic()
            self._save_new_digests()
            with suppress(TokenmillError):
                self._check([] if self._closed.is_set() else local)
            pause = max(_PAUSE_SECONDS, _PAUSE_PER_SECOND_OF_WORK * (time.monotonic() - began))
        pool.shutdown(wait=False, cancel_futures=True)

    def _save_new_digests(self) -> None:
        with self._saving, suppress(TokenmillError):
            if (count := self._count_digests()) > self._num_saved:
                self._save()
                self._num_saved = count

    def _count_digests(self) -> int:
        return sum(file.digest is not None for file in self._files)


def _overlap(first: range, second: range) -> bool:
    return first.start < second.stop and second.start < first.stop
