"""The ways in which models write a tool call. A reader raises `ValueError` for a call that is not well formed."""

import ast
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn

Tools = list[dict[str, Any]]


@dataclass(frozen=True)
class CallSyntax:
    telltale: str
    """A pattern that is found in the chat templates that write calls in this way."""
    start: str
    end: str
    read: Callable[[str, Tools], tuple[str, Any]]
    """The name and the arguments, from the text between `start` and `end`."""
    wrappers: tuple[str, ...] = ()
    """Marks around a run of calls."""

    def split(self, text: str, tools: Tools) -> tuple[str, list[dict[str, Any]]]:
        """The text without its calls, and the calls. One that is malformed or cut off stays in the text."""
        rest, *pieces = text.split(self.start)
        kept, calls = [rest], []
        for piece in pieces:
            body, end, after = piece.partition(self.end)
            try:
                if not end:
                    raise ValueError("the call is cut off")
                calls.append(tool_call(*self.read(body, tools)))
                kept.append(after)
            except (ValueError, RecursionError):
                kept.append(self.start + piece)
        if not calls:
            return text, []
        rest = "".join(kept)
        for wrapper in self.wrappers:
            rest = rest.replace(wrapper, "")
        return rest.strip(), calls


def tool_call(name: Any, arguments: Any) -> dict[str, Any]:
    """A call as chat templates take it."""
    if not (isinstance(name, str) and name and isinstance(arguments, dict)):
        raise ValueError("a call has a name and a mapping of arguments")
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    json.dumps(call, allow_nan=False, ensure_ascii=False).encode()  # Python reads NaN and half a surrogate pair
    return call


def _read_json(body: str, tools: Tools) -> tuple[str, Any]:
    """{"name": "f", "arguments": {"x": 1}}"""
    call = json.loads(body)
    if not isinstance(call, dict) or call.keys() - {"name", "arguments"}:
        _malformed()
    arguments = call.get("arguments", {})
    return call.get("name", ""), json.loads(arguments) if isinstance(arguments, str) else arguments


def _read_xml(body: str, tools: Tools) -> tuple[str, Any]:
    """<function=f><parameter=x>1</parameter></function>. Only the tool's schema tells 1 from "1"."""
    ((name, inner),) = _elements(body, "<function=", "</function>")
    functions = [_member(tool, "function") or tool for tool in tools]
    schema = next((each for each in functions if _member(each, "name") == name), None)
    arguments = {}
    for key, text in _elements(inner, "<parameter=", "</parameter>"):
        text = text.removeprefix("\n").removesuffix("\n")
        arguments[key] = _typed(text, _member(schema, "parameters", "properties", key))
    return name, arguments


def _typed(text: str, schema: Any) -> Any:
    choices = _member(schema, "anyOf") or _member(schema, "oneOf")
    types = str([_member(each, "type") for each in (choices if isinstance(choices, list) else [schema])])
    if "string" in types:
        return None if "null" in types and text in ("null", "None") else text
    with suppress(ValueError):
        return json.loads(text)
    with suppress(ValueError, SyntaxError, TypeError, MemoryError):  # the templates print True and None as Python does
        return json.loads(json.dumps(ast.literal_eval(text)))
    return text


def _member(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _read_deepseek(body: str, tools: Tools) -> tuple[str, Any]:
    """f<sep>{"x": 1}, or before V3.1 the word `function`, <sep>, f and the arguments in a fence."""
    name, _, arguments = body.partition("<｜tool▁sep｜>")
    if name == "function" and "\n```json" in arguments:
        name, _, arguments = arguments.partition("\n```json")
    return name.strip(), json.loads(arguments.rstrip().removesuffix("```"))


def _dsml(prefix: str, wrapper: str) -> CallSyntax:
    """name="f"><parameter name="x" string="false">1</parameter>, with a prefix in each tag that varies by release."""

    def read(body: str, tools: Tools) -> tuple[str, Any]:
        name, _, inner = body.partition('">')
        arguments = {}
        for attributes, text in _elements(inner, f"<{prefix}parameter ", f"</{prefix}parameter>"):
            found = re.fullmatch(r'name="([^"]*)" string="(true|false)"', attributes) or _malformed()
            arguments[found[1]] = text if found[2] == "true" else json.loads(text)
        return name, arguments

    wrappers = (f"<{prefix}{wrapper}>", f"</{prefix}{wrapper}>")
    return CallSyntax(prefix + wrapper, f'<{prefix}invoke name="', f"</{prefix}invoke>", read, wrappers)


def _read_gemma(body: str, tools: Tools) -> tuple[str, Any]:
    """call:f{x:1,y:<|"|>text<|"|>}: JSON, but for None, bare keys, and strings in which nothing is escaped."""
    name, brace, rest = body.removeprefix("call:").partition("{")
    pieces = (brace + rest).split('<|"|>')
    quoted = (re.sub(r'([{,])\s*([^\s"{}\[\],:]+)\s*:', r'\1"\2":', piece) for piece in pieces[0::2])
    pieces[0::2] = [re.sub(r"(?<=[:,\[])None\b", "null", piece) for piece in quoted]
    pieces[1::2] = map(json.dumps, pieces[1::2])
    return name, json.loads("".join(pieces))


def _elements(text: str, start: str, end: str) -> Iterator[tuple[str, str]]:
    """The rest of each opening tag, and the content after it, of elements with only spaces between them."""
    *elements, after = text.split(end)
    if after.strip():
        _malformed()
    for element in map(str.lstrip, elements):
        tag, bracket, content = element.partition(">")
        if not (tag.startswith(start) and bracket):
            _malformed()
        yield tag.removeprefix(start), content


def _malformed() -> NoReturn:
    raise ValueError("the call is malformed")


SYNTAXES = (
    CallSyntax("<function=", "<tool_call>", "</tool_call>", _read_xml),  # Qwen3-Coder, and from Qwen3.5 on
    CallSyntax(r'<tool_call>(\\n|\n)\{\\?"name', "<tool_call>", "</tool_call>", _read_json),  # Qwen2.5 and Qwen3
    CallSyntax(r"<\|tool_call>", "<|tool_call>", "<tool_call|>", _read_gemma),
    _dsml("｜DSML｜ ", "calls"),
    _dsml("｜DSML｜", "tool_calls"),
    _dsml("｜DSML｜", "function_calls"),
    CallSyntax(
        "<｜tool▁call▁begin｜>",
        "<｜tool▁call▁begin｜>",
        "<｜tool▁call▁end｜>",
        _read_deepseek,
        ("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"),
    ),
)
