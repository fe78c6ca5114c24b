"""Times each decoding option beside plain greedy decoding, on the builtin executor, with random weights.

python benchmarks/decoding_options.py benchmarks/models/8b --fp8
"""

import argparse
import contextlib
import gc
import json
import shutil
import string
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import tokenizers
from speculation import run_job

from tokenmill.checkpoint.locate import locate_model
from tokenmill.executors import builtin
from tokenmill.executors.batches import REQUESTS
from tokenmill.executors.protocol import Setup
from tokenmill.job.engine import Engine
from tokenmill.job.sampling import Sampling

LONG_TEXT = {"type": "object", "properties": {"text": {"type": "string", "minLength": 4000}}, "required": ["text"]}
OPTIONS = {
    "greedy": {},
    "temperature": {"temperature": 0.8},
    "top_k": {"top_k": 50},
    "top_p": {"top_p": 0.9},
    "top_k, top_p and min_p": {"top_k": 50, "top_p": 0.9, "min_p": 0.05},
    "penalties": {"repetition_penalty": 1.1, "presence_penalty": 0.5, "frequency_penalty": 0.5},
    "min_tokens and stops": {"min_tokens": 32, "stop": ["Question"], "stop_ids": [5], "stop_sequences": [[7, 8]]},
    "logprobs": {"logprobs": True},
    "top_logprobs": {"logprobs": True, "top_logprobs": 20},
    "prompt_logprobs": {"prompt_logprobs": True},
    "json_schema": {"json_schema": LONG_TEXT},
    "beam_width": {"beam_width": 4},
}


def save_random_tokenizer(folder, vocab_size):
    """Stop strings and constraints cost more the larger the vocabulary, so it is as large as the model's."""
    random, letters = np.random.default_rng(0), np.array(list(string.ascii_lowercase + "Ġ"))
    tokens = dict.fromkeys(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    for word in letters[random.integers(len(letters), size=(3 * vocab_size, 9))]:
        tokens["".join(word[: random.integers(2, 10)])] = None
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(dict(zip(tokens, range(vocab_size), strict=False)), []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))


def tokens_per_second(executor, prompts):
    num_rows, length = prompts.shape
    columns = [range(num_rows), list(prompts), [length] * num_rows, [None] * num_rows, [0] * num_rows]
    started, rows, num_tokens = time.perf_counter(), set(), 0
    executor.submit(pa.record_batch(columns, schema=REQUESTS))
    while len(rows) < num_rows:
        completions = executor.poll(1)
        assert completions["error"].null_count == len(completions), completions["error"]
        rows.update(completions["row"].to_pylist())
        num_tokens += len(completions["output_ids"].flatten())
    return num_tokens / (time.perf_counter() - started)


def time_executor(engine, sampling, warm_up, prompts):
    gc.collect()  # the last engine's weights
    setup = Setup(engine=engine, sampling=Sampling(**sampling), model=locate_model(engine))
    with contextlib.closing(builtin.load(setup)) as executor:
        tokens_per_second(executor, warm_up)  # loads the kernels and captures the graphs
        gc.freeze()  # as an engine process does
        rate = tokens_per_second(executor, prompts)
        gc.unfreeze()
    return rate


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="a folder with a config.json")
    parser.add_argument("--fp8", action="store_true")
    parser.add_argument("--sequences", type=int, default=1024)
    parser.add_argument("--length", type=int, default=64, help="of prompts and of answers")
    parser.add_argument("--only", nargs="+", choices=OPTIONS, default=OPTIONS, metavar="OPTION")
    parser.add_argument("--whole-jobs", action="store_true", help="time tokenmill run, and not the executor alone")
    arguments = parser.parse_args()
    precision = "fp8" if arguments.fp8 else "auto"
    with tempfile.TemporaryDirectory() as folder:
        config = json.loads(Path(shutil.copy(arguments.model / "config.json", folder)).read_text())
        save_random_tokenizer(Path(folder), config["vocab_size"])
        engine = Engine(model=folder, backend="builtin", weights="random", quantization=precision, kv_dtype=precision)
        first_rate = None
        for name in arguments.only:
            sampling = {"max_tokens": arguments.length, "ignore_eos": name != "json_schema", **OPTIONS[name]}
            shape = (2, arguments.sequences // Sampling(**sampling).num_samples, arguments.length)
            warm_up, prompts = np.random.default_rng(0).integers(config["vocab_size"], size=shape, dtype=np.int32)
            if arguments.whole_jobs:
                rate = run_job(engine, sampling, list(prompts))["output_tokens_per_second"]
            else:
                rate = time_executor(engine, sampling, warm_up, prompts)
            first_rate = first_rate or rate
            print(f"{name:24}{rate:10,.0f} tokens/s {rate / first_rate - 1:+7.1%}", flush=True)


if __name__ == "__main__":
    main()
