"""Builds a `Job` from a file or a mapping, the files that it extends, and `--set` overrides."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import ValidationError

from tokenmill.errors import InvalidJob
from tokenmill.job.diagnostics import describe_mistakes, locate
from tokenmill.job.document import Document, Key, Origin, parse, read_file, to_yaml, typed
from tokenmill.job.io import is_url
from tokenmill.job.spec import SECTIONS, Job, RowSettings

MAX_EXTENDED_FILES = 100

_Settings = TypeVar("_Settings", bound=RowSettings)
_HUB_IDS_OR_FOLDERS: set[Key] = {("engine", name) for name in ("model", "adapter", "medusa_heads", "tokenizer")}
_REPLACED_WHOLE: set[Key] = {("sampling", "json_schema")}
_TEXTS: set[Key] = {("sampling", "stop"), ("input", "template")}
_LINE_BREAK = re.compile(r"\\n(?![a-z])")  # but not LaTeX's \newline
_JINJA = re.compile(r"\{[{%][^{]*?[%}]\}")
_VARIABLE = re.compile(r"^\$|/\$(\w+|\{\w+\})(?=/|$)")


def load_job(source: Path | str | Mapping[str, Any], overrides: Sequence[str] = ()) -> Job:
    """Relative paths in a mapping or an override start from the working directory."""
    return _validate(_merged(source, overrides), Job)


def load_row_settings(settings: Mapping[str, Any]) -> RowSettings:
    return _validate(_merged(settings, ()), RowSettings)


def dump_job(job: Job) -> str:
    """YAML that loads back to an equal job, from any folder."""
    values = job.model_dump(mode="json")
    if "max_tokens" not in job.sampling.model_fields_set:
        del values["sampling"]["max_tokens"]  # said outright, it would overrule a benchmark file's own lengths
    if job.sampling.from_model and "repetition_penalty" not in job.sampling.model_fields_set:
        del values["sampling"]["repetition_penalty"]  # and this the model's
    return to_yaml(values)


def _merged(source: Path | str | Mapping[str, Any], overrides: Sequence[str]) -> Document:
    if isinstance(source, Mapping):
        top = Document(_copy(source), {(): Origin("the job", Path.cwd())})
    else:
        top = read_file(Path(source))
    job = Document({}, {(): top.origin(())})
    for layer in _layers([top, *map(_parse_override, overrides)]):
        _refuse_verbatim_line_breaks(layer)
        _resolve_paths(layer)
        _merge(job.values, layer.values, ())
        job.origins |= {key: origin for key, origin in layer.origins.items() if key}
    return job


def _copy(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _copy(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_copy(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _parse_override(override: str) -> Document:
    dotted, equals, text = override.partition("=")
    names = dotted.strip().split(".", 2 if dotted.startswith("tune.grid.") else -1)  # a grid's keys hold dots
    if not equals or not all(names):
        raise InvalidJob(f"--set {override}: expected KEY=VALUE, as in sampling.max_tokens=64")
    if text.startswith(("[", "{", '"', "'")) and not text.startswith(("{{", "{%")):
        parsed = parse(text, f"--set {dotted}", Path.cwd())
    else:
        parsed = Document(typed(text), {(): Origin("--set", Path.cwd(), text, is_verbatim=True)})
    origins: dict[Key, Origin] = {tuple(names[:length]): Origin("--set", Path.cwd()) for length in range(len(names))}
    origins |= {(*names, *key): replace(said, place="--set") for key, said in parsed.origins.items()}
    value = parsed.values
    for name in reversed(names):
        value = {name: value}
    return Document(value, origins)


def _layers(documents: list[Document]) -> list[Document]:
    """The documents and all that they extend, each after those that it overrules."""
    layers: list[Document] = []
    num_files = 0

    def visit(document: Document, chain: tuple[Path, ...]) -> None:
        nonlocal num_files
        document.values = {} if document.values is None else document.values
        if not isinstance(document.values, dict):
            raise InvalidJob(f"{document.origin(()).place}: expected settings such as input:, output: and engine:")
        bases, origin = document.values.pop("extends", None) or [], document.origin(("extends",))
        for base in bases if isinstance(bases, list) else [bases]:
            path = Path(_absolute(str(base), origin, ("extends",)))
            if not os.path.isfile(path):
                raise InvalidJob(f"{origin.place}: extends: there is no file {path}")
            if path in chain:
                raise InvalidJob(f"{origin.place}: extends: {path} extends itself")
            if (num_files := num_files + 1) > MAX_EXTENDED_FILES:
                raise InvalidJob(f"{origin.place}: extends: more than {MAX_EXTENDED_FILES} files in all")
            visit(read_file(path), (*chain, path))
        layers.append(document)

    for document in documents:
        visit(document, ())
    return layers


def _settings_of_type(kind: type) -> set[Key]:
    def mentions(annotation: Any) -> bool:
        return annotation is kind or any(map(mentions, get_args(annotation)))

    return {
        (section, name)
        for section, model in SECTIONS.items()
        for name, field in model.model_fields.items()
        if mentions(field.annotation)
    }


def _refuse_verbatim_line_breaks(layer: Document) -> None:
    """A stop that never matches, or a stray backslash in every prompt, would go unnoticed."""
    for key, origin in layer.origins.items():
        if key[:2] in _TEXTS and origin.is_verbatim and _LINE_BREAK.search(_JINJA.sub("", origin.text)):
            raise InvalidJob(
                f"{origin.place}: {key[0]}.{key[1]}: \\n is a line break only in double quotes. "
                'Write "\\n" for one, or "\\\\n" for a backslash and an n'
            )


def _resolve_paths(layer: Document) -> None:
    def resolve(value: Any, key: Key) -> Any:
        if isinstance(value, list):
            return [resolve(item, (*key, index)) for index, item in enumerate(value)]
        origin = layer.origin(key)
        text = origin.text if isinstance(value, int | float) else value
        if not isinstance(text, str) or not text or is_url(text):
            return value
        path = _absolute(text, origin, key)
        is_hub_id = key in _HUB_IDS_OR_FOLDERS and not text.startswith((".", "~")) and not os.path.exists(path)
        return text if is_hub_id else path

    for section, name in {("input", "path"), *_HUB_IDS_OR_FOLDERS, *_settings_of_type(Path)}:
        if isinstance(settings := layer.values.get(section), dict) and name in settings:
            settings[name] = resolve(settings[name], (section, name))
    if isinstance(rollout := layer.values.get("rollout"), str) and ".py:" in rollout:
        layer.values["rollout"] = resolve(rollout, ("rollout",))


def _absolute(text: str, origin: Origin, key: Key) -> str:
    if (variable := _VARIABLE.search(text)) and not os.path.exists(origin.folder / text[: variable.end()]):
        dotted = ".".join(name for name in key if isinstance(name, str))
        raise InvalidJob(f"{origin.place}: {dotted}: variables are not expanded here; let the shell do it, in --set")
    if "\0" in text:
        raise InvalidJob(f"{origin.place}: a path cannot hold a null character")
    return os.path.normpath(origin.folder / os.path.expanduser(text))


def _merge(base: dict[str, Any], layer: dict[str, Any], key: Key) -> None:
    """Mappings merge, a null setting goes back to its default, and anything else replaces what was there."""
    settings = SECTIONS[str(key[0])].model_fields if len(key) == 1 and key[0] in SECTIONS else {}
    for name, value in layer.items():
        if value is None and not key and name in SECTIONS:
            continue
        if value is None and name in (settings if key else Job.model_fields):
            base.pop(name, None)
        elif isinstance(value, dict) and (*key, name) not in _REPLACED_WHOLE:
            if not isinstance(base.get(name), dict):
                base[name] = {}
            _merge(base[name], value, (*key, name))
        else:
            base[name] = value


def _validate(job: Document, model: type[_Settings]) -> _Settings:
    for section, name in (_settings_of_type(int) | _settings_of_type(float)) - _settings_of_type(bool):
        if isinstance(settings := job.values.get(section), dict) and isinstance(settings.get(name), bool):
            settings[name] = str(settings[name]).lower()  # pydantic would take `top_logprobs: true` for 1
    values = {name: {} for name in SECTIONS if Job.model_fields[name].is_required()} | job.values
    while True:
        try:
            return model.model_validate(values)
        except ValidationError as error:
            mistakes = error.errors()
        # `choices: [1, 2.0, true]` and `revision: 0123` mean the text as it was typed.
        restored = [_restore_text(job, mistake["loc"]) for mistake in mistakes if mistake["type"] == "string_type"]
        if not any(restored):
            raise InvalidJob(describe_mistakes(mistakes, job))


def _restore_text(job: Document, location: Key) -> bool:
    key = locate(location, job.values)
    if not key or key not in job.origins or not job.origins[key].text:
        return False
    holder = job.values
    for name in key[:-1]:
        holder = holder[name]
    if isinstance(holder[key[-1]], str | list | dict):
        return False
    holder[key[-1]] = job.origins[key].text
    return True
