"""The stand-in for TensorRT-LLM, and engine folders for it."""

import json
import os
import shutil
import sys
from pathlib import Path

from safetensors.numpy import load_file, save_file

STANDIN = Path(__file__).parents[1] / "standin"
RELEASE_1_2, RELEASE_1_3 = "1.2.0", "1.3.0"
MEDUSA = {"speculative_decoding_mode": 4, "network": {"num_medusa_heads": 3, "max_draft_len": 7}}
LOOKAHEAD = {"speculative_decoding_mode": 8, "max_draft_len": 7}
EAGLE = {
    "speculative_decoding_mode": 32,
    "max_draft_len": 7,
    "network": {"num_eagle_layers": 2, "max_non_leaves_per_layer": 2},
}
USUAL_EAGLE = EAGLE | {"max_draft_len": 63, "network": {"num_eagle_layers": 4, "max_non_leaves_per_layer": 10}}


def install_standin(monkeypatch, folder, release=RELEASE_1_2):
    """Make the stand-in the TensorRT-LLM of this process and its children, in a copy that the test may change."""
    shutil.copytree(STANDIN, folder)
    (folder / "tensorrt_llm" / "version.py").write_text(f'__version__ = "{release}"\n')
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep if os.environ.get("PYTHONPATH") else None)
    monkeypatch.setenv("PATH", str(folder / "bin"), prepend=os.pathsep)
    monkeypatch.setenv("STANDIN_PYTHON", sys.executable)
    forget_standin()
    return folder


def forget_standin():
    for name in [name for name in sys.modules if name.partition(".")[0] == "tensorrt_llm"]:
        del sys.modules[name]


def write_engine(folder, checkpoint=None, *, tp=1, pp=1, network=(), plugins=(), **build):
    """An engine folder with the keys of trtllm-build's config.json that matter. With no checkpoint it cannot load."""
    source = json.loads((checkpoint / "config.json").read_text()) if checkpoint else {"vocab_size": 384}
    config = {
        "version": RELEASE_1_2,
        "pretrained_config": {
            "architecture": "LlamaForCausalLM",
            "dtype": "float32",
            "vocab_size": source["vocab_size"],
            "mapping": {"world_size": tp * pp, "gpus_per_node": 8, "tp_size": tp, "pp_size": pp, "cp_size": 1},
            "quantization": {"quant_algo": None, "kv_cache_quant_algo": None},
            **dict(network),
        },
        "build_config": {
            "max_input_len": 24,
            "max_seq_len": 256,
            "max_batch_size": 16,
            "max_beam_width": 4,
            "max_num_tokens": 128,
            "max_draft_len": 0,
            "speculative_decoding_mode": 1,
            "gather_context_logits": False,
            "plugin_config": {
                "context_fmha": True,
                "paged_kv_cache": True,
                "remove_input_padding": True,
                "use_paged_context_fmha": True,
                "tokens_per_block": 32,
                **dict(plugins),
            },
            **build,
        },
    }
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    files = checkpoint.glob("*.safetensors") if checkpoint else ()
    weights = {name: array for file in files for name, array in load_file(file).items()}
    for rank in range(tp * pp):
        save_file(weights, folder / f"rank{rank}.engine", metadata={"config": json.dumps(source)})
    return folder
