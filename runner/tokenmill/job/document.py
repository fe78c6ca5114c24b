"""Reads YAML as people type it, and remembers where each value was said."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from tokenmill.errors import InvalidJob

MAX_FILE_BYTES = 2**20
MAX_VALUES = 100_000

Key = tuple[str | int, ...]

_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_INTEGER = re.compile(r"[-+]?[0-9]{1,100}")
_FLOAT = re.compile(r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?")
_HASHES = re.compile(" +##")
_UNTYPED = "untyped"


@dataclass(frozen=True)
class Origin:
    """Where a value was said."""

    place: str
    folder: Path
    """What a relative path in it starts from."""
    text: str = ""
    """The value as it was typed, for a setting that turns out to want a string."""
    is_verbatim: bool = False
    """It was typed bare or in single quotes, where a backslash is no escape."""


@dataclass
class Document:
    values: Any = None
    origins: dict[Key, Origin] = field(default_factory=dict)

    def origin(self, key: Key) -> Origin:
        """That of the value, or else of the nearest thing that holds it."""
        return self.origins[key] if key in self.origins else self.origin(key[:-1])


class _Loader(yaml.BaseLoader):
    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        return _UNTYPED


def read_file(path: Path) -> Document:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InvalidJob(f"{path}: {error.strerror}") from None
    if len(content) > MAX_FILE_BYTES:
        raise InvalidJob(f"{path}: a job file may be {MAX_FILE_BYTES // 2**20} MiB at most")
    return parse(content, str(path), path.resolve().parent)


def parse(content: bytes | str, name: str, folder: Path) -> Document:
    """Scalars follow YAML 1.2, so `1e-5` is a number, while `no` and `4:00:00` are strings."""
    document = Document(origins={(): Origin(name, folder)})
    num_values = 0

    def place(node: yaml.Node) -> str:
        return f"{name}, line {node.start_mark.line + 1}"

    def build(node: yaml.Node, key: Key, said_at: yaml.Node) -> Any:
        nonlocal num_values
        if (num_values := num_values + 1) > MAX_VALUES:
            raise InvalidJob(f"{name}: more than {MAX_VALUES:,} values once its aliases are expanded")
        is_text = node.tag == "tag:yaml.org,2002:str"
        if node.tag != _UNTYPED and not is_text:
            raise InvalidJob(f"{place(node)}: the tag {node.tag} is not supported; quote a value that starts with !")
        if isinstance(node, yaml.ScalarNode):
            if _is_lost_to_a_comment(node):
                raise InvalidJob(f"{place(node)}: # starts a comment: quote a value that starts with it")
            document.origins[key] = Origin(place(said_at), folder, node.value, node.style in (None, "'"))
            return node.value if node.style or is_text else typed(node.value)
        if key:
            document.origins[key] = Origin(place(said_at), folder)
        if isinstance(node, yaml.SequenceNode):
            return [build(item, (*key, index), item) for index, item in enumerate(node.value)]
        merged: dict[str, Any] = {}
        mapping: dict[str, Any] = {}
        for label, value in sorted(node.value, key=lambda pair: pair[0].value != "<<"):
            if not isinstance(label, yaml.ScalarNode):
                raise InvalidJob(f"{place(label)}: quote a value that starts with {{ or [ but is meant as text")
            if label.value in mapping:
                first = document.origins[(*key, label.value)].place.rpartition(", ")[2]
                raise InvalidJob(f"{place(label)}: duplicate key {label.value} (first on {first})")
            if label.value != "<<":
                mapping[label.value] = build(value, (*key, label.value), label)
                continue
            for source in reversed(value.value) if isinstance(value, yaml.SequenceNode) else [value]:
                if not isinstance(source, yaml.MappingNode):
                    raise InvalidJob(f"{place(label)}: << takes a mapping or a list of them")
                merged |= build(source, key, said_at)
        return merged | mapping

    try:
        root = yaml.compose(content, _Loader)
        document.values = None if root is None else build(root, (), root)
    except yaml.MarkedYAMLError as error:
        raise InvalidJob(f"{name}, {_explain(error)}") from None
    except yaml.reader.ReaderError as error:
        raise InvalidJob(f"{name}: not UTF-8 text ({error.reason} at position {error.position})") from None
    except RecursionError:
        raise InvalidJob(f"{name}: nested too deeply, or an alias holds itself") from None
    return document


def _is_lost_to_a_comment(node: yaml.ScalarNode) -> bool:
    """As in `stop: ###`."""
    mark = node.end_mark
    return not (node.value or node.style) and bool(_HASHES.match(mark.buffer or "", mark.pointer or 0))


def typed(text: str) -> Any:
    """What an unquoted scalar stands for."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _FLOAT.fullmatch(text) else text


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        style = '"' if typed(text) != text or not text.isprintable() or "\\n" in text else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


def to_yaml(values: Any) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)


def _explain(error: yaml.MarkedYAMLError) -> str:
    mark, problem = error.problem_mark or error.context_mark, error.problem or ""
    assert mark is not None
    if "'\\t'" in problem:
        problem = "YAML does not allow a tab here: use spaces"
    elif mark.buffer and "\xa0" in "".join(mark.buffer.splitlines()[max(0, mark.line - 1) : mark.line + 1]):
        problem += ": there is a no-break space on this line or the one before; retype it as a plain space"
    elif problem.startswith("mapping values"):
        problem += ": check the indentation, and quote a value that holds ': '"
    elif "unknown escape" in problem:
        problem += ": put text with backslashes, such as a regex, in single quotes"
    elif error.context == "while scanning an alias":
        problem = "quote a value that starts with *"
    elif error.context and error.context_mark:
        problem = f"{error.context} from line {error.context_mark.line + 1}, {problem}"
    return f"line {mark.line + 1}: {problem}"
