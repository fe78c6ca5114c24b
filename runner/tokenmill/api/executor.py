"""An executor alone, with no job and no files: submit prompts, and stream their tokens."""

import json
import os
from collections import deque
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import pyarrow as pa
from pydantic import ValidationError

from tokenmill.api.tokens import Tokens, TokenStream
from tokenmill.checkpoint.tokenizer import load_tokenizer
from tokenmill.engine_process.local import LocalEngine
from tokenmill.errors import InvalidJob
from tokenmill.executors.protocol import ExecutorStats, Limits
from tokenmill.inputs.columns import json_field
from tokenmill.inputs.layout import lay_out
from tokenmill.job.io import ResultSettings
from tokenmill.job.load import load_row_settings
from tokenmill.job.sampling import Sampling
from tokenmill.job.spec import RowSettings
from tokenmill.rollout.model import Prompt
from tokenmill.rollout.records import as_plain
from tokenmill.rows.finish import Finisher
from tokenmill.rows.prepare import Preparer
from tokenmill.runtime.resolve import resolve_engine
from tokenmill.store.results import Result

_POLL_SECONDS = 1.0


class OpenExecutor:
    """A loaded engine, in a process of its own. Use it from one thread. If the engine dies, `JobFailed` is raised."""

    def __init__(self, job: RowSettings, log: Path | None) -> None:
        resolved = resolve_engine(job.engine, job.sampling, streaming=True)
        self._setup = setup = resolved.setup
        self._tokenizer = load_tokenizer(setup.model) if setup.model.tokenizer_folder else None
        self._job = job.model_copy(update={"output": ResultSettings(columns=(), text=self._tokenizer is not None)})
        # A submission is a chunk of rows whose prompts, and options that vary, are columns of JSON.
        self._prompt_column = "prompt" if self._tokenizer else "input_ids"
        self._columns = pa.schema(map(json_field, (self._prompt_column, *job.sampling.columns)))
        self._layout = lay_out(self._columns, set(), self._job)
        self._finisher = Finisher(self._job, self._layout, setup.model)
        self._num_rows = 0
        self._in_flight: dict[int, Sampling] = {}
        self._streams: dict[int, dict[int, TokenStream]] = {}
        self._events: deque[Tokens | Result] = deque()
        self._engine = LocalEngine(setup, resolved.blueprint, resolved.places[0], log)
        self._preparer = Preparer(self._job, self._layout, setup.model, self._engine.limits)

    def __enter__(self) -> "OpenExecutor":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def limits(self) -> Limits:
        return self._engine.limits

    def submit(self, prompts: Iterable[Prompt], **options: Any) -> list[int]:
        """Start on the prompts, and return their row numbers. `options` are among those opened as `varying`."""
        if isinstance(prompts, str):
            raise InvalidJob("submit takes a list of prompts: put this one in brackets")
        if fixed := sorted(options.keys() - self._job.sampling.columns.keys()):
            raise InvalidJob(f"the engine was not loaded to vary {', '.join(fixed)}: open it with varying={fixed}")
        options = json.loads(json.dumps(options, default=_as_plain))
        sampling = self._sampling_with(options)
        texts = [json.dumps(prompt, default=_as_plain) for prompt in prompts]
        rows = list(range(self._num_rows, self._num_rows + len(texts)))
        if not rows:
            return rows
        self._num_rows += len(rows)
        values = (
            [json.dumps(options[name]) if name in options else None] * len(rows) for name in self._columns.names[1:]
        )
        chunk = pa.table([rows, texts, *values], schema=self._columns.insert(0, pa.field("row", pa.int64())))
        prepared = self._preparer.prepare(chunk)
        self._finisher.hold(prepared)
        self._in_flight |= dict.fromkeys(rows, sampling)
        if len(prepared.requests):
            self._engine.submit(prepared.requests)
        self._absorb(prepared.errors)
        return rows

    def stream(self) -> Iterator[Tokens | Result]:
        """Tokens as they come, and each answer's `Result` after its last, until nothing is in flight."""
        while self._events or self._in_flight:
            if self._events:
                yield self._events.popleft()
            else:
                self._absorb(self._engine.poll(_POLL_SECONDS))

    def generate(self, prompts: Iterable[Prompt], **options: Any) -> list[Result]:
        """Submit, and wait. The results are in the prompts' order. Other rows' events stay for `stream`."""
        rows = set(self.submit(prompts, **options))
        try:
            while not rows.isdisjoint(self._in_flight):
                self._absorb(self._engine.poll(_POLL_SECONDS), unstreamed=rows)
        except KeyboardInterrupt:
            self.cancel(rows)
            raise
        results = [event for event in self._events if event.row in rows and isinstance(event, Result)]
        self._drop_events(rows)
        return sorted(results, key=lambda result: (result.row, result.sample))

    def cancel(self, rows: Iterable[int]) -> None:
        """No later event mentions these rows."""
        rows = set(rows)
        self._engine.cancel(sorted(rows))
        self._finisher.forget(rows)
        self._drop_events(rows)
        for row in rows:
            self._in_flight.pop(row, None)
            self._streams.pop(row, None)

    def stats(self) -> ExecutorStats:
        return self._engine.stats()

    def close(self) -> None:
        """Drop what is in flight, and free the GPUs."""
        self._engine.close()

    def _sampling_with(self, options: dict[str, Any]) -> Sampling:
        try:
            return self._job.sampling.for_row(options)
        except ValidationError as error:
            mistake = error.errors()[0]
            raise InvalidJob(
                ": ".join(map(str, (*mistake["loc"], mistake["msg"].removeprefix("Value error, "))))
            ) from None

    def _absorb(self, completions: pa.RecordBatch, unstreamed: Container[int] = ()) -> None:
        partial = completions.filter(completions["finish_reason"].is_null()).select(["row", "sample", "output_ids"])
        for row, sample, ids in zip(*partial.to_pydict().values(), strict=True):
            if row not in unstreamed and self._in_flight[row].beam_width == 1:  # beams change until they end
                self._announce(self._stream_of(row, sample).advance(ids))
        for finished in self._finisher.finish(completions):
            results = [Result(**line) for line in finished.results.to_pylist()]
            for result in results:
                self._announce(self._stream_of(result.row, result.sample).finish(result))
                self._announce(result)
            for row in {result.row for result in results}:
                del self._in_flight[row], self._streams[row]

    def _stream_of(self, row: int, sample: int) -> TokenStream:
        streams = self._streams.setdefault(row, {})
        if sample not in streams:
            streams[sample] = TokenStream(row, sample, self._in_flight[row], self._setup.model.eos_ids, self._tokenizer)
        return streams[sample]

    def _announce(self, event: Tokens | Result | None) -> None:
        if event:
            self._events.append(event)

    def _drop_events(self, rows: set[int]) -> None:
        self._events = deque(event for event in self._events if event.row not in rows)


def open_executor(
    engine: str | PathLike[str] | Mapping[str, Any],
    sampling: Mapping[str, Any] | None = None,
    *,
    varying: Sequence[str] = (),
    log: str | PathLike[str] | None = None,
) -> OpenExecutor:
    """Load an engine on this machine. `engine`, unless it just names a model, and `sampling` are as in a job file.

    An engine prepares only for the options that it will meet, so `varying` names those that `submit` may change.
    `max_tokens` always may. What the engine prints is appended to `log`.
    """
    varying = [varying] if isinstance(varying, str) else varying
    settings = {
        "engine": engine if isinstance(engine, Mapping) else {"model": os.fspath(engine)},
        "sampling": {**(sampling or {}), "columns": {option: option for option in ("max_tokens", *varying)}},
    }
    return OpenExecutor(load_row_settings(settings), None if log is None else Path(log))


def _as_plain(value: Any) -> Any:
    try:
        return as_plain(value)
    except TypeError:
        kind = type(value).__name__
        raise InvalidJob(f"prompts and options hold text, numbers, lists and mappings, and no {kind}") from None
