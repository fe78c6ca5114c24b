"""Answers held to a JSON schema, a regular expression or a list of choices, through llguidance."""

import functools
import itertools
import json
import os
from collections.abc import Callable

import llguidance
import llguidance.numpy
import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from tokenmill.checkpoint.files import ModelFiles
from tokenmill.checkpoint.tokenizer import load_tokenizer
from tokenmill.errors import InvalidJob
from tokenmill.executors.protocol import Setup
from tokenmill.job.sampling import Sampling

Allocate = Callable[[int], NDArray[np.uint8]]

# Free white space would let a weak model fill its whole answer with blanks.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ORIGINALS, _COPIES_IN_A_ROW = min(4 * (os.cpu_count() or 1), 64), 16  # of a grammar's matchers


def check_constraint(setup: Setup) -> None:
    if not setup.model.eos_ids:
        raise InvalidJob("a constrained answer ends with EOS, and the model names none: set engine.eos_ids")
    try:
        grammar_of(setup.sampling)
    except ValueError as error:
        raise InvalidJob(f"sampling.{error}") from None


def grammar_of(sampling: Sampling) -> str | None:
    """None for a row with no constraint. A `ValueError`'s message starts with the option at fault."""
    if not sampling.is_constrained:
        return None
    if stops := [option for option in ("stop", "stop_ids", "stop_sequences") if getattr(sampling, option)]:
        raise ValueError(f"{stops[0]}: remove it, as it could end an answer before that meets its constraint")
    if sampling.ignore_eos:
        raise ValueError("ignore_eos: remove it, as a constrained answer ends with EOS")
    constraints = (sampling.json_schema, sampling.regex, sampling.choices)
    return _compile(*constraints) if any(constraints) else None  # the job may only name a column for it


@functools.lru_cache(256)
def _compile(json_schema: str | None, regex: str | None, choices: tuple[str, ...] | None) -> str:
    if json_schema is not None:
        option, grammar = "json_schema", LLMatcher.grammar_from_json_schema(json_schema, defaults=_JSON_LAYOUT)
    elif regex is not None:  # \d is to mean 0 to 9, not the digits of every script
        option, grammar = "regex", LLMatcher.grammar_from_lark(f"start: /{llguidance.regex_to_lark(regex, 'd')}/")
    else:
        options = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in choices or ())
        option, grammar = "choices", LLMatcher.grammar_from_lark(f"start: CHOICE\nCHOICE: {options}")
    if fault := LLMatcher.validate_grammar(grammar):
        raise ValueError(f"{option} cannot be enforced: {fault}")
    return str(grammar)


def bytes_on_heap(count: int) -> NDArray[np.uint8]:
    return np.empty(count, np.uint8)


class Grammars:
    """llguidance is told of the first EOS id, which stands for all: the release that TensorRT-LLM pins takes one."""

    def __init__(self, model: ModelFiles, vocab_size: int, allocate: Allocate = bytes_on_heap) -> None:
        self._allocate, self._memory = allocate, bytes_on_heap(0)  # fresh memory costs more than the masks in it
        backend = load_tokenizer(model).backend
        self._vocab_size = max(vocab_size, backend.get_vocab_size())
        self._eos_id, *self._other_eos_ids = model.eos_ids
        self._tokenizer = llguidance.LLTokenizer(backend.to_str(), self._vocab_size, self._eos_id)
        self._threads = llguidance.LLExecutor()
        self._original = functools.lru_cache(256)(lambda grammar, _: LLMatcher(self._tokenizer, grammar, log_level=0))
        self._copy_numbers = functools.lru_cache(256)(lambda _: itertools.count())  # for each grammar

    def start(self, grammar: str) -> LLMatcher:
        """Copying saves compiling, but copies share their original's lock, so threads need several originals."""
        return self._original(grammar, next(self._copy_numbers(grammar)) // _COPIES_IN_A_ROW % _ORIGINALS).deep_copy()

    def follow(self, grammar: str, ids: list[int]) -> LLMatcher:
        """A matcher that has seen these tokens. If they left the grammar, it is in error."""
        matcher = self._original(grammar, 0).deep_copy()
        self.advance(matcher, ids)
        return matcher

    def after(self, matcher: LLMatcher, token: int) -> LLMatcher | None:
        """A copy that has seen one more token, or None if that may not come next."""
        matcher = matcher.deep_copy()
        return matcher if self.advance(matcher, [token]) else None

    def advance(self, matcher: LLMatcher, ids: list[int]) -> bool:
        """Whether the tokens kept to the grammar."""
        return all(matcher.consume_token(self._known_as(token)) for token in ids)

    def advance_each(self, pairs: list[tuple[LLMatcher, int]]) -> list[bool]:
        """Each matcher by its token, on all cores where llguidance is new enough. Whether each kept to its grammar."""
        pairs = [(matcher, self._known_as(token)) for matcher, token in pairs]
        if pairs and hasattr(self._threads, "consume_token_par"):
            return list(self._threads.consume_token_par(pairs))
        return [matcher.consume_token(token) for matcher, token in pairs]

    def allowed(self, matchers: list[LLMatcher | None]) -> NDArray[np.uint8]:
        """For each matcher, a bit for each token that may come next. The next call overwrites them."""
        shape = llguidance.numpy.get_bitmask_shape(len(matchers), self._vocab_size)
        if len(self._memory) < (num_bytes := 4 * shape[0] * shape[1]):
            self._memory = self._allocate(1 << num_bytes.bit_length())
        masks = np.ndarray(shape, np.int32, self._memory)
        masks[[matcher is None for matcher in matchers]] = -1
        present = [(matcher, index) for index, matcher in enumerate(matchers) if matcher is not None]
        llguidance.numpy.fill_next_token_bitmask_par(self._threads, present, masks)
        bits = masks.view(np.uint8)
        may_end = bits[:, self._eos_id // 8] >> self._eos_id % 8 & 1
        for byte, bit in (divmod(token, 8) for token in self._other_eos_ids):
            bits[:, byte] = bits[:, byte] & (0xFF ^ 1 << bit) | may_end << bit
        return bits

    def _known_as(self, token: int) -> int:
        return self._eos_id if token in self._other_eos_ids else token
