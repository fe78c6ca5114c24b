"""Brings the columns of files from different tools to one schema, and gives their values back as they were written."""

import json
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

# What a field's metadata says of values that came from JSON, where the Arrow type alone would change them.
HAS_INTEGERS = {b"tokenmill.json": b"whole numbers are integers"}
HAS_NULL_MEMBERS = {b"tokenmill.json": b"null members were written"}

_JSON = pa.json_()
_encode_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=str).encode


def json_field(name: str) -> pa.Field:
    """A column whose values no other Arrow type would give back unchanged."""
    return pa.field(name, _JSON)


def holds_json(field: pa.Field) -> bool:
    return isinstance(field.type, pa.JsonType)


def json_array(values: Iterable[Any]) -> pa.Array:
    # Half of a surrogate pair has no UTF-8, and is written as JSON's escape for it.
    texts = [None if value is None else _encode_json(value).encode(errors="backslashreplace") for value in values]
    return pa.array(texts, pa.binary()).view(pa.string()).cast(_JSON)


def plain_field(field: pa.Field) -> pa.Field:
    return pa.field(field.name, plain_type(field.type), metadata=_mark(field))


def describe_type(field: pa.Field) -> str:
    return f"{field.type} with integers" if _is_marked(field, HAS_INTEGERS) else str(field.type)


def _mark(field: pa.Field) -> dict[bytes, bytes] | None:
    return next((mark for mark in (HAS_INTEGERS, HAS_NULL_MEMBERS) if _is_marked(field, mark)), None)


def _is_marked(field: pa.Field, mark: dict[bytes, bytes]) -> bool:
    return bool(field.metadata and field.metadata.items() >= mark.items())


def plain_type(kind: pa.DataType, keep_dictionaries: bool = False) -> pa.DataType:
    """The one spelling of a type that every kernel and every reader of Parquet knows."""
    types, plain = pa.types, partial(plain_type, keep_dictionaries=keep_dictionaries)
    if isinstance(kind, pa.BaseExtensionType):
        return _JSON if isinstance(kind, pa.JsonType) else plain(kind.storage_type)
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
    if any(field.metadata or _has_type(field.type, _JSON) for field in (first, second)):
        return json_field(first.name)
    try:
        return pa.unify_schemas([pa.schema([first]), pa.schema([second])], promote_options="permissive").field(0)
    except pa.ArrowException:
        return None


def conform(batch: pa.RecordBatch, schema: pa.Schema, constants: dict[str, str | None]) -> dict[str, pa.Array]:
    """The batch's values for each field. One that it lacks is filled with its constant, or else with nulls."""
    present = dict(zip(batch.schema.names, batch.columns, strict=True))
    arrays = {}
    for field in schema:
        if (array := present.get(field.name)) is None:
            constant = constants.get(field.name)
            array = pa.nulls(len(batch), field.type) if constant is None else pa.repeat(constant, len(batch))
        if holds_json(field) and not isinstance(array.type, pa.JsonType):
            array = json_array(python_values(batch, field.name) if field.name in present else array.to_pylist())
        # In two steps, as Arrow cannot decode a dictionary of string views, which is what Polars writes.
        arrays[field.name] = cast(cast(array, plain_type(array.type, keep_dictionaries=True)), field.type)
    return arrays


def cast(array: pa.Array | pa.ChunkedArray, kind: pa.DataType) -> Any:
    """Arrow's own cast corrupts lists that hold its null type, such as messages whose `name` is null in every row."""
    if array.type == kind:
        return array
    if _has_type(kind, pa.null()) and _has_type(array.type, pa.null()):
        return pa.array(array.to_pylist(), kind)
    return array.cast(kind)


def split_path(path: str, columns: Iterable[str]) -> tuple[str, list[str]]:
    """The column that a name such as `body.messages` starts with, and the keys after it. A column's own name wins."""
    column = max((name for name in columns if f"{path}.".startswith(f"{name}.")), key=len, default=path)
    return column, path[len(column) :].split(".")[1:]


