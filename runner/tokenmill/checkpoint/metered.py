"""Jinja with a budget of time and size for each rendering, so that a runaway template costs only its own row.

A thread cannot be interrupted, so the template checks its budget itself: in each turn of a loop, and around each call,
filter and assignment. What could take gigabytes in a single step is sized before it runs.
"""

import functools
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import length_hint
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.runtime import Context, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

MAX_CPU_SECONDS = 1.0
MAX_CHARS = 2**27
_CHARS_PER_ITEM = 64
"""What an item of a list or a dictionary counts for, besides its own size."""
_MAX_NUMBER_BITS = 4096
_UNTIMED_SECONDS = 0.05
_FORMAT_WIDTH = re.compile(r"(?:%(?:\(\w*\))?[-+#_^ ]*|\{[^{}:]*:[^{}\d]*)(\d*)\.?(\d*)")
_WIDTH_FROM_ARGUMENT = re.compile(r"%[-+#\d. ]*\*|\{[^{}]*\{")


class _Budget(threading.local):
    """Of the rendering that this thread is in."""

    def __init__(self) -> None:
        self.renew()

    def renew(self) -> None:
        self.chars = MAX_CHARS
        self._look_at = time.monotonic() + _UNTIMED_SECONDS
        self._cpu_deadline: float | None = None

    def check_time(self) -> None:
        """CPU time, as a busy or suspended machine is no fault of the row's. Only slow rows pay for reading it."""
        if time.monotonic() < self._look_at:
            return
        self._look_at = time.monotonic() + _UNTIMED_SECONDS
        self._cpu_deadline = self._cpu_deadline or time.thread_time() + MAX_CPU_SECONDS
        if time.thread_time() > self._cpu_deadline:
            raise SecurityError(f"it runs for more than {MAX_CPU_SECONDS:g} s")

    def check_room(self, chars: int) -> None:
        if chars > self.chars:
            raise SecurityError(f"the text that it builds is too long, over {MAX_CHARS // 2**20} MiB")

    def check_value(self, value: Any) -> Any:
        """Sizes it as it would print, so a list counts as often as it is held."""
        chars, pending = 0, [value]
        while pending:
            if isinstance(item := pending.pop(), str | bytes):
                chars += len(item)
            elif isinstance(item, list | tuple | dict):
                chars += len(item) * _CHARS_PER_ITEM
                pending += item.values() if isinstance(item, dict) else item
            if chars > self.chars:
                self.check_room(chars)
        self.check_time()
        return value

    def charge(self, result: Any) -> Any:
        if isinstance(self.check_value(result), str):
            self.chars -= len(result)
        return result


_budget = _Budget()


def _widest(*arguments: Any) -> int:
    sizes = (len(each) if isinstance(each, str) else abs(each) for each in arguments if isinstance(each, str | int))
    return max(sizes, default=0)


def _formatted_size(pattern: Any, *values: Any) -> int:
    pattern = str(pattern)
    widths = sum(int(digits or 0) for field in _FORMAT_WIDTH.findall(pattern) for digits in field)
    return widths + (_widest(*values) if _WIDTH_FROM_ARGUMENT.search(pattern) else 0)


_GROWTH: dict[str, Callable[..., int]] = {
    **dict.fromkeys(("center", "ljust", "rjust", "zfill", "to_bytes"), lambda _, *rest: _widest(*rest)),
    **dict.fromkeys(("batch", "slice", "round", "tojson"), lambda _, *rest: _widest(*rest) * _CHARS_PER_ITEM),
    **dict.fromkeys(("format", "format_map"), _formatted_size),
    "indent": lambda text, *rest: (str(text).count("\n") + 1) * _widest(*rest),
    "expandtabs": lambda text, *rest: text.count("\t") * _widest(*rest),
    "replace": lambda text, old="", new="", *_: str(text).count(str(old)) * len(str(new)),
    "join": lambda one, other="", *_: length_hint(one) * length_hint(other),
}
"""By the name of a filter or a method: about how many characters it adds to its subject, given its arguments."""


def _metered(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    growth, num_hidden = _GROWTH.get(name), hasattr(function, "jinja_pass_arg")

    @functools.wraps(function)
    def metered(*args: Any, **kwargs: Any) -> Any:
        if growth:
            _budget.check_room(growth(*args[num_hidden:], *kwargs.values()))
        return _budget.charge(function(*args, **kwargs))

    return metered


def _timed(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _budget.check_time()
        yield item


class _AddChecks(NodeTransformer):
    """Loops and assignments have no hook in Jinja, so they are passed through filters."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        node.iter = _filtered(node.iter, "_timed")
        return self.generic_visit(node)

    def visit_Assign(self, node: nodes.Assign) -> nodes.Node:
        node.node = _filtered(node.node, "_sized")
        return self.generic_visit(node)


def _filtered(value: nodes.Node, name: str) -> nodes.Filter:
    return nodes.Filter(value, name, [], [], None, None, lineno=value.lineno, environment=value.environment)


class _MeteredTemplate(jinja2.Template):
    def new_context(self, *args: Any, **kwargs: Any) -> Context:
        """Each rendering begins here."""
        _budget.renew()
        return super().new_context(*args, **kwargs)


class MeteredEnvironment(ImmutableSandboxedEnvironment):
    """A rendering that overruns its budget raises `SecurityError`."""

    template_class = _MeteredTemplate
    intercepted_binops = frozenset({"*", "**", "%"})

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        del self.globals["lipsum"]
        self._metered_filters: dict[str, Callable[..., Any]] = {"_timed": _timed, "_sized": _budget.check_value}

    def from_string(self, source: str | nodes.Template, *args: Any, **kwargs: Any) -> jinja2.Template:
        for name, function in self.filters.items():  # here, to cover those that were added since __init__
            if function is not self._metered_filters.get(name):
                self._metered_filters[name] = _metered(name, function)
        self.filters.update(self._metered_filters)
        tree = _AddChecks().visit(self.parse(source) if isinstance(source, str) else source)
        _budget.renew()  # Jinja works out constant expressions as it compiles
        return super().from_string(tree, *args, **kwargs)

    @staticmethod
    def concat(pieces: Iterable[str]) -> str:
        kept, chars = [], 0
        for piece in pieces:
            if (chars := chars + len(piece)) > MAX_CHARS:
                _budget.check_room(chars)
            kept.append(piece)
        return "".join(kept)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(function, Macro):
            _budget.check_value(args)
        elif growth := _GROWTH.get(getattr(function, "__name__", "")):
            subject = getattr(function, "__wrapped__", function).__self__  # the sandbox wraps str.format
            _budget.check_room(growth(subject, *args, *kwargs.values()))
        return _budget.charge(super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > _MAX_NUMBER_BITS:
                raise SecurityError("this number is too large")
        elif operator == "%" and isinstance(left, str):
            _budget.check_room(_formatted_size(left, *(right if isinstance(right, tuple) else [right])))
        elif operator == "*":
            for items, count in ((left, right), (right, left)):
                if isinstance(items, Sequence) and isinstance(count, int):
                    _budget.check_room(len(items) * count * (1 if isinstance(items, str) else _CHARS_PER_ITEM))
        return _budget.charge(super().call_binop(context, operator, left, right))
