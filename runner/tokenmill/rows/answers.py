"""Turns the answers that a row gives for scoring into the token ids that would follow its prompt."""

import json
import re
from collections.abc import Container
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.checkpoint.files import ModelFiles
from tokenmill.checkpoint.tokenizer import Tokenizer, load_tokenizer
from tokenmill.errors import ErrorCode
from tokenmill.inputs.arrays import Int64s
from tokenmill.inputs.layout import Layout
from tokenmill.job.spec import RowSettings
from tokenmill.rows.cells import BadRow, cell_values
from tokenmill.rows.prompts import Problems, Prompts

MAX_ANSWERS = 1024
_TAIL_TOKENS = 32  # of a prompt, to tokenise an answer behind


@dataclass(frozen=True)
class Answers:
    ids: list[list[list[int]] | None]
    """Each row's answers. None where the row is bad, or is to be generated."""
    overlap: Int64s
    """How many of the prompt's last tokens they take the place of."""
    problems: Problems

    @property
    def longest(self) -> Int64s:
        return np.array([max(map(len, answers)) if answers else 0 for answers in self.ids], np.int64)


class AnswerReader:
    def __init__(self, job: RowSettings, layout: Layout, model: ModelFiles, vocab_size: int) -> None:
        assert layout.answer_column
        self._layout, self._column, self._model, self._vocab_size = layout, layout.answer_column, model, vocab_size
        self._max_chars = int(job.input.max_row_mb * 2**20)
        # Beside a text prompt, [12, 15] are more likely the options of a question than token ids.
        is_named_for_ids = re.search("(?i)ids$|tokens$", self._column) is not None
        self._holds_ids = not layout.is_text or is_named_for_ids or layout.may_generate
        self._keep_stop = job.sampling.keep_stop

    def read(self, chunk: pa.Table, prompts: Prompts, bad_rows: Container[int]) -> Answers:
        answers = Answers([None] * len(chunk), np.zeros(len(chunk), np.int64), {})
        for index, cell in enumerate(cell_values(chunk, self._column)):
            if index in bad_rows or (cell is None and self._layout.may_generate):
                continue
            try:
                ids, answers.overlap[index] = self._read(cell, prompts.ids[index])
                if self._keep_stop:
                    is_chat = index in prompts.chats
                    end = load_tokenizer(self._model).end_ids[-1:] if is_chat else self._model.eos_ids[:1]
                    ids = [[*answer, *end] for answer in ids]
                answers.ids[index] = ids
            except BadRow as error:
                answers.problems[index] = error.args
        return answers

    def _read(self, cell: Any, prompt: Int64s) -> tuple[list[list[int]], int]:
        if isinstance(cell, BadRow):
            raise cell
        is_one = not isinstance(cell, list) or (self._holds_ids and any(type(each) is int for each in cell))
        answers = [cell] if is_one else cell
        if not 1 <= len(answers) <= MAX_ANSWERS:
            raise _bad(f"there are {len(answers):,} answers, and a row takes 1 to {MAX_ANSWERS:,}")
        if empty := [answer for answer in answers if answer in (None, "", []) or answer != answer]:
            raise _bad(f"an answer is {'empty' if empty[0] in ('', []) else 'null'}")
        if all(isinstance(answer, list) and all(type(each) is int for each in answer) for answer in answers):
            if any(min(ids) < 0 or max(ids) >= self._vocab_size for ids in answers):
                raise _bad(f"an answer has an id outside the vocabulary's 0 to {self._vocab_size - 1}")
            return answers, 0
        if any(not isinstance(answer, str | int | float) for answer in answers):
            raise _bad(f"expected text, token ids or a list of either, not {cell!r:.60}")
        texts = [answer if isinstance(answer, str) else json.dumps(answer) for answer in answers]
        if sum(map(len, texts)) > self._max_chars:
            raise BadRow(ErrorCode.ROW_TOO_LARGE, "the answers are larger than input.max_row_mb")
        if self._model.tokenizer_folder is None:
            raise _bad("the answer is text, and the model has no tokenizer: set engine.tokenizer")
        return _tokenised(texts, prompt, load_tokenizer(self._model))


def _tokenised(texts: list[str], prompt: Int64s, tokenizer: Tokenizer) -> tuple[list[list[int]], int]:
    """As the whole text would be: an answer on its own could gain a space, and its first token can span the join.

    All of a row's answers start at the same place, so that their sums can be compared. Also returns the overlap.
    """
    end = list(map(int, prompt[-_TAIL_TOKENS:]))
    (tail,) = tokenizer.decode([end])
    try:
        alone, *wholes = tokenizer.encode([tail, *(tail + text for text in texts)], is_chat=True)
    except (TypeError, UnicodeEncodeError):
        raise _bad("an answer holds half of a surrogate pair") from None
    start = sum(1 for _ in takewhile(lambda ids: len(set(ids)) == 1, zip(alone, *wholes, strict=False)))
    answers, overlap = [whole[start:] for whole in wholes], len(alone) - start
    if overlap and (overlap >= len(prompt) or end[-overlap:] != alone[start:]):  # those tokens cannot be given up
        answers, overlap = tokenizer.encode(texts, is_chat=True), 0
    if not all(answers):
        raise _bad("an answer comes to no tokens")
    return answers, overlap


def _bad(message: str) -> BadRow:
    return BadRow(ErrorCode.BAD_ANSWER, message)