def find_field(schema: pa.Schema, path: str) -> pa.Field | None:
    """The column, or the member of its records, that a dotted path names. Within JSON, any member may be there."""
    column, keys = split_path(path, schema.names)
    if column not in schema.names:
        return None
    kind = schema.field(column).type
    for key in keys:
        if pa.types.is_struct(kind) and kind.get_field_index(key) >= 0:
            kind = kind.field(key).type
        elif kind != _JSON:
            return None
    return schema.field(column).with_name(path).with_type(kind)


def select_paths(columns: dict[str, pa.Array], paths: Iterable[str]) -> list[pa.Array]:
    """The values of fields that `find_field` found."""
    arrays, decoded = [], dict[tuple[str, ...], list[Any]]()
    for path in paths:
        column, keys = split_path(path, columns)
        array, reached = columns[column], [column]
        while keys and array.type != _JSON:
            reached.append(keys.pop(0))
            array = pc.struct_field(array, reached[-1:])
        if keys:
            if (values := decoded.get(tuple(reached))) is None:
                values = decoded[tuple(reached)] = list(map(_decode_json, array.to_pylist()))
            for key in keys:
                values = [value.get(key) if isinstance(value, dict) else None for value in values]
            array = json_array(values)
        arrays.append(array)
    return arrays


def python_values(table: pa.Table | pa.RecordBatch, name: str, *, keep_nulls: bool = False) -> list[Any]:
    """A column as the objects that were written.

    Arrow gives all records of a column the same members by adding nulls. Those are left out, and a map is a record.
    With `keep_nulls`, both stay as the file has them.
    """
    field, values = table.field(name), table[name].to_pylist()
    if _is_marked(field, HAS_INTEGERS):
        return [int(value) if value is not None and value.is_integer() else value for value in values]
    decode = _decoder(field.type, keep_nulls or _is_marked(field, HAS_NULL_MEMBERS))
    return list(map(decode, values) if decode else values)


def python_rows(table: pa.Table | pa.RecordBatch, *, keep_nulls: bool = False) -> list[dict[str, Any]]:
    names = table.schema.names
    columns = [python_values(table, name, keep_nulls=keep_nulls) for name in names]
    return [dict(zip(names, values, strict=True)) for values in zip(*columns, strict=True)]


def _decoder(kind: pa.DataType, keep_nulls: bool) -> Callable[[Any], Any] | None:
    """None where Arrow's own Python values are right."""
    if isinstance(kind, pa.JsonType):
        return _decode_json
    if pa.types.is_struct(kind):
        members = {member.name: _decoder(member.type, keep_nulls) for member in kind}
        return None if keep_nulls and not any(members.values()) else partial(_decode_record, members, keep_nulls)
    if pa.types.is_map(kind) and pa.types.is_string(kind.key_type) and not keep_nulls:  # Arrow gives pairs
        value_of = _decoder(kind.item_type, keep_nulls) or (lambda value: value)
        return lambda pairs: None if pairs is None else {key: value_of(value) for key, value in pairs}
    if hasattr(kind, "value_type") and (decode := _decoder(kind.value_type, keep_nulls)):
        return decode if pa.types.is_dictionary(kind) else lambda items: items and list(map(decode, items))
    return None


def _decode_record(members: dict[str, Any], keep_nulls: bool, record: dict[str, Any] | None) -> Any:
    return record and {
        key: members[key](value) if members[key] else value
        for key, value in record.items()
        if keep_nulls or value is not None
    }


def _decode_json(text: str | None) -> Any:
    """Nothing makes a writer of Parquet put valid JSON there. Anything else is its own text, as in `datasets`."""
    try:
        return text and json.loads(text)
    except (ValueError, RecursionError):
        return text


def _has_type(kind: pa.DataType, part: pa.DataType) -> bool:
    return kind == part or any(_has_type(kind.field(index).type, part) for index in range(kind.num_fields))
