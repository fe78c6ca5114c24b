"""Times vLLM's bare `LLM.generate` on several workloads in one load, from a model's config.json and random weights.

python benchmarks/vllm_workloads.py benchmarks/models/8b 128/128x3000 documents:512 --fp8 tensor --set kv_dtype=fp8
python benchmarks/vllm_workloads.py benchmarks/models/1b 128/128x3000 --through-tokenmill

A workload is IN/OUTxREQUESTS, or documents:N for N documents of the shuffled workload in docs/performance.md.
"""

import argparse
import importlib.util
import json
import os
import re
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from tokenmill.job.load import load_job
from tokenmill.runtime.resolve import resolve
from tokenmill.tools.bench.timing import time_workload
from tokenmill.tools.bench.workload import WorkloadShape, change, make_workload, nest

FP8 = {
    "tensor": {"quant_method": "fp8", "activation_scheme": "static"},
    "block": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
}
NEVER_FP8 = ("mlp.gate", "linear_attn.in_proj_a", "linear_attn.in_proj_b")  # as in released checkpoints
FIGURES = ("output_tokens", "reused_tokens", "generation_seconds")


def build_workload(name, vocab_size):
    """The prompts, and the length of their answers."""
    random = np.random.default_rng(0)

    def random_ids(*shape):
        return random.integers(0, min(vocab_size, 128000), shape, dtype=np.int32)

    if name.startswith("documents:"):
        count = int(name.partition(":")[2])
        prompts = np.hstack([np.repeat(random_ids(count, 4096), 16, axis=0), random_ids(count * 16, 64)])
        return random.permutation(prompts), 128
    num_in, num_out, requests = map(int, re.split("[/x]", name))
    return random_ids(requests, num_in), num_out


def adapt(config, fp8):
    """The config as vLLM 0.26 takes it, and the options that stand in for libraries that are not installed."""
    text, options = config.get("text_config", config), {}
    quantization = FP8[fp8] if fp8 else config.get("quantization_config")
    family, layers = text["model_type"].removesuffix("_text"), "model.layers"
    if family.startswith("qwen3_5"):  # it knows these only as multimodal, and leaves their vision tower out
        name = "Qwen3_5MoeForConditionalGeneration" if family.endswith("moe") else "Qwen3_5ForConditionalGeneration"
        config, layers = (
            {"architectures": [name], "model_type": family, "text_config": text},
            "model.language_model.layers",
        )
        if not importlib.util.find_spec("flashinfer"):
            options["gdn_prefill_backend"] = "triton"
    elif family == "gemma4":  # transformers would turn the full layers' sizes into a form that 0.26 cannot read
        config = text | {"architectures": ["Gemma4ForCausalLM"], "per_layer_config": None}
        options["hf_overrides"] = {key: text[key] for key in ("global_head_dim", "num_global_key_value_heads")}
        if not importlib.util.find_spec("cutlass"):  # FlashAttention 4 needs it, and 3 has no heads of 512
            options["attention_backend"] = "TRITON_ATTN"
    elif family == "glm4_moe_lite":
        config = {"first_k_dense_replace": 1} | config
    if quantization and quantization["quant_method"] == "fp8":
        kept = [f"{layers}.{index}.{part}" for index in range(text["num_hidden_layers"]) for part in NEVER_FP8]
        quantization = quantization | {"modules_to_not_convert": kept}
    return config | ({"quantization_config": quantization} if quantization else {}), options


def report(name, way, figures, **more):
    rate = round(figures["output_tokens"] / figures["generation_seconds"])
    shown = {"output_tokens_per_second": rate} | {figure: round(figures[figure], 2) for figure in FIGURES}
    print("RESULT", name, way, json.dumps(shown | more), flush=True)
    return rate


def time_bare(job, workloads):
    resolved = resolve(job)
    os.environ |= resolved.blueprint.environment
    from tokenmill.tools.bench.vllm_generate import load_model, time_requests

    began, rates = time.monotonic(), {}
    llm = load_model(resolved.setup)
    print(f"RESULT loaded in {time.monotonic() - began:.0f} s", flush=True)
    for name, (prompts, length) in workloads.items():
        rates[name] = report(
            name, "bare", time_requests(llm, [(ids, length) for ids in prompts.tolist()], job.sampling)
        )
    llm.llm_engine.engine_core.shutdown()
    return rates


def time_through_tokenmill(job, prompts, length, folder):
    ids = pa.FixedSizeListArray.from_arrays(prompts.ravel(), prompts.shape[1]).cast(pa.list_(pa.int32()))
    pq.write_table(pa.table({"input_ids": ids}), folder / "prompts.parquet")
    job = change(job, {"input.path": folder / "prompts.parquet"})
    return time_workload(make_workload(job, WorkloadShape(len(prompts), output_len=length), folder), folder / "out")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="a folder with a config.json")
    parser.add_argument("workloads", nargs="+")
    parser.add_argument("--fp8", choices=FP8, help="FP8 weights with one scale for each tensor, or for each block")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a setting under engine")
    parser.add_argument("--through-tokenmill", action="store_true", help="then run each on the vllm backend")
    arguments = parser.parse_args()
    config, options = adapt(json.loads((arguments.model / "config.json").read_text()), arguments.fp8)
    vocab_size = config.get("text_config", config)["vocab_size"]
    workloads = {name: build_workload(name, vocab_size) for name in arguments.workloads}
    settings = {key: yaml.safe_load(value) for key, _, value in (each.partition("=") for each in arguments.set)}

    with tempfile.TemporaryDirectory() as model:  # one folder, so that all loads share what vLLM compiles
        Path(model, "config.json").write_text(json.dumps(config))
        engine = {"model": model, "backend": "vllm", "weights": "random", "max_sequence_tokens": 8192}
        sections = {"engine": nest(settings, engine | {"options": options}), "sampling": {"ignore_eos": True}}
        job = load_job({"input": {"path": os.devnull}, "output": {"path": os.devnull}, "replicas": 1, **sections})
        bare_rates = time_bare(job, workloads)
        for name, (prompts, length) in workloads.items() if arguments.through_tokenmill else ():
            with tempfile.TemporaryDirectory() as folder:
                figures = time_through_tokenmill(job, prompts, length, Path(folder))
            report(name, "tokenmill", figures, ratio=round(figures["output_tokens_per_second"] / bare_rates[name], 3))


if __name__ == "__main__":
    main()
