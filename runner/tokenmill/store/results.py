"""A job's results, for Python."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.errors import InvalidJob, JobFailed
from tokenmill.inputs.columns import python_rows
from tokenmill.inputs.layout import RESULT_COLUMNS
from tokenmill.rows.transcripts import has_transcripts
from tokenmill.store.folder import OutputFolder
from tokenmill.store.manifest import read_manifest
from tokenmill.store.ordering import in_input_order
from tokenmill.store.part import DamagedPart, Part, read_part
from tokenmill.store.stale import retry_if_stale

_BATCH_BYTES = 2 << 20
_ORDER = ("row", "sample")
RECORD_KEY = b"tokenmill.record"


@dataclass(frozen=True)
class Result:
    """One sample of one row. What the job did not ask for is None."""

    row: int
    sample: int
    finish_reason: Literal["stop", "length", "error", "dropped"]
    output_ids: list[int] | None = None
    num_prompt_tokens: int | None = None
    num_output_tokens: int | None = None
    output_text: str | None = None
    error_code: str | None = None
    error: str | None = None
    logprobs: list[float] | None = None
    cumulative_logprob: float | None = None
    top_ids: list[list[int]] | None = None
    top_logprobs: list[list[float]] | None = None
    prompt_logprobs: list[float | None] | None = None
    prompt_top_ids: list[list[int] | None] | None = None
    prompt_top_logprobs: list[list[float] | None] | None = None
    messages: list[dict[str, Any]] | None = None
    """With `output.messages`: the chat, ending with this answer."""
    source: dict[str, Any] = field(default_factory=dict)
    """The columns carried over from the input."""
    record: dict[str, Any] | None = None
    """What a rollout returned."""
    num_calls: int | None = None


class Results:
    """Always in input order. Iterating takes bounded memory, and temporary disk space if the results are large.

    Of a running job, they are the rows that were committed when they were opened.
    """

    def __init__(
        self, out: OutputFolder, *, partial: bool = False, dropped: bool = False, scratch: Path | None = None
    ) -> None:
        manifest = read_manifest(out)
        self.path = out.path
        self._out, self._scratch = out, scratch
        self._scan = manifest.scan(out.parts(), check_bytes=0)
        self.left_out = 0 if dropped else self._scan.counts.finish_reasons.get("dropped", 0)
        """The rows for which a rollout returned nothing, unless they were asked for."""
        if self._scan.faults:
            raise _damaged(*self._scan.faults.popitem())
        if not self.num_rows or not (partial or self.is_complete):
            raise JobFailed(
                f"{out.path} holds only {self.num_rows:,} of {manifest.num_rows:,} rows. Run the job to its end"
                + (", or take what there is with --partial (in Python, partial=True)" if self.num_rows else "")
            )
        self.schema: pa.Schema = read_part(next(iter(self._scan.sound)), lambda part: part.schema)

    @property
    def is_complete(self) -> bool:
        return self._scan.is_complete

    @property
    def num_rows(self) -> int:
        """Input rows, error rows and dropped ones included. `len` counts their samples."""
        return self._scan.counts.rows

    @property
    def error_rows(self) -> int:
        return self._scan.counts.error_rows

    @property
    def cut_off(self) -> int:
        """The samples that `max_tokens` or the context ended."""
        return self._scan.counts.finish_reasons.get("length", 0)

    @property
    def stats(self) -> dict[str, Any] | None:
        """stats.json, which is missing while the job runs."""
        try:
            return dict(json.loads(retry_if_stale(self._out.stats.read_bytes)))
        except FileNotFoundError:
            return None

    def __len__(self) -> int:
        return self._scan.counts.samples - self.left_out

    def __iter__(self) -> Iterator[Result]:
        returned = record_columns(self.schema)
        own = RESULT_COLUMNS.intersection(self.schema.names).difference(returned)
        own |= {"num_calls"} if returned else {"messages"} if has_transcripts(self.schema) else set()
        for batch in self.batches():
            for line in python_rows(batch, keep_nulls=True):
                record = {name: line.pop(name) for name in returned}
                has_record = record and line["finish_reason"] == "stop"
                yield Result(
                    **{name: line.pop(name) for name in own}, source=line, record=record if has_record else None
                )

    def table(self, columns: Sequence[str] | None = None) -> pa.Table:
        """Everything at once, in memory."""
        return pa.concat_tables(
            list(self.tables(columns)) or [self.schema.empty_table().select(columns or self.schema.names)]
        )

    def batches(self, columns: Sequence[str] | None = None) -> Iterator[pa.RecordBatch]:
        """A few megabytes at a time."""
        for table in self.tables(columns):
            yield from table.to_batches(max(1, len(table) * _BATCH_BYTES // (table.nbytes or 1)))

    def tables(self, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        """Tens of megabytes at a time, each with all the samples of its rows."""
        names = list(columns or self.schema.names)
        for name in names:
            if name not in self.schema.names:
                raise InvalidJob(f"the results have no column {name}. They have: {', '.join(self.schema.names)}")
        unordered = self.unordered(list(dict.fromkeys([*names, *_ORDER])))
        rows = range(self._scan.committed.capacity)
        for table in in_input_order(unordered, rows, self._scan.decoded_bytes, self._scratch):
            yield table.select(names).replace_schema_metadata(self.schema.metadata)

    def unordered(self, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        """As the parts hold them, which is quickest and needs no disk space."""
        names, num_lines = list(columns or self.schema.names), 0
        for path in sorted(self._scan.sound):
            try:
                part = read_part(path, Part.in_memory)
                part.check()
                for table in part.tables(list(dict.fromkeys([*names, "row", "finish_reason"]))):
                    was_there = self._scan.committed.contains(table["row"].to_numpy())
                    if self.left_out:
                        was_there &= pc.not_equal(table["finish_reason"], "dropped").to_numpy()
                    if was_there.any():
                        num_lines += int(was_there.sum())
                        yield (table if was_there.all() else table.filter(was_there)).select(names)
            except DamagedPart as fault:
                raise _damaged(path, str(fault)) from None
            except FileNotFoundError:
                break
        if num_lines != len(self):
            raise JobFailed(
                f"rows were taken out of {self.path} while it was being read, as by a new run. Read it again"
            )


def read_results(out: str | PathLike[str], *, partial: bool = False, dropped: bool = False) -> Results:
    """Open a job's output folder. An unfinished job is refused unless `partial` is set.

    The rows for which a rollout returned nothing are left out unless `dropped` is set.
    """
    return Results(OutputFolder(Path(out)), partial=partial, dropped=dropped)


def record_columns(schema: pa.Schema) -> list[str]:
    """Those that a rollout returned. A plain job has none."""
    return list(json.loads((schema.metadata or {}).get(RECORD_KEY, "[]")))


def _damaged(part: Path, fault: str) -> JobFailed:
    return JobFailed(f"{part} is damaged: {fault}. Run the job again to replace its rows")
