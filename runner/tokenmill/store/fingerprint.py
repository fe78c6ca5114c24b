"""All that a job's results depend on, by name, so that a refusal to resume can say what changed."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa

from tokenmill.checkpoint import adapter
from tokenmill.checkpoint.generation import model_sampling
from tokenmill.executors.protocol import Setup
from tokenmill.inputs.columns import describe_type
from tokenmill.inputs.dataset import Dataset
from tokenmill.inputs.layout import Layout
from tokenmill.job.section import Effect, Section
from tokenmill.job.spec import Job
from tokenmill.store.bounds import Bounds, BoundsChange
from tokenmill.store.files import TrackedFile
from tokenmill.store.mends import mends
from tokenmill.store.redact import redact

# Of each of these, the first kind that is present is the one that gets loaded.
_WEIGHTS = (["*.engine"], ["*.safetensors"], ["*.bin"])
_VOCABULARIES = (["tokenizer.json"], ["*.model", "*.tiktoken", "vocab.*", "merges.txt"])
_MODEL_SETTINGS = ["config.json", "*quant*.json", "*.index.json"]
_TOKENIZER_SETTINGS = [
    *("tokenizer_config.json", "special_tokens_map.json"),
    *("chat_template.*", "additional_chat_templates/*.jinja"),
]
_LONGEST_VALUE = 200


@dataclass(frozen=True)
class Fingerprint:
    settings: dict[str, str]
    """A change of any of these would change any row."""
    bounds: Bounds
    input_files: list[TrackedFile] = field(default_factory=list)
    model_files: list[TrackedFile] = field(default_factory=list)
    optional: frozenset[str] = frozenset()
    """The settings that a manifest from an earlier release may lack, such as those that are at their defaults."""
    mends: dict[str, str] = field(default_factory=dict)
    row_options: frozenset[str] = frozenset()
    """The sampling options that come from the input."""

    @property
    def files(self) -> list[TrackedFile]:
        return self.model_files + self.input_files

    def bounds_since(self, earlier: Bounds, job: Job) -> BoundsChange:
        return BoundsChange(earlier, self.bounds, job, self.row_options)


def job_fingerprint(
    job: Job,
    setup: Setup,
    dtype: str,
    bounds: Bounds,
    dataset: Dataset,
    schema: pa.Schema,
    code: Mapping[str, str] | None = None,
) -> Fingerprint:
    """Reads no file. `code` is the digest of each module of the user's that shapes the results."""
    declared = list(_declared_settings(job))
    settings = {name: _describe(value) for name, value, _ in declared}
    options = redact(job.engine.model_dump(mode="json")["options"])
    settings |= {f"engine.options.{name}": _describe(value) for name, value in options.items()}
    settings |= {
        "engine.backend": setup.engine.backend,
        "engine.dtype": dtype,
        "engine.eos_ids": _describe(sorted(setup.model.eos_ids)),
        **({"engine.revision": setup.model.hub_commit} if setup.model.hub_commit else {}),
        **({"the model's sampling": _describe(model_sampling(setup.model))} if job.sampling.from_model else {}),
        "output columns": ", ".join(schema.names),
        **_column_roles(dataset.layout),
        **{f"the digest of {name}": digest for name, digest in (code or {}).items()},
    }
    if dataset.layout.kind == "openai":
        del settings["sampling.columns"]  # they are those that its lines have, and further lines may have others
    quoting = dataset.quoting
    return Fingerprint(
        settings=settings,
        bounds=bounds,
        input_files=[
            TrackedFile(file.name, file.path, stamp, file.open, file.stamp, rows, quoting.get(file.path))
            for file, stamp, rows in zip(dataset.files, dataset.stamps, dataset.rows_of_files(), strict=True)
        ],
        model_files=model_files(setup),
        optional=frozenset(
            {"engine.dtype", "input prompt types", *(name for name, _, is_set in declared if not is_set)}
        ),
        mends=mends(job, setup.model, dataset, schema),
        row_options=frozenset(dataset.layout.option_columns),
    )


def model_files(setup: Setup) -> list[TrackedFile]:
    """All files but the input that results depend on. A model from the hub is known by its commit instead."""
    model, paths = setup.model, dict[str, Path]()
    if not model.hub_commit:
        found = _matching(model.folder, _MODEL_SETTINGS + (["*.py"] if setup.engine.trust_remote_code else []))
        found += [] if setup.engine.weights == "random" else _first_kind(model.folder, _WEIGHTS)
        paths |= {f"model file {path.name}": path for path in found}
    if folder := model.adapter_folder:
        paths |= {f"adapter file {name}": folder / name for name in (adapter.CONFIG_FILE, adapter.WEIGHTS_FILE)}
    if folder := model.tokenizer_folder:
        found = _first_kind(folder, _VOCABULARIES) + _matching(folder, _TOKENIZER_SETTINGS)
        paths |= {f"tokenizer file {path.relative_to(folder)}": path for path in found}
    return [TrackedFile.local(name, path) for name, path in paths.items()]


def _declared_settings(section: Section, prefix: str = "") -> Iterator[tuple[str, Any, bool]]:
    """The name and value of each, and whether it is at other than its default."""
    for name, value in section.model_dump(mode="json").items():
        if section.effect_of(name) is not Effect.VALUE:
            continue
        if isinstance(inner := getattr(section, name), Section) and not prefix:
            yield from _declared_settings(inner, f"{name}.")
        else:
            yield prefix + name, value, section.uses(name)


def _column_roles(layout: Layout) -> dict[str, str]:
    """With their types, as a new file can widen one, and a template prints 3.0 otherwise than 3."""

    def typed(names: Sequence[str]) -> str:
        return ", ".join(f"{name}: {describe_type(layout.schema.field(name))}" for name in names)

    def paired(columns: dict[str, str]) -> str:
        return ", ".join(f"{option}={name}" for option, name in sorted(columns.items()))

    texts = [*layout.prompt_columns.values(), *layout.chat_columns.values()] if layout.is_text else []
    texts += [layout.answer_column] if layout.answer_column else []
    return {
        "input prompt": ", ".join(layout.prompt_columns),
        "input prompt types": typed(texts),
        "input option columns": paired(layout.option_columns),
        **({"input chat option columns": paired(layout.chat_columns)} if layout.chat_columns else {}),
        "input carried columns": typed(layout.carried),
    }


def _first_kind(folder: Path, kinds: Sequence[list[str]]) -> list[Path]:
    return next(filter(None, (_matching(folder, patterns) for patterns in kinds)), [])


def _matching(folder: Path, patterns: Sequence[str]) -> list[Path]:
    return sorted(path for pattern in patterns for path in folder.glob(pattern) if path.is_file())


def _describe(value: Any) -> str:
    text = json.dumps(value, sort_keys=True)
    if len(text) <= _LONGEST_VALUE:
        return text
    return f"{text[:60]}... ({hashlib.sha256(text.encode()).hexdigest()[:20]})"
