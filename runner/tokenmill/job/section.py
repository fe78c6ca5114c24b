"""What all sections of a job file have in common."""

from typing import Annotated, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict

Item = TypeVar("Item")

OneOrMore = Annotated[
    tuple[Item, ...], BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
]


class Section(BaseModel):
    """Immutable, closed to unknown keys, and documented by the docstring under each field."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)
