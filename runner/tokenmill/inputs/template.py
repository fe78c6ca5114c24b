"""`input.template`: sandboxed Jinja that makes a prompt from a row's columns.

It has Jinja's own syntax and whitespace rules. Values are data, not Python objects: they print as JSON, a null never
prints, and `record.items` is a key unless it is called.
"""

import json
from collections.abc import ItemsView, Iterator, KeysView, Sequence, ValuesView
from typing import Any

import jinja2
from jinja2 import meta, nodes

from tokenmill.checkpoint.metered import MeteredEnvironment
from tokenmill.errors import InvalidJob
from tokenmill.job.io import TemplateMessage

_NULL = "{0} is null or an empty cell. To allow that, write {0} | default('')"
_CALLED = "()"
_LAZY = (Iterator, KeysView, ValuesView, ItemsView)  # what filters and methods give in place of a list


class _Missing(jinja2.ChainableUndefined):
    """False in a test, `none`, and replaced by `default`, but never printed as "None" or as nothing."""

    __str__ = __iter__ = __len__ = jinja2.Undefined._fail_with_undefined_error
    __hash__ = jinja2.Undefined.__hash__

    def __bool__(self) -> bool:
        return False

    def __eq__(self, other: object) -> bool:
        return _is_none(other)


class _Null(_Missing):
    """Written as null, or as NaN. Unlike a key that is not there, it has a JSON form."""


class _Record(dict[Any, Any]):
    def __str__(self) -> str:
        return _to_json(self)


class _List(list[Any]):
    def __str__(self) -> str:
        return _to_json(self)


class _Environment(MeteredEnvironment):
    def __init__(self) -> None:
        super().__init__(undefined=_Missing, keep_trailing_newline=True, finalize=_printable)
        self.filters["tojson"], self.tests["none"] = _to_json, _is_none

    def getitem(self, owner: Any, key: Any) -> Any:
        if isinstance(owner, dict):
            return owner[key] if key in owner else _Missing(f"the record has no key {key}")
        return super().getitem(owner, key)

    def getattr(self, owner: Any, name: str) -> Any:
        if isinstance(owner, dict) and not name.endswith(_CALLED):
            return self.getitem(owner, name)
        return super().getattr(owner, name.removesuffix(_CALLED))

    def compile_tree(self, tree: nodes.Template) -> jinja2.Template:
        for call in tree.find_all(nodes.Call):
            if isinstance(call.node, nodes.Getattr):
                call.node.attr += _CALLED
        return self.from_string(tree)


class Template:
    def __init__(self, source: str | tuple[TemplateMessage, ...]) -> None:
        sandbox = _Environment()
        self._roles = None if isinstance(source, str) else [message.role for message in source]
        self._texts = texts = [source] if isinstance(source, str) else [message.content for message in source]
        try:
            trees = [sandbox.parse(text) for text in texts]
            self._parts = [sandbox.compile_tree(sandbox.parse(text)) for text in texts]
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
        values = {name: _as_data(value, name) for name, value in row.items()}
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


def _as_data(value: Any, name: str) -> Any:
    if isinstance(value, dict):
        return _Record({key: _as_data(item, f"{name}.{key}") for key, item in value.items()})
    if isinstance(value, list | tuple):
        return _List(_as_data(item, f"{name}[{index}]") for index, item in enumerate(value))
    if isinstance(value, bytes):  # as older writers of Parquet store text
        return value.decode()
    return _Null(_NULL.format(name)) if value is None or value != value else value


def _printable(value: Any) -> Any:
    if isinstance(value, str | jinja2.Undefined):
        return value
    if isinstance(value, (dict, list, tuple, *_LAZY)):
        return _to_json(value)
    if value is None or callable(value):
        raise jinja2.TemplateError("it prints " + ("a null" if value is None else "a function: add () to call it"))
    return value


def _is_none(value: Any) -> bool:
    return value is None or isinstance(value, _Missing)


def _to_json(value: Any, indent: int | None = None) -> str:
    """Jinja's own filter sorts keys, and escapes for HTML."""
    return json.dumps(value, indent=indent, ensure_ascii=False, default=_json_form)


def _json_form(value: Any) -> Any:
    if isinstance(value, _Null):
        return None
    return list(value) if isinstance(value, _LAZY) else str(value)
