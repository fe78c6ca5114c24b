"""Writes the job file's reference and its JSON Schema from the schema: `python -m tokenmill.job.reference docs`."""

import inspect
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokenmill.job.sampling import JOB_WIDE_OPTIONS
from tokenmill.job.spec import SECTIONS, Job

MARKER = "<!-- From here on, this page is written by `python -m tokenmill.job.reference docs`. -->"

Schema = dict[str, Any]

_TYPE_NAMES = {"boolean": "true or false", "object": "mapping"}
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
_COLUMN = {
    "type": "object",
    "properties": {"column": {"type": "string"}},
    "required": ["column"],
    "additionalProperties": False,
}


def json_schema() -> Schema:
    """For editors. Nothing is required in it, because a file may extend another or be a profile."""
    schema: Schema = json.loads(json.dumps(_schema()), object_hook=_for_editors)
    for name, option in schema["$defs"]["Sampling"]["properties"].items():
        if name not in JOB_WIDE_OPTIONS:
            notes = {key: option.pop(key) for key in ("title", "description", "default") if key in option}
            schema["$defs"]["Sampling"]["properties"][name] = {"anyOf": [option, _COLUMN], **notes}
    for section in (schema, *(schema["$defs"][model.__name__] for model in SECTIONS.values())):
        section.pop("required", None)
    for name in SECTIONS:
        schema["properties"][name].pop("default", None)
    extends = {
        "anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "string"}}],
        "description": "Files whose settings this one starts from. Later ones win, and this file wins over all.",
    }
    schema["properties"] = {"extends": extends, **schema["properties"]}
    title = {"title": "tokenmill job", "description": "A job, or a profile that jobs extend."}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, **title}


def reference() -> str:
    schema = _schema()
    top = {name: field for name, field in schema["properties"].items() if name not in SECTIONS}
    lines = ["", "## Top level", "", *_table({"properties": top})]
    for name, model in SECTIONS.items():
        lines += ["", f"## `{name}`", "", inspect.cleandoc(model.__doc__ or ""), ""]
        lines += _table(schema["$defs"][model.__name__])
    return "\n".join(lines) + "\n"


def generated_files(docs: Path) -> dict[Path, str]:
    page = docs / "job-file.md"
    introduction = page.read_text(encoding="utf-8").partition(MARKER)[0]
    return {
        page: f"{introduction}{MARKER}\n{reference()}",
        docs / "job.schema.json": json.dumps(json_schema(), indent=1, sort_keys=True) + "\n",
    }


def _schema() -> Schema:
    schema: Schema = json.loads(json.dumps(Job.model_json_schema()), object_hook=_with_backends_described)
    return schema


def _with_backends_described(field: Schema) -> Schema:
    if backends := field.pop("backends", None):
        field["description"] += f" Backends: {', '.join(f'`{backend}`' for backend in backends)}."
    return field


def _for_editors(field: Schema) -> Schema:
    """Where a string is wanted, the loader takes a number as it was typed."""
    field |= {
        key: float(field[key]) for key in _BOUNDS if isinstance(field.get(key), int) and field["type"] == "number"
    }
    is_free_text = field.get("type") == "string" and not field.keys() & {"enum", "const"}
    return field | {"type": ["string", "number"]} if is_free_text else field


def _table(section: Schema) -> Iterator[str]:
    yield "| Key | Type | Default | Meaning |"
    yield "|---|---|---|---|"
    for name, field in section["properties"].items():
        default = "required" if name in section.get("required", ()) else ""
        if field.get("default") not in (None, [], {}):
            default = f"`{json.dumps(field['default']).strip(chr(34))}`"
        meaning = " ".join(field.get("description", "").split()).replace("|", "\\|")
        yield f"| `{name}` | {_type_name(field)} | {default} | {meaning} |"


def _type_name(field: Schema) -> str:
    if "anyOf" in field:
        members = [member for member in field["anyOf"] if member.get("type") != "null"]
        if len(members) == 2 and members[1].get("items") == members[0]:
            return f"{_type_name(members[0])}, or a list"
        return " or ".join(dict.fromkeys(map(_type_name, members)))
    if "enum" in field or "const" in field:
        return ", ".join(f"`{choice}`" for choice in field.get("enum") or [field["const"]])
    kind = field.get("type", "object")
    if kind == "array":
        return "list"
    bounds = [f"{sign} {field[key]:g}" for key, sign in _BOUNDS.items() if abs(field.get(key, 2**31)) < 2**31]
    return f"{_TYPE_NAMES.get(kind, kind)} {', '.join(bounds)}".strip()


if __name__ == "__main__":
    for path, text in generated_files(Path(sys.argv[1])).items():
        path.write_text(text, encoding="utf-8")
