"""All that a job's results depend on, by name, so that a refusal to resume can say what changed."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from tokenmill.executors.protocol import Setup
from tokenmill.job.section import Effect
from tokenmill.job.spec import SECTIONS, Job
from tokenmill.store.digest import sampled_digest
from tokenmill.store.redact import redact

Fingerprint = dict[str, str]

# Of each of these, the first kind that is present is the one that gets loaded.
_WEIGHTS = (["*.engine"], ["*.safetensors"], ["*.bin"])
_VOCABULARIES = (["tokenizer.json"], ["*.model", "*.tiktoken", "vocab.*", "merges.txt"])
_MODEL_SETTINGS = ["config.json", "*quant*.json", "*.index.json"]
_TOKENIZER_SETTINGS = ["tokenizer_config.json", "special_tokens_map.json", "chat_template.*"]
_LONGEST_VALUE = 200
_CHANGES_NAMED = 8


def job_fingerprint(job: Job, setup: Setup, dtype: str, dataset: Mapping[str, str], schema: pa.Schema) -> Fingerprint:
    fingerprint = {
        f"{section}.{name}": _describe(value)
        for section, model in SECTIONS.items()
        if Job.effect_of(section) is Effect.VALUE
        for name, value in getattr(job, section).model_dump(mode="json").items()
        if model.effect_of(name) is Effect.VALUE
    }
    options = redact(job.engine.model_dump(mode="json")["options"])
    fingerprint |= {f"engine.options.{name}": _describe(value) for name, value in options.items()}
    fingerprint |= {
        "engine.backend": setup.engine.backend,
        "engine.dtype": setup.engine.dtype if setup.model.is_tensorrt else dtype,  # an engine's files fix it
        "engine.eos_ids": _describe(sorted(setup.model.eos_ids)),
        "output columns": ", ".join(schema.names),
    }
    fingerprint |= {f"input {name}": value for name, value in dataset.items()}
    return fingerprint | _model_files(setup) | _tokenizer_files(setup.model.tokenizer_folder)


def digest_of(fingerprint: Fingerprint) -> str:
    return _digest(json.dumps(fingerprint, sort_keys=True).encode())


def describe_changes(old: Fingerprint, new: Fingerprint) -> list[str]:
    changes = []
    for name in old | new:
        if old.get(name) == new.get(name):
            continue
        if name not in old or name not in new:
            changes.append(f"{name} is {'new' if name in new else 'gone'}")
        elif " file " in name:
            changes.append(f"{name} has changed")
        else:
            changes.append(f"{name} was {old[name]} and is now {new[name]}")
    unnamed = len(changes) - _CHANGES_NAMED
    return changes if unnamed <= 1 else [*changes[:_CHANGES_NAMED], f"and {unnamed:,} more changes"]


def _model_files(setup: Setup) -> Fingerprint:
    if setup.model.hub_commit:
        return {"engine.revision": setup.model.hub_commit}
    folder = setup.model.folder
    files = _matching(folder, _MODEL_SETTINGS + (["*.py"] if setup.engine.trust_remote_code else []))
    if setup.engine.weights != "random":
        files += _first_kind(folder, _WEIGHTS)
    return {f"model file {path.name}": _digest_weights(path) for path in files}


def _digest_weights(path: Path) -> str:
    with path.open("rb") as file:
        return sampled_digest(file)


def _tokenizer_files(folder: Path | None) -> Fingerprint:
    files = _first_kind(folder, _VOCABULARIES) + _matching(folder, _TOKENIZER_SETTINGS) if folder else []
    return {f"tokenizer file {path.name}": _digest(path.read_bytes()) for path in files}


def _first_kind(folder: Path, kinds: Sequence[list[str]]) -> list[Path]:
    return next(filter(None, (_matching(folder, patterns) for patterns in kinds)), [])


def _matching(folder: Path, patterns: Sequence[str]) -> list[Path]:
    return sorted(path for pattern in patterns for path in folder.glob(pattern) if path.is_file())


def _describe(value: Any) -> str:
    text = json.dumps(value, sort_keys=True)
    return text if len(text) <= _LONGEST_VALUE else f"{text[:60]}... ({_digest(text.encode())})"


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:20]
