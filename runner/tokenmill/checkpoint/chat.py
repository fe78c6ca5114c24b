"""Renders a model's chat template as transformers does. Importing transformers 4 would import torch."""

import json
from collections.abc import Callable
from datetime import datetime
from functools import partial
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from tokenmill.checkpoint.marks import MarkedChat
from tokenmill.checkpoint.messages import (
    REASONING_FIELDS,
    BadChat,
    Message,
    parts_of,
    standard_messages,
    string_arguments,
    with_arguments,
    with_joined_parts,
    with_parsed_arguments,
    with_reasoning_aliases,
)
from tokenmill.checkpoint.metered import MeteredEnvironment
from tokenmill.errors import InvalidJob
from tokenmill.job.diagnostics import did_you_mean

Render = Callable[[list[Message]], str]

_ANSWER_STARTS = "\ue000answer starts\ue000"
_SOME_ARGUMENTS = '{"some":"arguments"}'
_MOST_OUTLINES = 1024


class _GenerationBlock(Extension):
    """`{% generation %}` marks the assistant's text for trainers, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class ChatTemplate:
    """`sources` has the model's `default` template, and its `tool_use` one if chats with tools have their own."""

    def __init__(self, sources: dict[str, str], special_tokens: dict[str, str]) -> None:
        sandbox = MeteredEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationBlock])
        sandbox.filters["tojson"] = _to_json
        try:
            trees = [sandbox.parse(source) for source in sources.values()]
            self._templates = {name: sandbox.from_string(source) for name, source in sources.items()}
        except jinja2.TemplateSyntaxError as error:
            raise InvalidJob(f"the model's chat template, line {error.lineno}: {error.message}") from None
        helpers = {"raise_exception": _refuse, "strftime_now": datetime.now().strftime}
        for template in self._templates.values():
            # A plain dict, as Jinja copies its own chain of them slowly, and for every row.
            template.globals = {**sandbox.globals, "tools": None, "documents": None, **helpers, **special_tokens}
        self.variables = {node.name for tree in trees for node in tree.find_all(nodes.Name)} - {"messages"}
        self._literals = [node.value for tree in trees for node in tree.find_all(nodes.Const)]
        self._whole_outlines: set[tuple[Any, ...]] = set()

    def check_options(self, options: dict[str, Any]) -> None:
        """Jinja would pass over a misspelt variable, and take the word `no` for true."""
        for name, value in options.items():
            if name not in self.variables and (name, value) != ("tools", None):
                hint = did_you_mean(name, self.variables)
                raise InvalidJob(f"input.chat_options: the model's chat template has no variable {name}.{hint}")
            if self.would_misread(value):
                raise InvalidJob(f"input.chat_options.{name}: write true or false, not {value}")

    def would_misread(self, value: Any) -> bool:
        return isinstance(value, str) and value.lower() in ("yes", "no", "on", "off") and value not in self._literals

    def render(self, chat: list[Any], generate: bool, variables: dict[str, Any]) -> str:
        """Up to where the answer starts: a new assistant turn, or the end of the text of a last one."""
        messages = list(map(with_reasoning_aliases, standard_messages(chat)))
        render = partial(self._render, generate=generate, variables=variables)
        if any(map(string_arguments, messages)) and not _prints_string_arguments(render, messages):
            messages = list(map(with_parsed_arguments, messages))
        if any(isinstance(each.get("content"), list) for each in messages) and not _reads_parts(render, messages):
            messages = list(map(with_joined_parts, messages))
        text = render(messages)
        # A plain chat with the roles of one that came through whole needs no second rendering.
        outline = _outline(messages, text)
        if outline not in self._whole_outlines:
            _refuse_dropped_text(render, messages)
            if outline and len(self._whole_outlines) < _MOST_OUTLINES:
                self._whole_outlines.add(outline)
        return text

    def _render(self, messages: list[Message], generate: bool, variables: dict[str, Any]) -> str:
        name = "tool_use" if variables.get("tools") is not None and "tool_use" in self._templates else "default"
        template, is_answered = self._templates[name], messages[-1]["role"] == "assistant"
        variables = {"add_generation_prompt": not is_answered, **variables}
        if not (generate and is_answered):
            return template.render(variables, messages=messages)
        # The space after the mark shows whether the template strips a message's trailing spaces.
        marked = [*messages[:-1], _with_ending(messages[-1], f"{_ANSWER_STARTS} ")]
        text, mark, rest = template.render(variables, messages=marked).rpartition(_ANSWER_STARTS)
        if not mark:
            raise BadChat("the chat template drops the last message, so that cannot be continued")
        return text if rest.startswith(" ") else text.rstrip()


def _with_ending(message: Message, ending: str) -> Message:
    if isinstance(message.get("content"), str):
        return message | {"content": message["content"] + ending}
    if (parts := parts_of(message)) and isinstance(parts[-1].get("text"), str):
        return message | {"content": [*parts[:-1], parts[-1] | {"text": parts[-1]["text"] + ending}]}
    if "content" not in message and isinstance(reasoning := message.get("reasoning_content"), str):
        return message | {field: reasoning + ending for field in REASONING_FIELDS if field in message}
    raise BadChat("the last message is the assistant's, but has no text to continue")


def _attempt(render: Render, messages: list[Message], **options: Any) -> str:
    """Nothing, where the template fails."""
    try:
        return partial(render, **options)(messages)
    except Exception:  # a template can raise whatever Python can
        return ""


def _prints_string_arguments(render: Render, messages: list[Message]) -> bool:
    """Most templates expect a record, and would encode JSON text a second time."""
    plain = [each | {"content": "..."} if parts_of(each) else each for each in messages]
    probe = [with_arguments(each, lambda text: _SOME_ARGUMENTS) for each in plain]
    return _SOME_ARGUMENTS in _attempt(render, probe, generate=False)


def _reads_parts(render: Render, messages: list[Message]) -> bool:
    """Many templates expect a string, and would fail on a list of parts, drop it, or print it as Python does."""
    marked = MarkedChat(messages)
    text = _attempt(render, marked.messages)
    is_lost = any(piece.name == "content" and parts_of(messages[piece.message]) for piece in marked.missing_from(text))
    is_empty = any(each.get("content") == [] for each in messages)
    return bool(text) and not (is_lost or is_empty or marked.has_whole_parts(text))


def _outline(messages: list[Message], text: str) -> tuple[Any, ...] | None:
    """The roles of a chat that is nothing but strings, if all of them are in the text."""
    position = 0
    for message in messages:
        if len(message) > 2 or not isinstance(content := message.get("content"), str):
            return None
        if (position := text.find(content.strip(), position)) < 0:
            return None
    return tuple((message["role"], not message["content"].strip()) for message in messages)


def _refuse_dropped_text(render: Render, messages: list[Message]) -> None:
    marked = MarkedChat(messages)
    if not (text := _attempt(render, marked.messages)):
        return
    for piece in marked.missing_from(text):
        role = messages[piece.message]["role"]
        # What shows only while its turn is the latest is reasoning, such as gpt-oss's words beside a tool call.
        if role == "assistant" and piece.message < len(messages) - 1:
            until_then = _attempt(render, marked.messages[: piece.message + 1], generate=False)
            if piece not in marked.missing_from(until_then):
                continue
        raise BadChat(f"the chat template would drop the {piece.name} of message {piece.message}, whose role is {role}")


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Jinja's own filter escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
