"""Brings the columns of files from different tools to one schema."""

import json
from collections.abc import Iterable
from functools import partial
from typing import Any

import pyarrow as pa

# A column whose values share no Arrow type holds each as JSON text, and says so in its field's metadata.
_JSON = {b"tokenmill.encoding": b"json"}


def json_field(name: str) -> pa.Field:
    return pa.field(name, pa.string(), metadata=_JSON)


def holds_json(field: pa.Field) -> bool:
    return bool(field.metadata == _JSON)


def plain_field(field: pa.Field) -> pa.Field:
    return json_field(field.name) if holds_json(field) else pa.field(field.name, plain_type(field.type))


def plain_type(kind: pa.DataType, keep_dictionaries: bool = False) -> pa.DataType:
    """The one spelling of a type that every kernel and every reader of Parquet knows."""
    types, plain = pa.types, partial(plain_type, keep_dictionaries=keep_dictionaries)
    if isinstance(kind, pa.BaseExtensionType):
        return plain(kind.storage_type)
    if types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, plain(kind.value_type)) if keep_dictionaries else plain(kind.value_type)
    if types.is_large_string(kind) or types.is_string_view(kind):
        return pa.string()
    if types.is_large_binary(kind) or types.is_binary_view(kind):
        return pa.binary()
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        return pa.list_(plain(kind.value_type))
    if types.is_struct(kind):
        return pa.struct({field.name: plain(field.type) for field in kind})
    return kind


def common_field(first: pa.Field, second: pa.Field) -> pa.Field | None:
    """The field that can hold the values of both, if there is one."""
    if first.equals(second, check_metadata=True) or pa.types.is_null(second.type):
        return first
    if pa.types.is_null(first.type):
        return second
    if holds_json(first) or holds_json(second):
        return None
    try:
        return pa.unify_schemas([pa.schema([first]), pa.schema([second])], promote_options="permissive").field(0)
    except pa.ArrowException:
        return None


def conform(batch: pa.RecordBatch, fields: Iterable[pa.Field], constants: dict[str, str | None]) -> list[pa.Array]:
    """The batch's values for each field. One that it lacks is filled with its constant, or else with nulls."""
    present = dict(zip(batch.schema.names, batch.columns, strict=True))
    arrays = []
    for field in fields:
        if (array := present.get(field.name)) is not None:
            # In two steps, as Arrow cannot decode a dictionary of string views, which is what Polars writes.
            arrays.append(array.cast(plain_type(array.type, keep_dictionaries=True)).cast(field.type))
        elif constants.get(field.name) is not None:
            arrays.append(pa.repeat(constants[field.name], len(batch)).cast(field.type))
        else:
            arrays.append(pa.nulls(len(batch), field.type))
    return arrays


def python_values(table: pa.Table, name: str) -> list[Any]:
    """A column as the objects that were written, without the null members that Arrow gives records to align them."""
    field, values = table.field(name), table[name].to_pylist()
    if holds_json(field):
        return [None if value is None else json.loads(value) for value in values]
    return [_without_nulls(value) for value in values] if "struct<" in str(field.type) else list(values)


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
