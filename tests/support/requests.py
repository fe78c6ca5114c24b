"""Drives an executor directly, with no run loop."""

import contextlib
import json
import os
import time
from unittest import mock

import pyarrow as pa

from tokenmill.checkpoint.locate import locate_model
from tokenmill.executors.backends import choose_backend, get_backend, with_backend
from tokenmill.executors.batches import REQUESTS
from tokenmill.executors.protocol import Setup
from tokenmill.job.engine import Engine
from tokenmill.job.sampling import Sampling


def setup_for(model, sampling=(), *, streaming=False, num_nodes=1, gpu_capability=None, **engine):
    """With its backend chosen, but not yet inspected."""
    engine, sampling = Engine(model=str(model), **engine), Sampling(**{"max_tokens": 12, **dict(sampling)})
    machine = {"streaming": streaming, "num_nodes": num_nodes, "gpu_capability": gpu_capability}
    setup = Setup(engine=engine, sampling=sampling, model=locate_model(engine), **machine)
    return with_backend(setup, choose_backend(setup)[0])


def inspect(setup):
    return get_backend(setup.engine.backend).inspect(setup)


@contextlib.contextmanager
def open_driver(setup):
    with mock.patch.dict(os.environ, inspect(setup).environment):
        executor = get_backend(setup.engine.backend).load(setup)
    try:
        yield Driver(executor, setup)
    finally:
        executor.close()


class Driver:
    def __init__(self, executor, setup):
        self.executor, self.setup = executor, setup

    def submit(self, prompts, *, first_row=0, max_tokens=None, options=None):
        lines = [
            {
                "row": first_row + index,
                "input_ids": prompt,
                "max_tokens": self.setup.sampling.max_tokens if max_tokens is None else max_tokens,
                "options": options and json.dumps(options[index]),
            }
            for index, prompt in enumerate(prompts)
        ]
        self.executor.submit(pa.RecordBatch.from_pylist(lines, schema=REQUESTS))

    def batches(self, num_rows):
        """Polls until this many rows have finished."""
        deadline, finished = time.monotonic() + 120, set()
        while len(finished) < num_rows:
            assert time.monotonic() < deadline, f"only {len(finished)} of {num_rows} rows finished"
            batch = self.executor.poll(0.05)
            finished.update(batch["row"].filter(batch["finish_reason"].is_valid()).to_pylist())
            yield batch

    def lines(self, num_rows):
        return [line for batch in self.batches(num_rows) for line in batch.to_pylist()]

    def run(self, prompts, **request):
        """The finished lines, by row and sample."""
        self.submit(prompts, **request)
        lines = [line for line in self.lines(len(prompts)) if line["finish_reason"]]
        return sorted(lines, key=lambda line: (line["row"], line["sample"]))


def generate(setup, prompts, **request):
    with open_driver(setup) as driver:
        return driver.run(prompts, **request)
