"""Finds out what a chat template does with a chat, by rendering a copy that has a mark in each piece of text.

Looking for the text itself would not do: templates trim, escape and split it, and a short text may be there by chance.
"""

import re
from dataclasses import dataclass
from typing import Any

from tokenmill.checkpoint.messages import REASONING_FIELDS, Message, parts_of

# A mark is a number, so that it can stand for one, and no filter changes it.
_FIRST_MARK = 73_915_000_000
_MARKS = re.compile(r"(?=(73915\d{6}))")
_STRUCTURAL_KEYS = ("type", "id")


@dataclass(frozen=True)
class Piece:
    message: int
    name: str


class MarkedChat:
    """The reasoning of earlier turns gets no marks, as models are trained without it."""

    def __init__(self, messages: list[Message]) -> None:
        self._pieces: dict[int, Piece] = {}
        self.messages = [
            self._mark(message, number, number == len(messages) - 1) for number, message in enumerate(messages)
        ]

    def missing_from(self, text: str) -> list[Piece]:
        shown = set(map(int, _MARKS.findall(text)))
        return [piece for mark, piece in self._pieces.items() if mark not in shown]

    @staticmethod
    def has_whole_parts(text: str) -> bool:
        """Whether the template printed a list of parts as Python or JSON would, and not the text in it."""
        return str(_FIRST_MARK) in text

    def _mark(self, message: Message, number: int, is_last: bool) -> Message:
        def marked(value: Any, name: str) -> Any:
            mark = _FIRST_MARK + 1 + len(self._pieces)
            if (changed := _with_mark(value, mark)) != value:
                self._pieces[mark] = Piece(number, name)
            return changed

        message, content = dict(message), message.get("content")
        if parts := parts_of(message):
            message["content"] = [marked(part, "content") | {"unread": _FIRST_MARK} for part in parts]
        elif content is not None:
            message["content"] = marked(content, "content")
        if isinstance(message.get("tool_calls"), list):
            message["tool_calls"] = [marked(call, "tool call") for call in message["tool_calls"]]
        if is_last and message["role"] == "assistant":
            if "reasoning_content" in message:
                reasoning = marked(message["reasoning_content"], "reasoning")
                message |= {field: reasoning for field in REASONING_FIELDS if field in message}
            if isinstance(content, str) and content.partition("</think>")[0].strip() not in (
                "<think>",
                content.strip(),
            ):
                reasoning, end, rest = message["content"].partition("</think>")
                message["content"] = marked(reasoning, "reasoning") + end + rest
        return message


def _with_mark(value: Any, mark: int) -> Any:
    """In every text and number, so that it shows whichever of them a template prints."""
    if isinstance(value, str):
        return f"{value}{mark}" if value.strip() else value
    if isinstance(value, list):
        return [_with_mark(item, mark) for item in value]
    if isinstance(value, dict):
        marked = {key: item if key in _STRUCTURAL_KEYS else _with_mark(item, mark) for key, item in value.items()}
        return marked if marked != value or "type" in value else {**value, str(mark): mark}
    return mark if type(value) in (int, float) else value
