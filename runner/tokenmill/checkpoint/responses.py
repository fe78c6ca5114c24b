"""Reads what a model wrote as the assistant's message, with its reasoning and its tool calls apart.

A checkpoint's chat template shows which format it writes, and takes back the message that comes out. No text is lost:
what is malformed stays in `content`.
"""

import json
import re
from contextlib import suppress
from typing import Any

from tokenmill.checkpoint.messages import REASONING_FIELDS, Message, with_joined_parts, with_reasoning_aliases
from tokenmill.checkpoint.tool_calls import SYNTAXES, Tools, tool_call

# The marks around reasoning, by what a chat template that knows them holds.
_REASONING = {"</think>": ("<think>", "</think>"), "<|channel>": ("<|channel>thought", "<channel|>")}


def response_parser(chat_template: str, response_template: dict[str, Any] | None = None) -> "ResponseParser":
    """`response_template` is the key of tokenizer_config.json. It serves for the formats that are not known here."""
    if "<|channel|>" in chat_template:
        return _HarmonyParser(chat_template)
    parser = ResponseParser(chat_template)
    if response_template and parser.calls is None:
        with suppress(ImportError):  # transformers has it from 5.13 on
            return _TransformersParser(chat_template, response_template)
    return parser


class ResponseParser:
    """Reasoning between two marks, then text and calls: Qwen, DeepSeek and Gemma. For other models, all is text."""

    def __init__(self, chat_template: str) -> None:
        self.calls = next((each for each in SYNTAXES if re.search(each.telltale, chat_template)), None)
        self._reasoning = next((marks for telltale, marks in _REASONING.items() if telltale in chat_template), None)

    def opening(self, chat: list[Message], prompt: str) -> str:
        """What the rendered `prompt` already holds of the turn: a message to continue, or the start of reasoning."""
        last = with_reasoning_aliases(with_joined_parts(chat[-1])) if chat[-1]["role"] == "assistant" else {}
        begun = str(last.get("content", last.get("reasoning_content", "")))
        if not prompt.endswith(begun):
            begun = begun.rstrip()  # as the template did
        if self._reasoning and prompt.removesuffix(begun).rstrip().endswith(self._reasoning[0]):
            return self._reasoning[0] + begun
        return begun

    def parse(self, turn: str, tools: Tools | None = None) -> Message:
        """`turn` is the opening and the answer, without the token that ended it."""
        reasoning, calls = "", list[Message]()
        if self._reasoning and turn.lstrip().startswith(self._reasoning[0]):
            reasoning, _, turn = turn.lstrip().removeprefix(self._reasoning[0]).partition(self._reasoning[1])
            turn = turn.lstrip("\n")
        if self.calls:
            turn, calls = self.calls.split(turn, tools or [])
        return _message(turn, reasoning_content=reasoning.strip("\n"), tool_calls=calls)


def with_reply(chat: list[Message], reply: Message) -> list[Message]:
    """The chat, ending with the reply. That takes the place of an assistant's message that the model continued."""
    if chat[-1]["role"] != "assistant":
        return [*chat, reply]
    replaced = () if reply.keys().isdisjoint(REASONING_FIELDS) else REASONING_FIELDS
    return [*chat[:-1], {key: value for key, value in chat[-1].items() if key not in replaced} | reply]


class _HarmonyParser(ResponseParser):
    """gpt-oss writes a turn as several messages, each with a header that names its channel and its recipient."""

    def opening(self, chat: list[Message], prompt: str) -> str:
        return prompt.rpartition("<|start|>assistant")[2]

    def parse(self, turn: str, tools: Tools | None = None) -> Message:
        thinking, content, calls = list[str](), list[str](), list[Message]()
        for piece in re.split(r"<\|(?:end|call|return)\|>", turn):
            header, has_body, body = piece.partition("<|message|>")
            if not has_body:  # a header that was cut off, or an answer under a constraint, which has none
                header, body = (piece, "") if piece.startswith(("<|", " to=")) else ("", piece)
            if recipient := re.search(r"\bto=([^\s<]+)", header):
                with suppress(ValueError, RecursionError):
                    calls.append(tool_call(recipient[1].removeprefix("functions."), json.loads(body)))
                    continue
            if body:
                (thinking if "<|channel|>analysis" in header else content).append(body)
        if calls and thinking:  # the template refuses a call that comes with both
            thinking, content = thinking + content, []
        return _message("\n\n".join(content), thinking="\n\n".join(thinking), tool_calls=calls)


class _TransformersParser(ResponseParser):
    def __init__(self, chat_template: str, response_template: dict[str, Any]) -> None:
        from transformers.utils.chat_parsing import parse_response
        from transformers.utils.chat_parsing.response_templates import load_response_template

        self._parse, self._template = parse_response, load_response_template(response_template)

    def opening(self, chat: list[Message], prompt: str) -> str:
        return str(self._template.truncate_past_last_anchor(prompt))

    def parse(self, turn: str, tools: Tools | None = None) -> Message:
        try:
            return {"role": "assistant", "content": "", **self._parse(turn, self._template, prefix="")}
        except (ValueError, RecursionError):
            return _message(turn)


def _message(content: str, **parts: Any) -> Message:
    """Templates test whether a key is there, so an empty part is left out."""
    return {"role": "assistant", "content": content, **{name: part for name, part in parts.items() if part}}
