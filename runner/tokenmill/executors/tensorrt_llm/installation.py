"""The installed TensorRT-LLM, known without importing it: the import is slow, and collective over the MPI world."""

import importlib
import importlib.util
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenmill.errors import InvalidJob

ENVIRONMENT = {
    "MPI4PY_LIBMPI": "libmpi.so.40",  # TensorRT-LLM is linked against Open MPI, so mpi4py must take that one too
    "TRTLLM_NO_USAGE_STATS": "1",  # from 1.3 it would report each run to NVIDIA
    # Some releases would bind every replica to the cores beside the host's first GPU, whichever GPU it has.
    "TLLM_NUMA_AWARE_WORKER_AFFINITY": os.environ.get("TLLM_NUMA_AWARE_WORKER_AFFINITY", "0"),
}


@dataclass(frozen=True)
class Installation:
    """Its files say what it can do. Its number does not: the candidates for 1.3 differ more than some releases."""

    folder: Path

    @property
    def release(self) -> str:
        return str(re.findall(r"__version__ = \"(.+)\"", (self.folder / "version.py").read_text())[0])

    @property
    def has_engines(self) -> bool:
        return (self.folder / "_tensorrt_engine" / "__init__.py").is_file()

    @property
    def has_cpp_sampler(self) -> bool:
        """It outlived the engines, until the PyTorch sampler had all its features."""
        return self.has_engines or self._samplers_define("class TRTLLMSampler")

    @property
    def has_row_seeds(self) -> bool:
        """Without them, the PyTorch sampler draws a whole batch from the seed of its first row."""
        return self._samplers_define("def take_row_seeds")

    @property
    def executor_worker(self) -> Path:
        return self.folder / "bin" / "executorWorker"

    def knows(self, architecture: str) -> bool:
        """Whether `LLM` has a model of this name, as in a checkpoint's `architectures`."""
        sources = (self.folder / "_torch" / "models").glob("*.py")
        return any(f'"{architecture}"'.encode() in source.read_bytes() for source in sources)

    def _samplers_define(self, definition: str) -> bool:
        parent = self.folder / "_torch" / "pyexecutor"
        sources = (*parent.glob("sampler.py"), *parent.glob("sampler/*.py"))  # a module, which grew into a package
        return any(definition.encode() in source.read_bytes() for source in sources)


def find_installation() -> Installation | None:
    spec = importlib.util.find_spec("tensorrt_llm")
    if spec is None or spec.origin is None:  # no origin: a mere folder of that name
        return None
    return Installation(Path(spec.origin).parent)


def import_upstream(module: str) -> Any:
    if find_installation() is None:
        raise InvalidJob(
            "TensorRT-LLM is not installed here. Run in NVIDIA's TensorRT-LLM container, "
            'or pip install "tokenmill[tensorrt]"'
        )
    return importlib.import_module(module)
