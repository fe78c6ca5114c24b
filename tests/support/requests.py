"""Drives an executor directly, with no run loop."""

import contextlib
import json
import os
import time
from unittest import mock

import pyarrow as pa

from tokenmill.executors.backends import get_backend, make_setup
from tokenmill.executors.batches import REQUESTS
from tokenmill.job.spec import Job


def setup_for(model, sampling=(), *, streaming=False, num_nodes=1, **engine):
    sections = {"engine": {"model": str(model), **engine}, "sampling": {"max_tokens": 12, **dict(sampling)}}
    job = Job.model_validate({"input": {"path": "unused"}, "output": {"path": "unused"}, **sections})
    return make_setup(job, has_gpu=False, streaming=streaming, num_nodes=num_nodes)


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
