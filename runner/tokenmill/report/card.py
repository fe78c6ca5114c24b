"""README.md: the dataset card, by which `datasets` and the Hugging Face Hub find the results in an output folder.

A card gets published, so it holds no path and nothing of the cluster.
"""

import textwrap
from typing import Any

import yaml

from tokenmill.job.engine import Engine
from tokenmill.job.sampling import Sampling
from tokenmill.report.format import number
from tokenmill.stats.schema import Stats
from tokenmill.store.folder import CARD_MARK
from tokenmill.store.manifest import Manifest

_ENGINE_SETTINGS = ("revision", "quantization", "kv_dtype", "weights")


def render_card(manifest: Manifest, stats: Stats) -> str:
    header = {
        "tags": ["tokenmill", "synthetic"],
        "configs": [{"config_name": "default", "data_files": [{"split": "train", "path": "data/part-*.parquet"}]}],
    }
    counts = {
        "Input rows": f"{number(stats['rows'])} of {number(stats['total_rows'])}",
        "Lines": number(stats["samples"]),
        **{f"Lines with `finish_reason` `{name}`": number(count) for name, count in stats["finish_reasons"].items()},
        "Prompt tokens": number(stats["prompt_tokens"]),
        "Output tokens": number(stats["output_tokens"]),
    }
    return "\n\n".join(
        [
            f"---\n{_as_yaml(header)}---\n{CARD_MARK}",
            "# Results of a tokenmill job",
            "A language model made these results. There is a line for each `row` of the input and each `sample`, in "
            "the order in which they finished. Lines whose `finish_reason` is `error` or `dropped` hold no answer.",
            "\n".join(["| | Count |", "|---|---|", *(f"| {name} | {count} |" for name, count in counts.items())]),
            "## Model and settings",
            # Indented, as a stop string or a pattern could close a fence.
            textwrap.indent(_as_yaml(_settings(manifest)), "    "),
        ]
    )


def _settings(manifest: Manifest) -> dict[str, Any]:
    job = manifest.job
    changed = _changed(job["engine"], Engine(model="any"))
    engine = {
        **{name: manifest.public_name(name) for name in ("model", "adapter") if job["engine"].get(name)},
        "backend": manifest.backend,
        "dtype": manifest.settings.get("engine.dtype"),
        **{name: changed[name] for name in _ENGINE_SETTINGS if name in changed},
    }
    if answer := job["input"].get("answer"):
        return {"input": {"answer": answer}, "engine": engine}
    sampling = {name: job["sampling"][name] for name in ("max_tokens", "seed")} | _changed(job["sampling"], Sampling())
    return {"engine": engine, "sampling": sampling}


def _changed(settings: dict[str, Any], plain: Engine | Sampling) -> dict[str, Any]:
    defaults = plain.model_dump(mode="json")
    return {name: value for name, value in settings.items() if value != defaults.get(name)}


def _as_yaml(settings: dict[str, Any]) -> str:
    return yaml.safe_dump(settings, sort_keys=False)
