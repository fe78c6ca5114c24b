"""The stand-in for TensorRT-LLM, and engine folders for it."""

import contextlib
import json
import os
import shutil
import sys
from pathlib import Path

from safetensors.numpy import load_file, save_file

STANDIN = Path(__file__).parents[1] / "standin"
RELEASES = RELEASE_1_2, EARLY_1_3, LATE_1_3, RELEASE_1_4 = "1.2.1", "1.3.0rc4", "1.3.0rc29", "1.4.0rc1"
MIDDLE_1_3 = "1.3.0rc22"
_TORCH, _CPP = "class TorchSampler\n", "class TRTLLMSampler\n"
# Of each release's files under _torch/pyexecutor, the words that matter. The C++ sampler's name outlived it.
_SAMPLER_SOURCES = {
    RELEASE_1_2: {"sampler.py": _TORCH + _CPP},
    EARLY_1_3: {"sampler.py": _TORCH + _CPP},
    MIDDLE_1_3: {"sampler/sampler.py": _TORCH + _CPP},
    LATE_1_3: {"sampler/sampler.py": _TORCH + "# TRTLLMSampler", "sampler/seed_manager.py": "def make_row_seeds"},
    RELEASE_1_4: {"sampler/sampler.py": _TORCH, "sampler/seed_manager.py": "def take_row_seeds"},
}
MEDUSA = {"speculative_decoding_mode": 4, "network": {"num_medusa_heads": 3, "max_draft_len": 7}}
LOOKAHEAD = {"speculative_decoding_mode": 8, "max_draft_len": 7}
EAGLE = {
    "speculative_decoding_mode": 32,
    "max_draft_len": 7,
    "network": {"num_eagle_layers": 2, "max_non_leaves_per_layer": 2},
}
USUAL_EAGLE = EAGLE | {"max_draft_len": 63, "network": {"num_eagle_layers": 4, "max_non_leaves_per_layer": 10}}

_imported = {}  # each copy's modules, kept from test to test


def copy_standin(folder, release):
    """A folder for `sys.path`, in which the stand-in is this release."""
    package = shutil.copytree(STANDIN, folder) / "tensorrt_llm"
    (package / "version.py").write_text(f'__version__ = "{release}"\n')
    if release not in (RELEASE_1_2, EARLY_1_3):
        shutil.rmtree(package / "_tensorrt_engine")
    sources = {f"pyexecutor/{name}": source for name, source in _SAMPLER_SOURCES[release].items()}
    for name, source in (sources | {"models/modeling_llama.py": '@register_auto_model("LlamaForCausalLM")'}).items():
        path = package / "_torch" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source)
    return folder


@contextlib.contextmanager
def use_standin(monkeypatch, folder):
    """Make a copy of the stand-in the TensorRT-LLM of this process and its children."""
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep if os.environ.get("PYTHONPATH") else None)
    monkeypatch.setenv("PATH", str(folder / "bin"), prepend=os.pathsep)
    monkeypatch.setenv("STANDIN_PYTHON", sys.executable)
    real = _swap_modules(_imported.get(folder, {}))  # which must never be imported twice
    try:
        yield folder
    finally:
        _imported[folder] = _swap_modules(real)


def _swap_modules(modules):
    former = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "tensorrt_llm"}
    sys.modules.update(modules)
    return former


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
