"""The columns that a rollout's return annotation stands for, and the check of what it returns against them."""

import collections.abc
import dataclasses
import enum
import json
import numbers
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, Union

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from tokenmill.errors import InvalidJob
from tokenmill.inputs.columns import holds_json, json_field

OWN_COLUMNS = {
    "row": pa.int64(),
    "sample": pa.int32(),
    "finish_reason": pa.string(),
    "error_code": pa.string(),
    "error": pa.string(),
    "num_calls": pa.int32(),
    "num_prompt_tokens": pa.int64(),
    "num_output_tokens": pa.int64(),
}
"""What every line of a rollout's results has, besides the record and the input's columns."""

_LISTS = (list, collections.abc.Sequence)
_SCALARS: dict[type, tuple[pa.DataType, Any]] = {
    str: (pa.string(), str),
    bytes: (pa.binary(), bytes),
    bool: (pa.bool_(), bool | np.bool_),
    int: (pa.int64(), numbers.Integral),
    float: (pa.float64(), numbers.Real),
}


class WrongRecord(Exception):
    """A value is not what its annotation says."""


class _Form(NamedTuple):
    """How values of one annotation are stored."""

    arrow_type: pa.DataType
    convert: Callable[[Any, str], Any]
    """Takes a value, and its name for a `WrongRecord`."""


class RecordType:
    """From an annotation such as `Solved`, `Solved | None` or `list[Solved]`."""

    def __init__(self, annotation: Any) -> None:
        options = [_item_of(option) or option for option in _options(annotation) if option is not type(None)]
        if len(set(options)) != 1 or not _is_record(kind := options[0]) or not _fields(kind):
            raise InvalidJob(
                "rollout: the return annotation gives the output's columns. It should be a TypedDict, a dataclass or "
                f"a pydantic model with some fields, or a list of one, with `| None` if you like; not {annotation}"
            )
        if taken := sorted(_fields(kind).keys() & OWN_COLUMNS.keys()):
            raise InvalidJob(f"rollout: rename {kind.__name__}.{taken[0]}, as the results have such a column already")
        hints = _fields(kind)
        forms = {name: _form_of(hint, (kind,)) for name, hint in hints.items()}
        self.schema = pa.schema(
            pa.field(name, form.arrow_type) if form else json_field(name) for name, form in forms.items()
        )
        self._name = kind.__name__
        self._convert = _record_form(
            kind, {name: forms[name] or _json_form(hint) for name, hint in hints.items()}
        ).convert

    def records(self, returned: Any) -> list[dict[str, Any]]:
        """As values that Arrow takes. Raises `WrongRecord`."""
        values = [] if returned is None else returned if isinstance(returned, list) else [returned]
        return [self._convert(value, self._name) for value in values]


def as_batch(records: list[dict[str, Any]], schema: pa.Schema) -> pa.RecordBatch:
    stored = pa.schema(field.with_type(pa.string()) if holds_json(field) else field for field in schema)
    return pa.RecordBatch.from_pylist(records, stored).cast(schema)


def as_plain(value: Any) -> Any:
    """The `default` of `json.dumps`, for records and for the arrays and numbers of NumPy, torch and Arrow."""
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, pa.Scalar):
        return value.as_py()
    if hasattr(value, "tolist"):
        return value.tolist()
    if _is_record(type(value)):
        return {name: getattr(value, name) for name in _fields(type(value))}
    raise TypeError(f"JSON holds text, numbers, lists and mappings, and no {type(value).__name__}")


def _form_of(annotation: Any, enclosing: tuple[type, ...]) -> _Form | None:
    """None where Arrow has no one type for it, as for `dict` and `int | str`. Such a column holds JSON."""
    options = _options(annotation)
    if len(options) == 2 and type(None) in options:
        form = _form_of(next(option for option in options if option is not type(None)), enclosing)
        return form and _Form(form.arrow_type, lambda value, name: None if value is None else form.convert(value, name))
    if typing.get_origin(annotation) is Literal:
        return _choice_form(typing.get_args(annotation))
    if item := _item_of(annotation):
        items = _form_of(item, enclosing)
        return items and _list_form(items, item)
    if annotation in list(_SCALARS):
        return _scalar_form(annotation)
    if isinstance(annotation, enum.EnumMeta):
        return _choice_form(tuple(member.value for member in typing.cast(type[enum.Enum], annotation)))
    if _is_record(annotation) and annotation not in enclosing:
        forms = {name: _form_of(hint, (*enclosing, annotation)) for name, hint in _fields(annotation).items()}
        known = {name: form for name, form in forms.items() if form}
        return _record_form(annotation, known) if known and len(known) == len(forms) else None
    return None


