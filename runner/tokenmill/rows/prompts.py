"""Turns each row's prompt, of whatever kind, into token ids or a reason why it has none."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tokenmill.checkpoint.files import ModelFiles
from tokenmill.checkpoint.messages import BadChat
from tokenmill.checkpoint.tokenizer import load_tokenizer
from tokenmill.errors import ErrorCode
from tokenmill.inputs.arrays import Ragged, split_by_size, to_flags, value_bytes
from tokenmill.inputs.layout import Layout
from tokenmill.inputs.template import Template
from tokenmill.job.spec import RowSettings
from tokenmill.rows.cells import BadRow, cell_values, chat_option, checked_ids, parse_list
from tokenmill.rows.padding import unpad

Problems = dict[int, tuple[ErrorCode, str]]
"""The error code and message of each bad row, by its index in the chunk."""

_ENCODED_AT_ONCE_CHARS = 2**20  # the tokenizer takes over 100 bytes for each
_MARGIN_TOKENS = 1024


class Chat(NamedTuple):
    messages: list[Any]
    options: dict[str, Any]
    """The variables that the chat template was given."""
    text: str


@dataclass(frozen=True)
class Prompts:
    ids: Ragged
    """Not yet checked against the model. A text far longer than the context is tokenised only in part."""
    problems: Problems
    partial: set[int]
    chats: dict[int, Chat] = field(default_factory=dict)
    """Of the rows that are chats."""


class PromptReader:
    def __init__(
        self, job: RowSettings, layout: Layout, model: ModelFiles, max_prompt_tokens: int, now: datetime
    ) -> None:
        self._job, self._layout = job, layout
        self._max_bytes = int(job.input.max_row_mb * 2**20)
        self._enough_tokens = max_prompt_tokens + _MARGIN_TOKENS
        self._template = None if job.input.template is None else Template(job.input.template)
        self._tokenizer = load_tokenizer(model) if layout.is_text else None
        self._now = now
        self._fixed = {name: value for name, value in job.input.chat_options.items() if name not in layout.chat_columns}

    def read(self, chunk: pa.Table, on_row: Callable[[], None]) -> Prompts:
        return self._read_objects(chunk, on_row) if self._layout.is_text else self._read_ids(chunk)

    def _read_ids(self, chunk: pa.Table) -> Prompts:
        lists, unparsed = _id_lists(chunk, self._layout.prompt_column)
        mask_column = self._layout.mask_column
        masks, unparsed_masks = (None, {}) if mask_column is None else _id_lists(chunk, mask_column)
        ids, misfit = unpad(lists, masks, self._job.input.pad_id)
        misfit[list(unparsed_masks)] = True
        problems: Problems = {}
        for flags, problem in (
            (misfit, (ErrorCode.BAD_ATTENTION_MASK, f"{mask_column} should have a 0 or a 1 for each id")),
            (value_bytes(lists) > self._max_bytes, self._too_large()),
            (to_flags(lists.is_null()), (ErrorCode.NULL_PROMPT, "the prompt is null")),
        ):
            problems |= dict.fromkeys(np.flatnonzero(flags).tolist(), problem)
        return Prompts(ids, problems | unparsed, set())

    def _read_objects(self, chunk: pa.Table, on_row: Callable[[], None]) -> Prompts:
        rows: list[list[int]] = [[] for _ in range(len(chunk))]
        problems: Problems = {}
        partial: set[int] = set()
        chats: dict[int, Chat] = {}
        texts: dict[bool, dict[int, str]] = {False: {}, True: {}}
        columns = {variable: cell_values(chunk, name) for variable, name in self._layout.prompt_columns.items()}
        options = {option: cell_values(chunk, name) for option, name in self._layout.chat_columns.items()}
        for index in range(len(chunk)):
            on_row()
            try:
                prompt = self._prompt({variable: values[index] for variable, values in columns.items()})
                if self._layout.kind == "json" and isinstance(prompt, list) and not isinstance(prompt[0], dict):
                    rows[index] = checked_ids(prompt)
                    continue
                is_chat = isinstance(prompt, list)
                if isinstance(prompt, list):
                    chats[index] = self._chat(prompt, {option: cells[index] for option, cells in options.items()})
                    prompt = chats[index].text
                text = self._checked_text(prompt)
                if ids := self._encode_part(text, is_chat):
                    rows[index] = ids
                    partial.add(index)
                else:
                    texts[is_chat][index] = text
            except BadRow as error:
                problems[index] = error.args
        for is_chat, by_index in texts.items():
            indices, batch = list(by_index), list(by_index.values())
            for start, stop in split_by_size(np.array(list(map(len, batch)), np.int64), _ENCODED_AT_ONCE_CHARS):
                for index, ids in zip(indices[start:stop], self._encode(batch[start:stop], is_chat), strict=True):
                    rows[index] = ids
        return Prompts(Ragged.of_ids(rows), problems, partial, chats)

    def _prompt(self, cells: dict[str, Any]) -> str | list[Any]:
        if bad := next((cell for cell in cells.values() if isinstance(cell, BadRow)), None):
            raise bad
        if self._template is not None:
            try:
                prompt = self._template.render(cells, self._max_bytes)
            except Exception as error:  # a template can raise whatever Python can
                raise BadRow(ErrorCode.TEMPLATE_ERROR, f"input.template: {error!s:.300}") from None
        else:
            (prompt,) = cells.values()
            if self._layout.is_prompt_a_list:
                prompt = parse_list(prompt)
        if prompt is None:
            raise BadRow(ErrorCode.NULL_PROMPT, "the prompt is null")
        if not isinstance(prompt, str | list):
            raise BadRow(ErrorCode.BAD_PROMPT, f"expected token ids, text or chat messages, not {prompt!r:.60}")
        if not prompt:
            raise BadRow(ErrorCode.EMPTY_PROMPT, "the prompt is empty")
        return prompt

    def _chat(self, messages: list[Any], cells: dict[str, Any]) -> Chat:
        assert self._tokenizer is not None
        options = self._fixed | self._chat_options(cells)
        variables = {"strftime_now": self._now.strftime, **options}
        try:
            text = self._tokenizer.render_chat(messages, generate=self._job.sampling.max_tokens > 0, **variables)
        except BadChat as error:
            raise BadRow(ErrorCode.BAD_MESSAGES, f"{error!s:.300}") from None
        except Exception as error:
            raise BadRow(ErrorCode.BAD_MESSAGES, f"chat template: {error!s:.300}") from None
        return Chat(messages, options, text)

    def _chat_options(self, cells: dict[str, Any]) -> dict[str, Any]:
        """A null leaves an option to the template."""
        template, options = self._tokenizer and self._tokenizer.chat_template, {}
        for name, cell in cells.items():
            if not template or (value := chat_option(name, cell)) is None:
                continue
            if template.would_misread(value):
                raise BadRow(ErrorCode.BAD_OPTION, f"{name} should be true or false, not {value}")
            if name in template.variables:
                options[name] = value
            elif value:
                way_out = f"To run without, set input.chat_options: {{{name}: null}}"
                raise BadRow(ErrorCode.BAD_OPTION, f"the model's chat template has no place for {name}. {way_out}")
        return options

    def _checked_text(self, text: str) -> str:
        try:
            size = len(text) if text.isascii() else len(text.encode())
        except UnicodeEncodeError as error:
            raise BadRow(ErrorCode.BAD_TEXT, f"character {error.start} is half of a surrogate pair") from None
        if size > self._max_bytes:
            raise BadRow(*self._too_large())
        return text

    def _encode_part(self, text: str, is_chat: bool) -> list[int] | None:
        """The end of a text that truncation would keep, if that alone overflows the context."""
        chars = 8 * self._enough_tokens
        while 2 * chars < len(text):
            part = text[:_MARGIN_TOKENS] + text[-chars:] if self._job.input.too_long == "keep_end" else text[:chars]
            (ids,) = self._encode([part], is_chat)
            if len(ids) > self._enough_tokens + 4 * _MARGIN_TOKENS:
                return ids
            chars *= 2
        return None

    def _encode(self, texts: list[str], is_chat: bool) -> list[list[int]]:
        assert self._tokenizer is not None
        return self._tokenizer.encode(texts, is_chat=is_chat)

    def _too_large(self) -> tuple[ErrorCode, str]:
        return (
            ErrorCode.ROW_TOO_LARGE,
            f"the prompt is larger than input.max_row_mb ({self._job.input.max_row_mb:g} MiB)",
        )


def _id_lists(chunk: pa.Table, name: str) -> tuple[pa.ListArray, Problems]:
    """A column of lists as it is, or one that holds them as JSON parsed, with nulls where that fails."""
    if pa.types.is_list(chunk.field(name).type):
        return chunk[name].combine_chunks(), {}
    rows: list[list[int] | None] = [None] * len(chunk)
    problems: Problems = {}
    for index, value in enumerate(cell_values(chunk, name)):
        try:
            rows[index] = None if value is None else checked_ids(parse_list(value))
        except BadRow as error:
            problems[index] = error.args
    return pa.array(rows, pa.list_(pa.int64())), problems
