"""Finds a job's model, fetching it from the hub if need be."""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from tokenmill.errors import InvalidJob
from tokenmill.job.engine import Engine


class ModelFiles(BaseModel):
    """A model on the local file system."""

    model_config = ConfigDict(frozen=True)

    folder: Path
    hub_commit: str | None = None
    config: dict[str, Any]
    tokenizer_folder: Path | None
    eos_ids: tuple[int, ...]

    @property
    def is_tensorrt(self) -> bool:
        """Whether TensorRT-LLM's tools wrote the folder: an engine, of any age, or a converted checkpoint."""
        return not self.config.keys().isdisjoint({"build_config", "builder_config", "mapping"})


def locate_model(engine: Engine) -> ModelFiles:
    folder = Path(engine.model)
    if not folder.is_dir():
        from huggingface_hub import snapshot_download

        folder = Path(snapshot_download(engine.model, allow_patterns=["*.json", "*.safetensors", "*.jinja"]))
    if not (folder / "config.json").is_file():
        raise InvalidJob(f"engine.model: {folder} has no config.json")
    config = json.loads((folder / "config.json").read_bytes())
    generation = folder / "generation_config.json"
    eos = (json.loads(generation.read_bytes()) if generation.is_file() else config).get("eos_token_id")
    return ModelFiles(
        folder=folder,
        config=config,
        tokenizer_folder=folder if (folder / "tokenizer.json").is_file() else None,
        eos_ids=engine.eos_ids or (() if eos is None else [eos] if isinstance(eos, int) else eos),
    )
