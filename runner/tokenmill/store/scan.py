"""What the parts hold. They are the only record of what is done."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from tokenmill.errors import JobFailed
from tokenmill.store.counts import ResultCounts, RunMetrics
from tokenmill.store.folder import author_of
from tokenmill.store.part import DamagedPart, Footer, Part, read_part
from tokenmill.store.rows import Rows, RowSet

# A week's output is too much to read at each resume. Past this, only parts that were touched since their commit are
# checksummed, and the rest is left to `verify`.
ROUTINE_CHECK_BYTES = 512 << 20
EVERY_BYTE = math.inf
_THREADS = 8
T = TypeVar("T")


@dataclass
class Contribution:
    """What one rank committed in one attempt."""

    rows: int = 0
    error_rows: int = 0
    prompt_tokens: int = 0
    output_tokens: int = 0
    executed_rows: int = 0
    generated_tokens: int = 0
    last_commit_at: float = 0

    def add(self, footer: Footer) -> None:
        self.rows += footer.counts.rows
        self.error_rows += footer.counts.error_rows
        self.prompt_tokens += footer.counts.prompt_tokens
        self.output_tokens += footer.counts.output_tokens
        self.executed_rows += footer.metrics.executed_rows
        self.generated_tokens += footer.metrics.generated_tokens
        self.last_commit_at = max(self.last_commit_at, footer.committed_at)


class PartScan:
    """The sum of the sound parts, and what is wrong with each of the others."""

    def __init__(self, job_id: str, num_rows: int) -> None:
        self.job_id = job_id
        self.committed = RowSet(num_rows)
        self.counts = ResultCounts()
        self.metrics = RunMetrics()
        self.contributions: dict[tuple[int, int], Contribution] = defaultdict(Contribution)
        self.file_bytes = 0
        self.decoded_bytes = 0
        self.sound: dict[Path, tuple[int, int]] = {}
        self.faults: dict[Path, str] = {}
        self.with_error_rows: list[Path] = []
        self.touched: dict[Path, int] = {}
        """Sound parts that have lost their stamp, as to a copy, and the stamp of each."""

    @property
    def is_complete(self) -> bool:
        return len(self.committed) == self.committed.capacity and not self.faults

    def read(self, parts: list[Path], check_bytes: float = ROUTINE_CHECK_BYTES) -> "PartScan":
        """The newest go first, as the likeliest to have been torn by a crash."""

        def look_at(part: Part) -> tuple[Part, Rows]:
            nonlocal check_bytes
            if check_bytes > 0 or not part.looks_untouched:
                part.check()
                check_bytes -= part.stat.st_size
            return part, part.rows()

        for path, look in ahead(lambda path: read_part(path, look_at), parts[::-1]):
            try:
                self._add(*look.result())
            except DamagedPart as fault:
                self.faults[path] = str(fault)
            except FileNotFoundError:
                pass  # removed since the listing
            except OSError as error:
                raise JobFailed(f"cannot read {path}: {error.strerror}") from error
        return self

    def is_current(self) -> bool:
        """Whether the parts read so far are still as they were."""
        try:
            stats = ((path.stat(), signature) for path, signature in self.sound.items())
            return all((stat.st_size, stat.st_mtime_ns) == signature for stat, signature in stats)
        except FileNotFoundError:
            return False

    def _add(self, part: Part, rows: Rows) -> None:
        footer = part.footer
        if footer.job_id != self.job_id:
            raise DamagedPart("another job wrote it")
        if len(rows) != footer.counts.rows or rows.min() < 0 or rows.max() >= self.committed.capacity:
            raise DamagedPart("its rows are not those that were committed")
        if (repeated := rows[self.committed.contains(rows)]).size:
            raise DamagedPart(f"{repeated.size:,} of its rows, such as row {repeated[0]}, are also in another part")
        self.committed.add(rows)
        self.counts += footer.counts
        self.metrics += footer.metrics
        self.contributions[author_of(part.path)].add(footer)
        self.file_bytes += part.stat.st_size
        self.decoded_bytes += footer.decoded_bytes
        self.sound[part.path] = (part.stat.st_size, part.stat.st_mtime_ns)
        if footer.counts.error_rows:
            self.with_error_rows.append(part.path)
        if not part.looks_untouched:
            self.touched[part.path] = footer.stamp


def ahead(function: Callable[[Path], T], paths: list[Path]) -> Iterator[tuple[Path, Future[T]]]:
    """Several at once, because on a network file system most of the time goes to waiting."""
    with ThreadPoolExecutor(_THREADS) as pool:
        pending: deque[tuple[Path, Future[T]]] = deque()
        for path in paths:
            pending.append((path, pool.submit(function, path)))
            if len(pending) > 2 * _THREADS:
                yield pending.popleft()
        yield from pending
