"""A part: a Parquet file of whole rows, whose footer holds their sums and a checksum of the whole file."""

import io
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import AliasChoices, BaseModel, Field

from tokenmill.executors.protocol import Limits
from tokenmill.store.atomic import publish
from tokenmill.store.counts import ResultCounts, RunMetrics
from tokenmill.store.rows import Rows, rows_in
from tokenmill.store.staging import Staging
from tokenmill.store.stale import retry_if_stale

ROW_GROUP_BYTES = 16 << 20
PARQUET_OPTIONS = {
    "compression": "zstd",
    "write_statistics": ["row"],
    "dictionary_pagesize_limit": 2 * ROW_GROUP_BYTES,  # so that a large value is stored once for all its samples
}
_FOOTER_KEY = b"tokenmill.part"
_CHECKSUM_KEY = b"tokenmill.checksum"
_CHECKSUM_MARK = b"crc32\t"  # the tab cannot occur in the footer's JSON or base64
_BLANK_CHECKSUM = b"00000000"
_BLOCK_BYTES = 4 << 20
T = TypeVar("T")


class DamagedPart(Exception):
    """The file is not what was committed."""


class Cuts(BaseModel):
    """What the results do not show of how the job's bounds cut into a part's rows."""

    truncated_rows: list[int] = []
    loaded: Limits | None = None
    """The engine's limits, if it held less once loaded than its blueprint said."""


class Footer(BaseModel):
    """The second name of a field is the one that it has in format version 1."""

    job_id: str = Field(validation_alias=AliasChoices("job_id", "job_digest"))
    committed_at: float
    decoded_bytes: int
    counts: ResultCounts = Field(validation_alias=AliasChoices("counts", "tally"))
    metrics: RunMetrics = Field(validation_alias=AliasChoices("metrics", "measures"))
    cuts: Cuts = Cuts()

    @property
    def stamp(self) -> int:
        """The modification time that a part is given. It lies in the past, so any later write shows."""
        return int(self.committed_at) - 1


class Part:
    """A committed part, open for reading."""

    def __init__(self, path: Path, file: BinaryIO, stat: os.stat_result) -> None:
        self.path, self._file, self.stat = path, file, stat
        with _blaming_content():
            self._parquet = pq.ParquetFile(file)
            self.footer = Footer.model_validate_json((self._parquet.metadata.metadata or {})[_FOOTER_KEY])

    @property
    def schema(self) -> pa.Schema:
        schema = self._parquet.schema_arrow
        ours = (_FOOTER_KEY, _CHECKSUM_KEY)
        return schema.with_metadata({key: value for key, value in (schema.metadata or {}).items() if key not in ours})

    @property
    def looks_untouched(self) -> bool:
        return self.stat.st_mtime == self.footer.stamp

    def check(self) -> None:
        """Read every byte. Unlike Parquet's page checksums, this also covers the page headers and the footer.

        A part that fails loses its stamp, so that the next attempt checks it too, however old it is.
        """
        _, recorded, actual = _checksums(self._file)
        if recorded != actual:
            with suppress(OSError):  # whoever may not write here cannot resume the job either
                os.utime(self.path)
            raise DamagedPart("its checksum does not match")

    def in_memory(self) -> "Part":
        """A copy that can be read at leisure, whatever becomes of the file."""
        self._file.seek(0)
        return Part(self.path, io.BytesIO(self._file.read()), self.stat)

    def rows(self) -> Rows:
        with _blaming_content():
            return rows_in(self._parquet.read(["row", "sample"], use_threads=False))

    def tables(self, columns: list[str] | None = None) -> Iterator[pa.Table]:
        """One row group at a time. A row's samples are adjacent, but may span two."""
        for group in range(self._parquet.num_row_groups):
            with _blaming_content():
                table = self._parquet.read_row_group(group, columns, use_threads=False)
            yield table.replace_schema_metadata()


@contextmanager
def open_part(path: Path) -> Iterator[Part]:
    """For its writer. Others use `read_part`."""
    with path.open("rb") as file:
        yield Part(path, file, os.fstat(file.fileno()))


def read_part(path: Path, look: Callable[[Part], T]) -> T:
    """What `look` finds in one version of a part that its writer may be replacing with a longer one."""

    def read() -> T:
        with open_part(path) as part:
            return look(part)

    return retry_if_stale(read)


class Draft:
    """A part, or the next version of one, being written in a staging folder."""

    def __init__(self, staging: Staging, target: Path, schema: pa.Schema) -> None:
        self.target = target
        self.counts = ResultCounts()
        self.decoded_bytes = 0
        self._staging = staging
        self._path = staging.folder / target.name
        self._file = self._path.open("w+b")
        self._parquet = pq.ParquetWriter(self._file, schema, **PARQUET_OPTIONS)

    @property
    def file_bytes(self) -> int:
        return self._file.tell()

    def write(self, results: pa.Table) -> None:
        if len(results):
            num_bytes = results.nbytes
            num_groups = max(1, num_bytes // ROW_GROUP_BYTES)
            self._parquet.write_table(results, row_group_size=-(-len(results) // num_groups))
            self.counts += ResultCounts.of(results)
            self.decoded_bytes += num_bytes

    def commit(self, metrics: RunMetrics, cuts: Cuts, committed_at: float) -> None:
        footer = Footer(
            job_id=self._staging.job_id,
            committed_at=committed_at,
            decoded_bytes=self.decoded_bytes,
            counts=self.counts,
            metrics=metrics,
            cuts=cuts,
        )
        self._parquet.add_key_value_metadata(
            {_FOOTER_KEY: footer.model_dump_json(), _CHECKSUM_KEY: _CHECKSUM_MARK + _BLANK_CHECKSUM}
        )
        self._parquet.close()
        position, _, checksum = _checksums(self._file)
        self._file.seek(position)
        self._file.write(checksum)
        self._file.flush()
        stamp_part(self._path, footer.stamp)
        publish(self._file, self.target)

    def discard(self) -> None:
        for step in (self._parquet.close, self._file.close, self._path.unlink):
            with suppress(OSError, ValueError):
                step()


def stamp_part(path: Path, stamp: int) -> None:
    with suppress(PermissionError):  # the part is then merely checked more often
        os.utime(path, (stamp, stamp))


def _checksums(file: BinaryIO) -> tuple[int, bytes, bytes]:
    """Where the file's checksum stands, what it says, and what it should say."""
    footer_end = file.seek(-8, os.SEEK_END)
    footer_start = footer_end - int.from_bytes(file.read(4), "little")
    file.seek(0)
    crc = 0
    for start in range(0, footer_start, _BLOCK_BYTES):
        crc = zlib.crc32(file.read(min(_BLOCK_BYTES, footer_start - start)), crc)
    before, mark, after = file.read().rpartition(_CHECKSUM_MARK)
    width = len(_BLANK_CHECKSUM)
    crc = zlib.crc32(before + mark + after[width:], crc)
    return footer_start + len(before + mark), after[:width], b"%08x" % crc


@contextmanager
def _blaming_content() -> Iterator[None]:
    """Arrow reports bad bytes as OSError too, but with no errno. A failing disk or mount is not damage."""
    try:
        yield
    except KeyError as error:
        raise DamagedPart("its footer is not tokenmill's") from error
    except (OSError, ValueError, pa.ArrowException) as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None):
            raise
        raise DamagedPart(f"it cannot be read: {str(error).strip().splitlines()[0]}") from error
