"""A few results to look at."""

import json
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.checkpoint.tokenizer import Tokenizer
from tokenmill.errors import InvalidJob
from tokenmill.inputs.columns import python_rows
from tokenmill.inputs.layout import RESULT_COLUMNS
from tokenmill.rows.transcripts import has_transcripts
from tokenmill.store.folder import OutputFolder
from tokenmill.store.manifest import Manifest
from tokenmill.store.part import DamagedPart, Part, read_part
from tokenmill.store.results import record_columns

_PARTS_SEARCHED = 4
_MOST_CHARACTERS = 1200


@dataclass(frozen=True)
class Example:
    row: int
    prompt: str
    """Empty if it was not carried over."""
    answer: str
    finish_reason: str


def pick_examples(out: OutputFolder, manifest: Manifest, count: int) -> list[Example]:
    """The lowest rows that succeeded, of those at the start of the first parts."""
    lines: list[dict[str, Any]] = []
    for path in out.parts()[:_PARTS_SEARCHED]:
        # Not every Arrow value has a Python form, and an example is not worth failing a job for.
        with suppress(DamagedPart, FileNotFoundError, ValueError, OverflowError):
            table = read_part(path, lambda part: _first_lines(part, manifest))
            is_shown = pc.and_(
                pc.equal(table["sample"], 0), pc.is_in(table["finish_reason"], pa.array(["stop", "length"]))
            )
            candidates = pc.indices_nonzero(is_shown)
            lines += python_rows(table.take(candidates.take(pc.sort_indices(table["row"].take(candidates))[:count])))
    lines, folder = sorted(lines, key=lambda line: line["row"])[:count], manifest.tokenizer_folder
    pad_id = manifest.job["input"].get("pad_id")
    prompts = _without_shared_lines([_as_text(_unpadded(line.get("prompt", ""), pad_id), folder) for line in lines])
    examples = []
    for line, prompt in zip(lines, prompts, strict=True):
        score = f"(log-probability {line['score']:.2f}) " if "score" in line else ""
        answer = score + _shortened(_as_text(line["answer"], folder))
        examples.append(Example(line["row"], _shortened(prompt), answer, line["finish_reason"]))
    return examples


def _first_lines(part: Part, manifest: Manifest) -> pa.Table:
    columns = _shown_columns(part.schema, manifest)
    return next(part.tables(list(columns))).select(list(columns)).rename_columns(list(columns.values()))


def _unpadded(prompt: Any, pad_id: int | None) -> Any:
    kept = [index for index, token in enumerate(prompt) if token != pad_id] if isinstance(prompt, list) else []
    return prompt[kept[0] : kept[-1] + 1] if kept else prompt


def _without_shared_lines(prompts: list[str]) -> list[str]:
    """A system prompt, worked examples and a chat template's markers would hide the question."""
    texts = [prompt.strip().splitlines() for prompt in prompts]
    head = _num_shared(texts)
    tail = _num_shared([text[head:][::-1] for text in texts])
    own = ["\n".join(text[head : len(text) - tail]) for text in texts]
    return own if all(own) else prompts


def _num_shared(texts: list[list[str]]) -> int:
    return sum(1 for _ in takewhile(lambda lines: len(set(lines)) == 1, zip(*texts, strict=False)))


def _shortened(text: str) -> str:
    return text if len(text) <= _MOST_CHARACTERS else text[:_MOST_CHARACTERS] + "..."


def _shown_columns(schema: pa.Schema, manifest: Manifest) -> dict[str, str]:
    """Of a template's columns, the first stands for the prompt, as a rollout's first field does for the answer."""
    names, returned = schema.names, record_columns(schema)
    columns = {name: name for name in ("row", "sample", "finish_reason")}
    columns[returned[0] if returned else "output_text" if "output_text" in names else "output_ids"] = "answer"
    if manifest.job["input"].get("answer"):
        columns["cumulative_logprob"] = "score"
    prompt = manifest.settings.get("input prompt", "").split(", ")[0]
    is_renamed = prompt in {*RESULT_COLUMNS, *returned} or (has_transcripts(schema) and f"source_{prompt}" in names)
    prompt = f"source_{prompt}" if is_renamed else prompt
    return columns | ({prompt: "prompt"} if prompt in names else {})


def _as_text(value: Any, tokenizer_folder: Path | None) -> str:
    if isinstance(value, dict):  # the body of a line of a batch file
        value = value.get("messages") or value.get("prompt") or value
    if isinstance(value, list) and value and isinstance(value[-1], dict):
        value = value[-1].get("content")  # of a conversation, the turn that is being answered
    elif isinstance(value, list) and tokenizer_folder and (tokenizer := _tokenizer(tokenizer_folder)):
        with suppress(TypeError, OverflowError):  # padding can be any number
            value = tokenizer.decode(value, skip_special_tokens=True)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


@cache
def _tokenizer(folder: Path) -> Any:
    """None once the model has moved, which leaves the ids to be shown."""
    try:
        return Tokenizer(folder).backend
    except InvalidJob:
        return None
