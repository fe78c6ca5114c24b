"""`input.template`: sandboxed Jinja that makes a prompt from a row's columns."""

from collections.abc import Sequence
from typing import Any

import jinja2
from jinja2 import meta, nodes

from tokenmill.checkpoint.sandbox import Sandbox
from tokenmill.errors import InvalidJob
from tokenmill.job.io import Message

_NULL = "{0} is null or an empty cell. To allow that, write {0} | default('')"


class _Null(jinja2.Undefined):
    """False in a test and replaced by `default`, but never printed as "None" or as nothing."""

    __str__ = __iter__ = __len__ = jinja2.Undefined._fail_with_undefined_error

    def __bool__(self) -> bool:
        return False


class Template:
    def __init__(self, source: str | tuple[Message, ...]) -> None:
        sandbox = Sandbox(undefined=_Null, keep_trailing_newline=True)
        self._roles = None if isinstance(source, str) else [message.role for message in source]
        self._texts = texts = [source] if isinstance(source, str) else [message.content for message in source]
        try:
            trees = [sandbox.parse(text) for text in texts]
            self._parts = [sandbox.from_string(text) for text in texts]
        except jinja2.TemplateSyntaxError as error:
            raise InvalidJob(f"input.template, line {error.lineno}: {error.message}") from None
        self._builtins = set(sandbox.globals)
        sandbox.globals = {}  # so that a column called `range` is seen
        free = set().union(*map(meta.find_undeclared_variables, trees))
        used = (node.name for tree in trees for node in tree.find_all(nodes.Name))
        self._variables = list(dict.fromkeys(name for name in used if name in free))

    def columns(self, available: Sequence[str]) -> list[str]:
        """The columns that it needs, in the order of their first use."""
        used = [name for name in self._variables if name in available or name not in self._builtins]
        for name in [] if used else available:
            if any(f"{{{name}}}" in text for text in self._texts):
                raise InvalidJob(f"input.template: every row would get the same prompt. Write {{{{ {name} }}}}")
        return used

    def render(self, row: dict[str, Any], max_chars: int) -> str | list[dict[str, str]]:
        """It stops soon after `max_chars`, with a prompt that is longer than that."""
        values = {name: _Null(_NULL.format(name)) if value is None else value for name, value in row.items()}
        texts = []
        for part in self._parts:
            pieces = []
            for piece in part.generate(values):
                pieces.append(piece)
                if (max_chars := max_chars - len(piece)) < 0:
                    break
            texts.append("".join(pieces))
        if self._roles is None:
            return texts[0]
        return [{"role": role, "content": text} for role, text in zip(self._roles, texts, strict=True)]


def variable_name(column: str) -> str:
    """What a template calls a column whose name is not a word: `Review text` is `Review_text`."""
    return "".join(character if character.isalnum() else "_" for character in column)
