"""Finds the Arrow type that gives a text file's values back exactly, where there is one."""

import re
from collections import defaultdict
from itertools import chain
from typing import Any

import pyarrow as pa

from tokenmill.inputs.columns import HAS_INTEGERS, HAS_NULL_MEMBERS, json_field

WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,17}")
"""Text that an integer would print as, so nothing is lost by reading it as one."""

_MAX_MEMBERS = 256  # a record with more is a dictionary in disguise
_MAX_DEPTH = 16
_SCALARS = [
    (set(), pa.null()),
    ({"boolean"}, pa.bool_()),
    ({"text"}, pa.string()),
    ({"integer", "long integer"}, pa.int64()),
    ({"fraction", "whole float"}, pa.float64()),
]


class JsonShape:
    """What the values at one place in the records have been so far. It looks at a whole column at a time, for speed."""

    def __init__(self, depth: int = 0) -> None:
        self._kinds: set[str | tuple[str, ...]] = set()  # a record's kind is its keys, in order
        self._inner: dict[str | None, JsonShape] = defaultdict(lambda: JsonShape(depth + 1))  # None: a list's items
        self._has_null, self._is_too_deep = False, depth > _MAX_DEPTH

    def add(self, values: list[Any]) -> None:
        if self._type() is None and not self._is_integers_and_fractions():
            return
        types = set(map(type, values))
        self._has_null |= type(None) in types
        for each in types - {type(None)}:
            alike: list[Any] = values if len(types) == 1 else [value for value in values if type(value) is each]
            self._kinds |= _kinds_of(each, alike)
            if each is list and self._kinds == {"list"}:
                self._inner[None].add(list(chain.from_iterable(alike)))
            elif each is dict and self._kinds == {tuple(alike[0])}:
                for key in alike[0]:
                    self._inner[key].add([record[key] for record in alike])

    def field(self, name: str) -> pa.Field:
        if self._is_integers_and_fractions():  # as JavaScript and Go write every column of floats
            return pa.field(name, pa.float64(), metadata=HAS_INTEGERS)
        if (kind := self._type()) is None:
            return json_field(name)
        return pa.field(name, kind, metadata=HAS_NULL_MEMBERS if self._has_null_member() else None)

    def _is_integers_and_fractions(self) -> bool:
        return self._kinds == {"integer", "fraction"}

    def _type(self) -> pa.DataType | None:
        inner = {key: shape._type() for key, shape in self._inner.items()}
        if self._is_too_deep or None in inner.values():
            return None
        if inner and len(self._kinds) == 1:
            return pa.list_(inner[None]) if None in inner else pa.struct(inner)
        return next((kind for kinds, kind in _SCALARS if self._kinds <= kinds), None)

    def _has_null_member(self) -> bool:
        return any((key is not None and each._has_null) or each._has_null_member() for key, each in self._inner.items())


class CellShape:
    """Whether a table's column has been whole numbers so far, or text."""

    def __init__(self) -> None:
        self._type = pa.null()

    def add(self, cells: list[Any]) -> None:
        if self._type != pa.string() and (filled := list(filter(None, cells))):
            self._type = pa.int64() if all(map(WHOLE_NUMBER.fullmatch, filled)) else pa.string()

    def field(self, name: str) -> pa.Field:
        return pa.field(name, self._type)


def _kinds_of(python_type: type, values: list[Any]) -> set[str | tuple[str, ...]]:
    if python_type is str:
        return {"text" if _is_unicode(values) else "other"}
    if python_type is int:
        size = max(max(values), -min(values))
        return {"integer" if size <= 2**53 else "long integer" if size < 2**63 else "other"}
    if python_type is float:
        return {"whole float" if is_whole else "fraction" for is_whole in set(map(float.is_integer, values))}
    if python_type is dict:
        keys, *others = set(map(tuple, values))
        return {keys if not others and len(keys) <= _MAX_MEMBERS and _is_unicode(keys) else "other"}
    return {"list" if python_type is list else "boolean"}


def _is_unicode(texts: list[str] | tuple[str, ...]) -> bool:
    """JSON can spell half of a surrogate pair, which Arrow's strings cannot hold."""
    try:
        "".join(texts).encode()
    except UnicodeEncodeError:
        return False
    return True
