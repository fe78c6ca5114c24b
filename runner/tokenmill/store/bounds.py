"""The settings that bear only on the rows that reach them, and the rows that a change of them affects."""

import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pydantic import BaseModel

from tokenmill.errors import ErrorCode
from tokenmill.job.engine import Engine
from tokenmill.job.section import Effect
from tokenmill.job.spec import Job
from tokenmill.store.part import DamagedPart, Part, read_part
from tokenmill.store.rows import Rows
from tokenmill.store.scan import ahead

_CONTEXT = "the context (engine.max_sequence_tokens)"
_LONGEST_PROMPT = "the longest prompt that the engine takes"
_ONLY_RISING = ("sampling.max_tokens", "input.max_row_mb", "rollout_max_calls")


class Bounds(BaseModel):
    max_tokens: int
    max_prompt_tokens: int
    context_tokens: int
    """This and `max_prompt_tokens` are the blueprint's. They are 0 where format version 1 did not record them."""
    too_long: str
    max_row_mb: float
    timeout_seconds: float | None
    rollout_max_calls: int
    rollout_timeout_seconds: float
    """These two are 0 without a rollout."""
    cache: dict[str, Any]
    """The engine's settings that decide what it can hold once it is loaded, unless they are at their defaults."""
    gpu_memory_gb: int = 0
    """Of the smallest GPU, which decides that too. 0 where it is not known."""

    @classmethod
    def of(
        cls, job: Mapping[str, Any], max_prompt_tokens: int, context_tokens: int, gpu_memory_gb: int = 0
    ) -> "Bounds":
        """From a job as JSON."""
        return cls(
            max_tokens=job["sampling"]["max_tokens"],
            max_prompt_tokens=max_prompt_tokens,
            context_tokens=context_tokens,
            too_long=job["input"]["too_long"],
            max_row_mb=job["input"]["max_row_mb"],
            timeout_seconds=job["sampling"]["timeout_seconds"],
            rollout_max_calls=job["rollout_max_calls"] if job.get("rollout") else 0,
            rollout_timeout_seconds=job["rollout_timeout_seconds"] if job.get("rollout") else 0,
            cache={
                name: value
                for name, field in Engine.model_fields.items()
                if Engine.effect_of(name) is Effect.CACHE
                and (value := job["engine"].get(name, field.default)) != field.default
            },
            gpu_memory_gb=gpu_memory_gb,
        )

    def by_name(self) -> dict[str, Any]:
        return {
            "sampling.max_tokens": self.max_tokens,
            _CONTEXT: self.context_tokens or "the model's",
            _LONGEST_PROMPT: self.max_prompt_tokens or "the model's",
            "input.too_long": self.too_long,
            "input.max_row_mb": self.max_row_mb,
            "sampling.timeout_seconds": self.timeout_seconds,
            "rollout_max_calls": self.rollout_max_calls,
            "rollout_timeout_seconds": self.rollout_timeout_seconds,
            "the GPU's memory in GiB": self.gpu_memory_gb,
            **{f"engine.{name}": value for name, value in self.cache.items()},
        }


class _Lines(NamedTuple):
    """Of a part. `prompt` and `answer` are in tokens."""

    row: Rows
    prompt: Rows
    answer: Rows
    finish_reason: pa.ChunkedArray
    error_code: pa.ChunkedArray

    @classmethod
    def of(cls, part: Part) -> "_Lines":
        numbers, texts = ["row", "num_prompt_tokens", "num_output_tokens"], ["finish_reason", "error_code"]
        table = pa.concat_tables(part.tables(numbers + texts))
        return cls(*(table[name].fill_null(0).to_numpy() for name in numbers), *(table[name] for name in texts))


