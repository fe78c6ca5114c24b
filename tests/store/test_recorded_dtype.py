"""The manifest names the type that the model runs in, where that is not the one that `dtype: auto` suggests."""

import json

import pytest

from support.jobs import write_job
from tokenmill.cluster.gpus import Gpu
from tokenmill.cluster.placement import RankHost
from tokenmill.job.load import load_job
from tokenmill.runtime.options import RunOptions
from tokenmill.runtime.preflight import preflight

LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "hidden_size": 128, "intermediate_size": 256}
LLAMA |= {"num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 512, "max_position_embeddings": 64}


@pytest.mark.parametrize(
    ("stored", "engine", "recorded"),
    [
        ("float16", {"backend": "builtin"}, "float16"),
        ("float16", {"backend": "builtin", "quantization": "fp8"}, "bfloat16"),
        ("float32", {"backend": "builtin"}, "bfloat16"),
        ("float32", {"backend": "trtllm"}, "float32"),
    ],
)
def test_on_a_gpu(tmp_path, stored, engine, recorded):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | {"eos_token_id": 2, "dtype": stored}))
    (tmp_path / "model.safetensors").touch()
    job = load_job(write_job(tmp_path, engine={"model": tmp_path, **engine}))
    ready = preflight(job, RunOptions(), [RankHost("here", (Gpu("0", "GPU-0", capability=(9, 0)),))])
    assert ready.fingerprint.settings["engine.dtype"] == recorded
