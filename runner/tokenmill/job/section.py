"""What all sections of a job file have in common."""

import ast
import inspect
import itertools
from collections.abc import Iterator
from enum import Enum, auto
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, GetJsonSchemaHandler

Item = TypeVar("Item")


class _AlsoOneItem:
    def __get_pydantic_json_schema__(self, schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        several = handler(schema)
        return {"anyOf": [several["items"], several]}


OneOrMore = Annotated[
    tuple[Item, ...],
    BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value]),
    _AlsoOneItem(),
]


class Effect(Enum):
    """How a setting bears on the results. A field that states none has `VALUE`, so a new one is safe from the start."""

    VALUE = auto()
    """Another value gives other results."""
    RESOLVED = auto()
    """What it resolves to counts, so that a moved model or a spelt-out default is no change."""
    BOUND = auto()
    """It bears only on the rows that reach it. `store.bounds` must know how to find them."""
    CACHE = auto()
    """It sizes the KV cache, and so bears only on the rows that fill it."""
    NONE = auto()
    """It may change between the attempts of a job."""


class Only:
    """The backends that honour a setting. Our others refuse a job that sets it."""

    def __init__(self, *backends: str) -> None:
        self.backends = backends

    def __get_pydantic_json_schema__(self, schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        return handler(schema) | {"backends": list(self.backends)}


def _field_docstrings(section: type) -> Iterator[tuple[str, str]]:
    (definition,) = ast.parse(inspect.getsource(section)).body
    for neighbours in itertools.pairwise(ast.iter_child_nodes(definition)):
        match neighbours:
            case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(docstring))):
                yield name, inspect.cleandoc(docstring)


class Section(BaseModel):
    """Immutable, closed to unknown keys, and documented by the docstring under each field.

    A field states its `Effect` and its backends in its annotation: `Annotated[int, Effect.NONE, Only("builtin")]`.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        """Pydantic's `use_attribute_docstrings` would parse our source at the start of every process."""
        described = handler(schema)
        fields = handler.resolve_ref_schema(described)["properties"]
        for owner in reversed(cls.__mro__[: cls.__mro__.index(Section)]):
            for name, docstring in _field_docstrings(owner):
                fields[name]["description"] = docstring
        return described

    @classmethod
    def effect_of(cls, name: str) -> Effect:
        return next((mark for mark in cls.model_fields[name].metadata if isinstance(mark, Effect)), Effect.VALUE)

    @classmethod
    def backends_of(cls, name: str) -> tuple[str, ...] | None:
        """None where every backend honours the setting."""
        return next((mark.backends for mark in cls.model_fields[name].metadata if isinstance(mark, Only)), None)

    def uses(self, name: str) -> bool:
        """Whether the setting is at other than its default."""
        return bool(getattr(self, name) != type(self).model_fields[name].get_default(call_default_factory=True))