class BoundsChange:
    """From the bounds under which the parts were written to those of the job now."""

    def __init__(self, old: Bounds, new: Bounds, job: Job, row_options: Collection[str]) -> None:
        """`row_options` are the sampling options that come from the input."""
        if not old.context_tokens and job.engine.max_sequence_tokens is None:  # it was the model's, and still is
            old = old.model_copy(update={"context_tokens": new.context_tokens})
        if not old.max_prompt_tokens and old.context_tokens == new.context_tokens:
            old = old.model_copy(update={"max_prompt_tokens": new.max_prompt_tokens})
        if not (old.gpu_memory_gb and new.gpu_memory_gb):
            old = old.model_copy(update={"gpu_memory_gb": new.gpu_memory_gb})
        self._old, self._new, self._sampling, self._row_options = old, new, job.sampling, set(row_options)
        self._is_rollout = job.rollout is not None
        self._budget = math.inf if "max_tokens" in row_options else new.max_tokens
        self._is_tighter = _room(new) < (_room(old) or math.inf) or new.max_prompt_tokens < old.max_prompt_tokens
        before, now = old.by_name(), new.by_name()
        self.changes = {
            name: f"{name} was {_shown(before.get(name))} and is now {_shown(now.get(name))}"
            for name in before | now
            if before.get(name) != now.get(name) and not (name == _LONGEST_PROMPT and before[_CONTEXT] != now[_CONTEXT])
        }

    def refusals(self, parts: list[Path]) -> list[str]:
        """The changes that would cost good answers, and those for which the results do not show which rows differ."""
        old, new = self._old, self._new
        before, now = old.by_name(), new.by_name()
        why = {name: "it may only rise" for name in _ONLY_RISING if 0 < now[name] < before[name]}
        if not (old.max_tokens and new.max_tokens):
            why["sampling.max_tokens"] = "0 only scores the prompt"
        if self._sampling.beam_width > 1 or "beam_width" in self._row_options:
            why |= dict.fromkeys(("sampling.max_tokens", _CONTEXT), "that can change the winner of any beam search")
        if self._is_rollout:
            names = ("sampling.max_tokens", _CONTEXT, _LONGEST_PROMPT, "input.too_long")
            why |= dict.fromkeys(names, "a rollout's results do not show which of its calls reached that")
        if self._is_tighter and (count := sum(found.result() for _, found in ahead(self._count_outgrown, parts))):
            reason = f"{count:,} of the finished rows need more"
            why |= dict.fromkeys((_CONTEXT, _LONGEST_PROMPT, "engine.kv_tokens"), reason)
        return [f"{self.changes[name]}; {reason}" for name, reason in why.items() if name in self.changes]

    def affected_rows(self, part: Part) -> Rows:
        """Those that a fresh run might answer otherwise."""
        old, new, loaded = self._old, self._new, part.footer.cuts.loaded
        has_other_cache = (old.cache, old.gpu_memory_gb) != (new.cache, new.gpu_memory_gb)
        is_resized = (old.max_prompt_tokens, old.context_tokens) != (new.max_prompt_tokens, new.context_tokens)
        is_resized |= loaded is not None and has_other_cache
        context = loaded.max_sequence_tokens if loaded else old.context_tokens
        room = min(context, loaded.cache_tokens) if loaded else context
        is_longer = new.max_tokens > old.max_tokens
        is_refitted = is_resized or self._is_tighter or old.too_long != new.too_long

        lines = _Lines.of(part)
        may_pass_now = {
            ErrorCode.PROMPT_TOO_LONG: is_refitted,
            ErrorCode.KV_CACHE_TOO_SMALL: is_resized or has_other_cache,
            ErrorCode.REJECTED: is_resized or has_other_cache,
            ErrorCode.BAD_OPTION: is_longer and "min_tokens" in self._row_options,
            ErrorCode.ROW_TOO_LARGE: new.max_row_mb > old.max_row_mb,
            ErrorCode.TEMPLATE_ERROR: new.max_row_mb > old.max_row_mb,
            ErrorCode.TIMEOUT: (new.timeout_seconds or math.inf) > (old.timeout_seconds or math.inf),
            ErrorCode.TOO_MANY_CALLS: new.rollout_max_calls > old.rollout_max_calls,
            ErrorCode.ROLLOUT_TIMEOUT: new.rollout_timeout_seconds > old.rollout_timeout_seconds,
        }
        affected = _is_in(lines.error_code, *(str(code) for code, may_pass in may_pass_now.items() if may_pass))

        # A truncated prompt leaves room for its answer, up to half of the context.
        if is_refitted or (is_longer and old.max_tokens < room // 2):
            affected |= np.isin(lines.row, self.truncated_rows(part))
        if self._is_rollout:  # whose counts of tokens are sums over its calls
            return np.unique(lines.row[affected])

        length = lines.prompt + lines.answer
        was_stopped_short = (is_longer & (lines.answer == old.max_tokens)) | (length >= context)
        has_room = (lines.answer < self._budget) & (length < (new.context_tokens if is_resized else context))
        affected |= _is_in(lines.finish_reason, "length") & was_stopped_short & has_room
        return np.unique(lines.row[affected])

    def truncated_rows(self, part: Part) -> Rows:
        """Format version 1 only counted them, so there it is all that are as long as truncation leaves a prompt."""
        listed = part.footer.cuts.truncated_rows
        if len(listed) >= part.footer.metrics.truncated_rows:
            return np.array(listed, np.int64)
        lines, shortest = _Lines.of(part), min(self._old.max_prompt_tokens, self._old.context_tokens // 2)
        return np.unique(lines.row[lines.prompt >= shortest])

    def _count_outgrown(self, path: Path) -> int:
        """The part's rows that have an answer, and would not fit now."""
        try:
            lines = read_part(path, _Lines.of)
        except (DamagedPart, FileNotFoundError):
            return 0
        stop = np.where(_is_in(lines.finish_reason, "stop"), self._longest_stop(), 0)
        length = lines.prompt + lines.answer + np.clip(self._budget - lines.answer, 0, stop)
        is_too_long = (length > _room(self._new)) | (lines.prompt > self._new.max_prompt_tokens)
        return len(np.unique(lines.row[is_too_long & ~_is_in(lines.finish_reason, "error")]))

    def _longest_stop(self) -> float:
        """The most tokens that were generated and then taken off the end of an answer."""
        if self._row_options & {"stop", "stop_sequences"}:
            return math.inf
        sampling = self._sampling
        return max([1, *map(len, sampling.stop_sequences), *(len(text.encode()) for text in sampling.stop)])


def _room(bounds: Bounds) -> int:
    return int(min(bounds.context_tokens, bounds.cache.get("kv_tokens", math.inf)))


def _shown(value: Any) -> str:
    return "unset" if value is None else str(value)


def _is_in(column: pa.ChunkedArray, *values: str) -> NDArray[np.bool_]:
    return np.array(pc.is_in(column, pa.array(values, pa.string())).to_numpy(), np.bool_)
