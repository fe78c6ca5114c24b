"""Times a step that verifies drafts beside a plain one, with random weights and random drafts.

    python benchmarks/draft_step.py benchmarks/models/8b --fp8

The time is the whole executor's for a step, the host's part included.
"""

import argparse
import statistics
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa

from tokenmill.checkpoint.locate import locate_model
from tokenmill.executors import builtin
from tokenmill.executors.batches import REQUESTS
from tokenmill.executors.builtin.scheduling.drafts import Drafting, Drafts
from tokenmill.executors.builtin.speculation.speculator import Speculator
from tokenmill.executors.protocol import Setup
from tokenmill.job.engine import Engine
from tokenmill.job.sampling import Sampling

WARM_STEPS, TIMED_STEPS = 4, 16


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="a folder with a config.json")
    parser.add_argument("--fp8", action="store_true")
    parser.add_argument("--sequences", type=int, default=128)
    parser.add_argument("--length", type=int, default=6000)
    parser.add_argument("--drafts", type=int, nargs="+", default=[1, 3, 7])
    arguments = parser.parse_args()
    precision, count, random = "fp8" if arguments.fp8 else "auto", arguments.sequences, np.random.default_rng(0)
    settings = {"weights": "random", "speculation": "ngram", "quantization": precision, "kv_dtype": precision}
    engine = Engine(model=str(arguments.model), backend="builtin", **settings)
    executor = builtin.load(Setup(engine=engine, sampling=Sampling(ignore_eos=True), model=locate_model(engine)))

    def step(num_drafts):
        def propose(slots):
            tokens = random.integers(executor.limits.vocab_size, size=(len(slots), num_drafts), dtype=np.int32)
            return Drafts(tokens, np.ones(tokens.shape))

        with mock.patch.object(Speculator, "drafting", lambda _: Drafting(propose) if num_drafts else None):
            started = time.perf_counter()
            assert not len(executor.poll(0)), "a sequence has ended"
            return time.perf_counter() - started

    prompts = random.integers(executor.limits.vocab_size, size=(count, arguments.length), dtype=np.int32)
    max_tokens = 2 * count + (WARM_STEPS + TIMED_STEPS) * (len(arguments.drafts) + 2)
    executor.submit(
        pa.record_batch([range(count), list(prompts), [max_tokens] * count, *[[None] * count] * 2], schema=REQUESTS)
    )
    while executor.stats().counters.get("prefill_tokens", 0) < prompts.size:
        step(1)  # with drafts, prompts go in as fast as they can
    plain = None
    for num_drafts in (0, *arguments.drafts):
        seconds = statistics.median([step(num_drafts) for _ in range(WARM_STEPS + TIMED_STEPS)][WARM_STEPS:])
        plain = plain or seconds
        print(
            f"{num_drafts} drafts each: {1000 * seconds:6.2f} ms, {seconds / plain:.2f} times a plain step", flush=True
        )
    executor.close()


if __name__ == "__main__":
    main()
