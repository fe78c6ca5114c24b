"""What a replica does with its rows between receiving and writing them."""

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from typing import Protocol

import pyarrow as pa

from tokenmill.executors.protocol import Limits
from tokenmill.inputs.layout import Layout
from tokenmill.job.spec import RowSettings
from tokenmill.rows.finish import Finished, Finisher
from tokenmill.rows.prepare import Prepared, Preparer
from tokenmill.runtime.messages import Assignment
from tokenmill.runtime.replica.restarting_engine import RestartingEngine


class Pipeline(Protocol):
    """Each row that is added comes out of `finish` once, unless `feed` lets it go."""

    schema: pa.Schema
    """Of the results."""

    @property
    def held_bytes(self) -> int: ...

    @property
    def max_batch_size(self) -> int: ...

    def waiting_sequences(self, sequences_per_row: float) -> float:
        """Those that have yet to start."""

    def add(self, chunk: pa.Table) -> Prepared | None:
        """Returns the rows' requests, if they are known beforehand."""

    def feed(self) -> list[int]:
        """Give the engine what is due. Returns the rows that it can no longer take as they were prepared."""

    def finish(self, completions: list[pa.RecordBatch]) -> Iterator[Finished]:
        """The results of all rows that have ended, given the engine's latest completions."""

    def close(self) -> None: ...


class PromptPipeline:
    """Each row is one request."""

    def __init__(
        self,
        job: RowSettings,
        layout: Layout,
        assignment: Assignment,
        engine: RestartingEngine,
        keep_alive: Callable[[], None],
    ) -> None:
        self._engine, self._limits, self._keep_alive = engine, assignment.blueprint.limits, keep_alive
        self._make_preparer = partial(Preparer, job, layout, assignment.setup.model, now=assignment.began_at)
        self._preparer = self._make_preparer(self._limits)
        self._finisher = Finisher(job, layout, assignment.setup.model)
        self.schema = self._finisher.schema
        self._prepared: list[Prepared] = []
        """Chunks that wait for the engine to state its real limits."""
        self._errors: list[pa.RecordBatch] = []

    @property
    def held_bytes(self) -> int:
        return self._finisher.held_bytes + sum(prepared.chunk.nbytes for prepared in self._prepared)

    @property
    def max_batch_size(self) -> int:
        return self._limits.max_batch_size

    def waiting_sequences(self, sequences_per_row: float) -> float:
        num_rows = sum(len(prepared.chunk) for prepared in self._prepared)
        return self._engine.waiting_sequences(sequences_per_row) + num_rows * sequences_per_row

    def add(self, chunk: pa.Table) -> Prepared:
        self._prepared.append(self._preparer.prepare(chunk, self._keep_alive))
        return self._prepared[-1]

    def feed(self) -> list[int]:
        if self._engine.limits is None:
            return []
        let_go = self._keep_within(self._engine.limits)
        while self._prepared:
            prepared = self._prepared.pop(0)
            self._engine.add(prepared.requests)
            self._engine.submit_what_is_due()
            self._finisher.hold(prepared)
            self._errors += [prepared.errors] if len(prepared.errors) else []
        self._engine.submit_what_is_due()
        return let_go

    def finish(self, completions: list[pa.RecordBatch]) -> Iterator[Finished]:
        batches, self._errors = self._errors + completions, []
        for lines in pa.Table.from_batches(batches).combine_chunks().to_batches() if batches else ():
            yield from self._finisher.finish(lines)

    def close(self) -> None:
        pass

    def _keep_within(self, loaded: Limits) -> list[int]:
        """Prepare again if the engine turns out to hold less than its blueprint, or than before a restart."""
        before = self._limits
        self._limits = Limits(*map(min, dataclasses.astuple(before), dataclasses.astuple(loaded)))
        if _bounds_on_a_request(self._limits) == _bounds_on_a_request(before):
            return []
        self._preparer = self._make_preparer(self._limits)
        self._prepared = [self._preparer.prepare(prepared.chunk, self._keep_alive) for prepared in self._prepared]
        let_go = self._engine.forget_all()
        self._finisher.forget(let_go)
        return let_go


def _bounds_on_a_request(limits: Limits) -> Limits:
    return dataclasses.replace(
        limits, max_batch_size=0, cache_tokens=min(limits.cache_tokens, limits.max_sequence_tokens)
    )
