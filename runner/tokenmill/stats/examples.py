"""A few results to look at."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.store.folder import OutputFolder
from tokenmill.store.manifest import Manifest
from tokenmill.store.part import DamagedPart, open_part

_PARTS_SEARCHED = 4
_MOST_CHARACTERS = 1200


@dataclass(frozen=True)
class Example:
    row: int
    prompt: str | None
    answer: str
    finish_reason: str


def pick_examples(out: OutputFolder, manifest: Manifest, count: int) -> list[Example]:
    """The lowest rows that succeeded, of those at the start of the first parts."""
    lines: list[dict[str, Any]] = []
    for path in out.parts()[:_PARTS_SEARCHED]:
        with suppress(DamagedPart, FileNotFoundError), open_part(path) as part:
            prompt = _prompt_column(part.schema, manifest)
            answer = "output_text" if "output_text" in part.schema.names else "output_ids"
            table = next(part.tables(["row", "sample", "finish_reason", answer, *filter(None, [prompt])]))
            good = pc.indices_nonzero(
                pc.and_(pc.equal(table["sample"], 0), pc.not_equal(table["finish_reason"], "error"))
            )
            lowest = good.take(pc.sort_indices(table["row"].take(good))[:count])
            lines += table.take(lowest).to_pylist()
    return [
        Example(line["row"], _as_text(line[prompt]) if prompt else None, _as_text(line[answer]), line["finish_reason"])
        for line in sorted(lines, key=lambda line: line["row"])[:count]
    ]


def _prompt_column(schema: pa.Schema, manifest: Manifest) -> str | None:
    return None


def _as_text(value: Any) -> str:
    if isinstance(value, list) and value and isinstance(value[-1], dict):
        value = value[-1].get("content")  # of a conversation, the turn that is being answered
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= _MOST_CHARACTERS else text[:_MOST_CHARACTERS] + "..."
