"""Jinja for templates that come with a model or a job, and so are not trusted."""

from collections.abc import Sequence
from typing import Any

from jinja2.exceptions import SecurityError
from jinja2.sandbox import ImmutableSandboxedEnvironment

_MAX_REPEATED_ITEMS = 2**24
_MAX_POWER_BITS = 4096


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def __init__(self, **options: Any) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, **options)

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        for items, count in ((left, right), (right, left)):
            if isinstance(items, Sequence) and isinstance(count, int) and len(items) * count > _MAX_REPEATED_ITEMS:
                raise SecurityError("this repetition is too long")
        if operator == "**" and isinstance(left, int) and left.bit_length() * right > _MAX_POWER_BITS:
            raise SecurityError("this power is too large")
        return super().call_binop(context, operator, left, right)
