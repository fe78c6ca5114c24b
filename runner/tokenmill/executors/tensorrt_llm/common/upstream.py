"""The installed TensorRT-LLM, known without importing it: the import is slow, and collective over the MPI world."""

import importlib
import importlib.util
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenmill.errors import InvalidJob

ENVIRONMENT = {
    "MPI4PY_LIBMPI": "libmpi.so.40",  # TensorRT-LLM is linked against Open MPI, so mpi4py must take that one too
    "TRTLLM_NO_USAGE_STATS": "1",  # from 1.3 it would report each run to NVIDIA
}


@dataclass(frozen=True)
class Installation:
    folder: Path
    release: str

    @property
    def has_engines(self) -> bool:
        """Release 1.3.0 removed engines and the C++ decoder, which most of its candidates still had."""
        major, minor, patch, candidate = re.findall(r"(\d+)\.(\d+)\.(\d+)(\.?rc|\.?dev)?", self.release)[0]
        return (int(major), int(minor), int(patch), not candidate) < (1, 3, 0, True)

    @property
    def executor_worker(self) -> Path:
        return self.folder / "bin" / "executorWorker"


def find_installation() -> Installation | None:
    spec = importlib.util.find_spec("tensorrt_llm")
    if spec is None or spec.origin is None:  # no origin: a mere folder of that name
        return None
    folder = Path(spec.origin).parent
    return Installation(folder, re.findall(r"__version__ = \"(.+)\"", (folder / "version.py").read_text())[0])


def import_upstream(module: str) -> Any:
    if find_installation() is None:
        raise InvalidJob(
            "TensorRT-LLM is not installed here. Run in NVIDIA's TensorRT-LLM container, "
            'or pip install "tokenmill[tensorrt]"; a checkpoint also runs on engine.backend: builtin'
        )
    return importlib.import_module(module)
