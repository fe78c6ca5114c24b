"""Puts what is wrong with a job into words: where, which key, and the nearest valid spelling."""

import difflib
import re
from collections.abc import Iterable, Sequence
from typing import Any

from pydantic_core import ErrorDetails

from tokenmill.job.document import Document, Key
from tokenmill.job.io import TemplateMessage
from tokenmill.job.spec import SECTIONS, Job

MAX_MISTAKES_SHOWN = 10

# What transformers, vLLM and TensorRT-LLM call our settings, where spelling alone would not lead there.
_OTHER_NAMES = {
    "max_new_tokens": "sampling.max_tokens",
    "min_new_tokens": "sampling.min_tokens",
    "num_beams": "sampling.beam_width",
    "num_return_sequences": "sampling.n",
    "do_sample": "sampling.temperature",
    "stop_words": "sampling.stop",
    "random_seed": "sampling.seed",
    "end_id": "engine.eos_ids",
    "tp": "engine.tensor_parallel",
    "tp_size": "engine.tensor_parallel",
    "max_model_len": "engine.max_sequence_tokens",
    "max_seq_len": "engine.max_sequence_tokens",
    "max_num_seqs": "engine.max_batch_size",
    "max_num_tokens": "engine.max_batch_tokens",
    "gpu_memory_utilization": "engine.kv_fraction",
}


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence to end a message with, or nothing."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    word = word.lower()[:100]
    anagrams = [choice for choice in by_lower_case if sorted(choice) == sorted(word)]  # or modle would be mode
    nearest = difflib.get_close_matches(word, anagrams, n=1) or difflib.get_close_matches(word, by_lower_case, n=1)
    return f" Did you mean {by_lower_case[nearest[0]]}?" if nearest else ""


def locate(location: Key, values: Any) -> Key:
    """The part of pydantic's location that is in the document: it also names members of unions."""
    key: list[str | int] = []
    for name in location:
        if (isinstance(values, dict) and name in values) or (isinstance(values, list) and isinstance(name, int)):
            key.append(name)
            values = values[name]  # type: ignore[index]
    return tuple(key)


def describe_mistakes(mistakes: Sequence[ErrorDetails], job: Document) -> str:
    by_key: dict[Key, list[ErrorDetails]] = {}
    for mistake in mistakes:
        key = locate(mistake["loc"], job.values)
        if mistake["type"] == "missing":
            key = mistake["loc"] if len(mistake["loc"]) == 2 else (*key, mistake["loc"][-1])
        by_key.setdefault(key, []).append(mistake)
    lines = [
        f"{job.origin(key).place}: {_dotted(key)}{_describe(key, alternatives)}"
        for key, alternatives in by_key.items()
        if not any(other[: len(key)] == key != other for other in list(by_key)[:100])
    ]
    if len(lines) > MAX_MISTAKES_SHOWN:
        lines[MAX_MISTAKES_SHOWN:] = [f"and {len(lines) - MAX_MISTAKES_SHOWN} more"]
    return "\n".join(lines)


def reason(mistake: ErrorDetails) -> str:
    return re.sub(r"^(Value error, |Input |String |Tuple |Value )| after validation", "", mistake["msg"])


def _dotted(key: Key) -> str:
    dotted = "".join(f"[{name}]" if isinstance(name, int) else f".{name}" for name in key)
    return f"{dotted[1:]}: " if key else ""


def _describe(key: Key, alternatives: list[ErrorDetails]) -> str:
    """A value that fits no member of a union has one mistake for each."""
    kind, value = alternatives[0]["type"], alternatives[0]["input"]
    if kind == "extra_forbidden":
        return f"unknown key.{_suggest_key(key)}"
    if kind == "missing":
        return "is required"
    if kind == "value_error":
        return reason(alternatives[0])
    if kind == "model_type":
        example = next(iter(SECTIONS[str(key[0])].model_fields)) if len(key) == 1 else "role"
        return (
            f"should hold keys and values, indented under it, each with a space after its colon, as in {example}: ..."
        )
    if key == ("sampling", "logprobs") and isinstance(value, int):
        return f"should be true or false. For the {value} likeliest tokens, set sampling.top_logprobs"
    text = ", or ".join(dict.fromkeys(map(reason, alternatives)))
    if isinstance(value, dict):
        return f"{text}, not a mapping. Quote text that holds ': ', and write a column as {{column: name}}."
    if kind == "tuple_type":
        return f"should be a list, as in [a, b], not {value!r:.60}"
    if kind == "string_type" and isinstance(value, list):
        return f"{text}, not a list. Quote text that starts with [."
    if kind in ("too_short", "too_long", "string_too_short"):
        return text
    choices = re.findall(r"'([^']*)'", str(alternatives[0].get("ctx", {}).get("expected", "")))
    return f"{text}, not {value!r:.60}.{did_you_mean(str(value), choices)}"


def _suggest_key(key: Key) -> str:
    name = str(key[-1])
    if name in _OTHER_NAMES:
        return f" Did you mean {_OTHER_NAMES[name]}?"
    if len(key) == 1:
        valid = ["extends", *Job.model_fields]
    else:
        valid = list((SECTIONS[str(key[0])] if len(key) == 2 else TemplateMessage).model_fields)
    elsewhere = [f"{section}.{name}" for section, model in SECTIONS.items() if name in model.model_fields]
    if name in Job.model_fields:
        return f" {name} belongs at the top level, without indentation."
    if "." in name:
        return f" Write {name.partition('.')[0]}: and indent the rest under it."
    if elsewhere and not (len(key) > 1 and difflib.get_close_matches(name, valid, cutoff=0.85)):
        return f" Did you mean {' or '.join(elsewhere)}?"
    return did_you_mean(name, valid) or f" The keys here are {', '.join(valid)}."
