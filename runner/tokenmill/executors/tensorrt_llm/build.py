"""Builds an engine folder from a checkpoint, through the `LLM` of the releases that have engines."""

import os
import tempfile
from pathlib import Path

from tokenmill.errors import InvalidJob, JobFailed
from tokenmill.executors.limits import is_fp8
from tokenmill.executors.protocol import Setup
from tokenmill.executors.tensorrt_llm.engine_api.settings import check_has_engines, sampling_faults
from tokenmill.executors.tensorrt_llm.installation import ENVIRONMENT, import_upstream
from tokenmill.executors.unsupported import other_backends_settings, refuse


def build_engine(setup: Setup, folder: Path) -> None:
    """The folder appears whole or not at all. This process joins an MPI world, which can happen only once."""
    _check(setup, folder)
    os.environ.update(ENVIRONMENT)
    api, engine = import_upstream("tensorrt_llm._tensorrt_engine"), setup.engine
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        # Beside the folder, as /tmp seldom has room for an engine.
        with tempfile.TemporaryDirectory(prefix=f".{folder.name}-", dir=folder.parent) as workspace:
            built = Path(workspace, "engine")
            with api.LLM(
                str(setup.model.folder),
                skip_tokenizer_init=True,
                trust_remote_code=engine.trust_remote_code,
                dtype=engine.dtype,
                tensor_parallel_size=engine.tensor_parallel,
                pipeline_parallel_size=engine.pipeline_parallel,
                max_batch_size=engine.max_batch_size,
                max_num_tokens=engine.max_batch_tokens,
                max_seq_len=engine.max_sequence_tokens,
                max_beam_width=setup.sampling.beam_width,
                workspace=workspace,
            ) as llm:
                llm.save(str(built))
            built.rename(folder)
    except Exception as error:
        raise JobFailed(f"{folder} could not be built: {error}") from error


def _check(setup: Setup, folder: Path) -> None:
    """A build takes minutes, so first refuse what the engine would."""
    check_has_engines()
    if setup.model.is_tensorrt:
        raise InvalidJob(f"engine.model: {setup.model.folder} is TensorRT-LLM's own. Name a Hugging Face checkpoint")
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise InvalidJob(f"{folder} is there already: remove it, or name another folder")
    refuse(setup, other_backends_settings(setup))
    reasons = sampling_faults(setup, is_speculative=False)
    for name in ("medusa_choices", "eagle", "lookahead"):
        reasons[f"engine.{name}"] = "build a speculative engine with trtllm-build"
    if not is_fp8(setup.model):
        reason = "an engine is quantised as its checkpoint is: name an FP8 one"
        reasons |= {"engine.quantization": reason, "engine.kv_dtype": reason}
    refuse(setup, reasons)
