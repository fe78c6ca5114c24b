"""Sampling options that come from columns."""

import json
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pyarrow as pa
from pydantic import ValidationError

from tokenmill.inputs.arrays import Int64s
from tokenmill.inputs.columns import python_values
from tokenmill.inputs.layout import Layout
from tokenmill.job.diagnostics import reason
from tokenmill.job.sampling import Sampling
from tokenmill.rows.cells import parse_text

_LIST_OPTIONS = {"stop": str, "stop_ids": int, "stop_sequences": list, "choices": str}


@dataclass(frozen=True)
class RowOptions:
    texts: list[str | None]
    """As in `REQUESTS`."""
    max_tokens: Int64s
    num_samples: Int64s
    problems: dict[int, str]


class OptionReader:
    """A null cell leaves its option as the job has it."""

    def __init__(self, sampling: Sampling, layout: Layout) -> None:
        self._sampling, self._columns = sampling, layout.option_columns
        self._validate_once = lru_cache(4096)(self._validate)

    def read(self, chunk: pa.Table) -> RowOptions:
        count, sampling = len(chunk), self._sampling
        options = RowOptions(
            [None] * count, np.full(count, sampling.max_tokens), np.full(count, sampling.num_samples), {}
        )
        columns = [python_values(chunk, name) for name in self._columns.values()]
        for index, values in enumerate(zip(*columns, strict=True)):
            checked = self._validate_once(json.dumps(values, default=str))
            if isinstance(checked, str):
                options.problems[index] = checked
            else:
                options.texts[index], options.max_tokens[index], options.num_samples[index] = checked
        return options

    def _validate(self, cells: str) -> tuple[str | None, int, int] | str:
        """The options as JSON, `max_tokens` and the number of samples; or what is wrong with them."""
        given = {name: cell for name, cell in zip(self._columns, json.loads(cells), strict=True) if cell is not None}
        for name, item in _LIST_OPTIONS.items():
            if isinstance(given.get(name), str):
                given[name] = _list_in(given[name], item)
        try:
            sampling = self._sampling.for_row(given)
        except ValidationError as error:
            mistake = error.errors()[0]
            if not mistake["loc"]:
                return reason(mistake)
            option = str(mistake["loc"][0])
            return f"{option} (column {self._columns.get(option)}) {reason(mistake)}, not {mistake['input']!r:.60}"
        text = json.dumps({name: getattr(sampling, name) for name in given}) if given else None
        return text, sampling.max_tokens, sampling.num_samples


def _list_in(cell: str, item: type) -> object:
    """A CSV cell can hold a list only as text."""
    try:
        value = parse_text(cell)
    except ValueError:
        return cell
    return value if isinstance(value, list) and all(isinstance(each, item) for each in value) else cell