def _scalar_form(kind: type) -> _Form:
    arrow_type, accepted = _SCALARS[kind]

    def convert(value: Any, name: str) -> Any:
        if not isinstance(value, accepted):
            raise WrongRecord(f"{name} should be {kind.__name__}, not {value!r:.60}")
        if kind is int and not -(2**63) <= value < 2**63:
            raise WrongRecord(f"{name} does not fit into 64 bits")
        try:
            return value.encode() if kind is str else kind(value)
        except UnicodeEncodeError:
            raise WrongRecord(f"{name} holds half of a surrogate pair") from None

    return _Form(arrow_type, convert)


def _choice_form(choices: tuple[Any, ...]) -> _Form | None:
    kinds = set(map(type, choices))
    if len(kinds) != 1 or not kinds <= _SCALARS.keys():
        return None
    scalar = _scalar_form(*kinds)

    def convert(value: Any, name: str) -> Any:
        value = value.value if isinstance(value, enum.Enum) else value
        if value not in choices:
            raise WrongRecord(f"{name} should be one of {', '.join(map(repr, choices))}, not {value!r:.60}")
        return scalar.convert(value, name)

    return _Form(scalar.arrow_type, convert)


def _list_form(items: _Form, kind: Any) -> _Form:
    def convert(value: Any, name: str) -> list[Any]:
        if not isinstance(value, list | tuple | np.ndarray):
            raise WrongRecord(f"{name} should be a list, not {value!r:.60}")
        if kind in (int, float) and set(map(type, value)) == {kind} and max(map(abs, value)) < 2**63:
            return list(value)  # token ids and log-probabilities, ten times as fast
        name = f"an item of {name}"
        return [items.convert(item, name) for item in value]

    return _Form(pa.list_(items.arrow_type), convert)


def _record_form(kind: type, forms: dict[str, _Form]) -> _Form:
    optional = getattr(kind, "__optional_keys__", ())

    def convert(value: Any, name: str) -> dict[str, Any]:
        if type(value) is not dict and isinstance(value, dict if issubclass(kind, dict) else kind):
            value = dict(value) if isinstance(value, dict) else {key: getattr(value, key) for key in forms}
        if not isinstance(value, Mapping):
            raise WrongRecord(f"expected a {kind.__name__}, not {value!r:.60}")
        if unknown := [key for key in value if key not in forms]:
            raise WrongRecord(f"{name} has no field {unknown[0]!r:.60}")
        if missing := [key for key in forms if key not in value and key not in optional]:
            raise WrongRecord(f"{name}.{missing[0]} is missing")
        return {key: forms[key].convert(item, f"{name}.{key}") for key, item in value.items()}

    return _Form(pa.struct({name: form.arrow_type for name, form in forms.items()}), convert)


def _json_form(annotation: Any) -> _Form:
    """Only the outermost list or dict is checked."""
    outermost = typing.get_origin(annotation) or annotation

    def convert(value: Any, name: str) -> bytes | None:
        if outermost in (list, dict) and not isinstance(value, outermost):
            raise WrongRecord(f"{name} should be a {outermost.__name__}, not {value!r:.60}")
        try:
            return None if value is None else json.dumps(value, ensure_ascii=False, default=as_plain).encode()
        except (TypeError, ValueError) as error:
            raise WrongRecord(f"{name}: {error}") from None

    return _Form(pa.string(), convert)


def _options(annotation: Any) -> tuple[Any, ...]:
    return typing.get_args(annotation) if typing.get_origin(annotation) in (Union, types.UnionType) else (annotation,)


def _item_of(annotation: Any) -> Any:
    """None unless it is a list of something."""
    return next(iter(typing.get_args(annotation)), None) if typing.get_origin(annotation) in _LISTS else None


def _is_record(kind: Any) -> bool:
    if not isinstance(kind, type) or typing.get_origin(kind):
        return False
    return hasattr(kind, "__optional_keys__") or dataclasses.is_dataclass(kind) or issubclass(kind, BaseModel)


def _fields(kind: type) -> dict[str, Any]:
    if issubclass(kind, BaseModel):
        return {name: field.annotation for name, field in kind.model_fields.items()}
    hints = typing.get_type_hints(kind)
    return (
        {each.name: hints[each.name] for each in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else hints
    )
