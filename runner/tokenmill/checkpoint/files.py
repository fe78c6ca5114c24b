"""A model's files, once they are on this machine."""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from tokenmill.errors import InvalidJob


class ModelFiles(BaseModel):
    """A model on the local file system."""

    model_config = ConfigDict(frozen=True)

    folder: Path
    hub_commit: str | None = None
    config: dict[str, Any]
    tokenizer_folder: Path | None
    eos_ids: tuple[int, ...]
    trust_remote_code: bool = False
    adapter_folder: Path | None = None
    medusa_folder: Path | None = None

    @property
    def is_tensorrt(self) -> bool:
        """Whether TensorRT-LLM's tools wrote the folder: an engine, of any age, or a converted checkpoint."""
        return not self.config.keys().isdisjoint({"build_config", "builder_config", "mapping"})


def read_json(path: Path) -> dict[str, Any]:
    """A file that is not there is empty."""
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise InvalidJob(f"{path} cannot be read as JSON: {error}") from None
    if not isinstance(content, dict):
        raise InvalidJob(f"{path} should hold a JSON object")
    return content
