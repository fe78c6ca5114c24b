"""The `LLM` that builds an engine as it is made. Only its building is modelled."""

import shutil
import tempfile
from pathlib import Path

from support.tensorrt import write_engine
from tensorrt_llm._simulation.llama import read_checkpoint
from tensorrt_llm._simulation.world import check


class LLM:
    def __init__(
        self,
        model,
        *,
        skip_tokenizer_init=False,
        trust_remote_code=False,
        dtype="auto",
        tensor_parallel_size=1,
        pipeline_parallel_size=1,
        max_batch_size=None,
        max_num_tokens=None,
        max_seq_len=None,
        max_beam_width=None,
        workspace=None,
    ):
        config, _ = read_checkpoint(model)
        check(config["num_attention_heads"] % tensor_parallel_size == 0, "num_heads must be divisible by tp_size")
        self._workspace = tempfile.TemporaryDirectory(suffix="-llm-workspace", dir=workspace)
        self._engine_dir = write_engine(
            Path(self._workspace.name, "tmp.engine"),
            Path(model),
            tp=tensor_parallel_size,
            pp=pipeline_parallel_size,
            network={"dtype": config["dtype"] if dtype == "auto" else dtype},
            max_batch_size=max_batch_size or 2048,
            max_num_tokens=max_num_tokens or 8192,
            max_seq_len=max_seq_len or config["max_position_embeddings"],
            max_beam_width=max_beam_width or 1,
        )

    def save(self, engine_dir):
        shutil.copytree(self._engine_dir, engine_dir, dirs_exist_ok=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._workspace.cleanup()
