"""What bfloat16 and FP8 do to a model's perplexity, through the builtin engine.

    python benchmarks/perplexity.py TEXT_FILE [--model FOLDER_OR_HUB_ID]

`fp8` rounds weights and activations, and `fp8+kv` the cache too. The rest is in 16 bits on a GPU, which is used if
there is one. On the CPU it is in float32, and so are the products, of operands that are rounded as on a GPU.
"""

import argparse
import contextlib
import gc
import json
import math
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.checkpoint.locate import locate_model
from tokenmill.checkpoint.tokenizer import load_tokenizer
from tokenmill.executors import builtin
from tokenmill.executors.batches import REQUESTS
from tokenmill.executors.protocol import Setup
from tokenmill.job.engine import Engine
from tokenmill.job.sampling import Sampling

PRECISIONS = {
    "float32": {"dtype": "float32"},
    "bfloat16": {"dtype": "bfloat16"},
    "fp8": {"quantization": "fp8"},
    "fp8+kv": {"quantization": "fp8", "kv_dtype": "fp8"},
}


def perplexity(engine: Engine, passages: list[list[int]]) -> float:
    setup = Setup(engine=engine, sampling=Sampling(max_tokens=0, prompt_logprobs=True), model=locate_model(engine))
    requests = [{"row": row, "input_ids": ids, "max_tokens": 0} for row, ids in enumerate(passages)]
    with contextlib.closing(builtin.load(setup)) as executor:
        executor.submit(pa.RecordBatch.from_pylist(requests, schema=REQUESTS))
        batches = []
        while sum(map(len, batches)) < len(passages):
            batches.append(executor.poll(1))
    completions = pa.Table.from_batches(batches)
    if errors := completions["error"].drop_null().to_pylist():
        raise SystemExit(errors[0])
    return math.exp(-pc.mean(pc.list_flatten(completions["prompt_logprobs"])).as_py())


def read_text(path: Path) -> str:
    text = path.read_text(encoding="utf-8-sig")
    if path.suffix != ".jsonl":
        return text
    return "\n\n".join("\n".join(map(str, json.loads(line).values())) for line in text.split("\n") if line.strip())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="UTF-8 text, or a .jsonl file whose values are taken line by line")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a folder or a hub id")
    parser.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto")
    parser.add_argument("--tokens", type=int, default=8192, help="score this many from the start of the file")
    parser.add_argument("--passage", type=int, default=512, help="tokens in each passage, which is scored alone")
    parser.add_argument("--only", nargs="+", choices=PRECISIONS, help="the first is the baseline")
    arguments = parser.parse_args()

    # A small cache, so that each engine fits beside what the last has left.
    engine = Engine(model=arguments.model, backend="builtin", device=arguments.device, kv_tokens=8 * arguments.passage)
    (ids,) = load_tokenizer(locate_model(engine)).encode([read_text(arguments.text)])
    ids = ids[: arguments.tokens]
    passages = [ids[start : start + arguments.passage] for start in range(0, len(ids), arguments.passage)]
    print(f"{arguments.model}, {len(ids)} tokens of {arguments.text.name} in {len(passages)} passages")
    baseline = None
    for name in arguments.only or PRECISIONS:
        value = perplexity(engine.model_copy(update=PRECISIONS[name]), passages)
        gc.collect()  # the last engine's weights
        baseline = baseline or value
        print(f"{name:10} {value:8.4f} {value / baseline - 1:+7.2%}", flush=True)


if __name__ == "__main__":
    main()
