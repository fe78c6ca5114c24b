"""Times `tokenmill run` on the GPU workloads of docs/performance.md: Parquet in, Parquet out, random weights.

python benchmarks/gpu_workloads.py 8b-fp8:128/128:30000 samples documents
python benchmarks/gpu_workloads.py documents --set plan=false
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

MODELS = Path(__file__).resolve().parent / "models"
ENGINES = {
    "1b-bf16": {"model": str(MODELS / "1b")},
    "8b-bf16": {"model": str(MODELS / "8b")},
    "8b-fp8": {"model": str(MODELS / "8b"), "quantization": "fp8", "kv_dtype": "fp8"},
    "qwen3-30b-bf16": {"model": str(MODELS / "qwen3-30b-a3b")},
    "qwen3-30b-fp8": {"model": str(MODELS / "qwen3-30b-a3b-fp8"), "kv_dtype": "fp8"},
    "gpt-oss-20b": {"model": str(MODELS / "gpt-oss-20b")},
    "qwen3.5-35b-fp8": {"model": str(MODELS / "qwen3.5-35b-a3b-fp8")},
    "gemma-4-31b-fp8": {"model": str(MODELS / "gemma-4-31b"), "quantization": "fp8"},
    "glm-4.7-flash-fp8": {"model": str(MODELS / "glm-4.7-flash-fp8")},
}
FIGURES = ("rows", "error_rows", "output_tokens", "output_tokens_per_second", "startup_seconds", "wall_seconds")


def build_workload(name):
    """The engine, the prompts and the sampling options. A uniform workload is named ENGINE:IN/OUT:REQUESTS."""
    random = np.random.default_rng(0)

    def random_ids(*shape):
        return random.integers(0, 128000, shape, dtype=np.int32)

    if name == "samples":
        return "1b-bf16", random_ids(128, 700), {"max_tokens": 128, "n": 1024, "temperature": 0.6}
    if name == "documents":
        prompts = np.hstack([np.repeat(random_ids(512, 4096), 16, axis=0), random_ids(512 * 16, 64)])
        return "8b-fp8", random.permutation(prompts), {"max_tokens": 128}
    engine, lengths, requests = name.split(":")
    num_in, num_out = map(int, lengths.split("/"))
    return engine, random_ids(int(requests), num_in), {"max_tokens": num_out}


def run(name, overrides, folder):
    engine, prompts, sampling = build_workload(name)
    ids = pa.FixedSizeListArray.from_arrays(prompts.ravel(), prompts.shape[1]).cast(pa.list_(pa.int32()))
    pq.write_table(pa.table({"input_ids": ids}), folder / "prompts.parquet")
    job = {
        "input": {"path": "prompts.parquet"},
        "output": {"path": "out"},
        "engine": {**ENGINES[engine], "backend": "builtin", "weights": "random"},
        "sampling": {**sampling, "ignore_eos": True},
        "replicas": 1,
    }
    (folder / "job.yaml").write_text(json.dumps(job))
    settings = [f"--set={override}" for override in overrides]
    subprocess.run([sys.executable, "-m", "tokenmill", "run", folder / "job.yaml", "--quiet", *settings], check=True)
    return json.loads((folder / "out" / "stats.json").read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="+")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="as for tokenmill run")
    arguments = parser.parse_args()
    for name in arguments.workloads:
        with tempfile.TemporaryDirectory() as folder:
            stats = run(name, arguments.set, Path(folder))
        print(
            name, json.dumps({figure: stats[figure] for figure in (*FIGURES, "reused_tokens", "counters")}), flush=True
        )


if __name__ == "__main__":
    main()
