"""Renders a model's chat template as transformers does. Importing transformers 4 would import torch."""

import json
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from tokenmill.checkpoint.sandbox import Sandbox
from tokenmill.errors import InvalidJob
from tokenmill.job.diagnostics import did_you_mean

_ANSWER_STARTS = "\ue000answer starts\ue000"


class _GenerationBlock(Extension):
    """`{% generation %}` marks the assistant's text for trainers, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        sandbox = Sandbox(extensions=[loopcontrols, _GenerationBlock])
        sandbox.filters["tojson"] = _to_json
        try:
            self._tree = sandbox.parse(source)
            self._template = sandbox.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise InvalidJob(f"the model's chat template, line {error.lineno}: {error.message}") from None
        helpers = {"raise_exception": _refuse, "strftime_now": datetime.now().strftime}
        # A plain dict, as Jinja copies its own chain of them slowly, and for every row.
        self._template.globals = {**sandbox.globals, "tools": None, "documents": None, **helpers, **special_tokens}

    def check_options(self, options: dict[str, Any]) -> None:
        """Jinja would pass over a misspelt variable, and take the word `no` for true."""
        names = {node.name for node in self._tree.find_all(nodes.Name)} - {"messages"}
        literals = [node.value for node in self._tree.find_all(nodes.Const)]
        for name, value in options.items():
            if name not in names:
                hint = did_you_mean(name, names)
                raise InvalidJob(f"input.chat_options: the model's chat template has no variable {name}.{hint}")
            if str(value).lower() in ("yes", "no", "on", "off") and value not in literals:
                raise InvalidJob(f"input.chat_options.{name}: write true or false, not {value}")

    def render(self, messages: list[dict[str, Any]], generate: bool, variables: dict[str, Any]) -> str:
        """Up to where the answer starts: a new assistant turn, or the end of the text of a last one."""
        messages = list(map(_with_plain_content, messages))
        last = messages[-1]
        is_answered = last.get("role") == "assistant"
        variables = {"add_generation_prompt": not is_answered, **variables}
        if not (generate and is_answered):
            return self._template.render(variables, messages=messages)
        if not isinstance(last.get("content"), str):
            _refuse("the last message is the assistant's, but has no text to continue")
        # The space after the mark shows whether the template strips a message's trailing spaces.
        marked = [*messages[:-1], last | {"content": f"{last['content']}{_ANSWER_STARTS} "}]
        text, mark, rest = self._template.render(variables, messages=marked).rpartition(_ANSWER_STARTS)
        if not mark:
            _refuse("it drops the last message, so that cannot be continued")
        return text if rest.startswith(" ") else text.rstrip()


def _with_plain_content(message: dict[str, Any]) -> dict[str, Any]:
    """Given OpenAI's list of parts, many templates would print it as Python does."""
    parts = message.get("content")
    if not isinstance(parts, list):
        return message
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
        _refuse("a message holds a part that is not text")
    return message | {"content": "".join(part["text"] for part in parts)}


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Jinja's own filter escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
