"""A rollout's result lines: its records, what its calls came to, and the input's columns."""

import json
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from tokenmill.inputs.arrays import offsets_of, ranges
from tokenmill.inputs.layout import Layout, free_names
from tokenmill.rollout.calls import RowCalls
from tokenmill.rollout.messages import RowEnding
from tokenmill.rollout.records import OWN_COLUMNS
from tokenmill.rows.finish import repeat_for_samples
from tokenmill.store.results import RECORD_KEY


@dataclass(frozen=True)
class EndedRow:
    ending: RowEnding
    records: pa.RecordBatch | None
    """A batch that holds its records, from `start` on."""
    start: int = 0


def rollout_schema(record_schema: pa.Schema, layout: Layout) -> pa.Schema:
    """An input column gives way to a field of the same name, as it does to any result column."""
    fields = [*pa.schema(OWN_COLUMNS), *record_schema]
    names = free_names(layout.carried, frozenset(field.name for field in fields))
    fields += [layout.schema.field(name).with_name(free) for name, free in names.items()]
    return pa.schema(fields, metadata={RECORD_KEY: json.dumps(record_schema.names)})


def result_lines(
    ended: list[EndedRow], calls: list[RowCalls], carried: list[pa.ChunkedArray], schema: pa.Schema
) -> pa.Table:
    """A row without records still has one line. The counts stand on a row's first line, so that they add up."""
    rows, num_records, codes, errors = zip(*(each.ending for each in ended), strict=True)
    counts = np.maximum(1, num_records)
    samples, owner = ranges(np.zeros_like(counts), counts), np.repeat(np.arange(len(counts)), counts)
    reasons = [
        "error" if code else "stop" if number else "dropped" for code, number in zip(codes, num_records, strict=True)
    ]
    columns = [pa.array(rows).take(owner), pa.array(samples)]
    columns += [pa.array(texts, pa.string()).take(owner) for texts in (reasons, codes, errors)]
    totals = np.array([(len(each.by_content), each.prompt_tokens, each.output_tokens) for each in calls])
    columns += [pa.array(total[owner], mask=samples > 0) for total in totals.T]

    record_fields = list(schema)[len(OWN_COLUMNS) : len(schema) - len(carried)]
    batches = {id(each.records): each.records for each in ended if each.records}
    firsts = dict(
        zip(batches, offsets_of(np.array([len(batch) for batch in batches.values()], np.int64)), strict=False)
    )
    starts = np.array([firsts.get(id(each.records), 0) + each.start for each in ended])
    indices = pa.array(ranges(starts, counts), mask=np.equal(num_records, 0)[owner])
    records = pa.Table.from_batches(batches.values(), pa.schema(record_fields))
    columns += [column.take(indices) for column in records.columns]
    return pa.table([*columns, *(repeat_for_samples(column, counts, owner) for column in carried)], schema=schema)
