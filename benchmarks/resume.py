"""Times `tokenmill run` on a job that is nearly finished, with an executor that answers at once.

    PYTHONPATH=tests python benchmarks/resume.py FOLDER [--rows 10000000] [--parts 5000] [--also-read]

The parts are written through the store, as 50 ranks would leave them after a kill, with one part's rows still to run.
FOLDER needs about 5 GB at full size, and as much again for `--also-read`, which times the commands that read results.
"""

import argparse
import os
import subprocess
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa

from support.jobs import TOKENMILL, environment, read_stats, write_bare_model, write_job
from tokenmill.executors.batches import completion_schema
from tokenmill.inputs.dataset import open_dataset
from tokenmill.job.load import load_job
from tokenmill.rows.finish import result_schema
from tokenmill.runtime.preflight import fingerprint_of
from tokenmill.runtime.resolve import resolve
from tokenmill.store.attempt import begin_attempt
from tokenmill.store.writer import PartWriter

PROMPT_TOKENS, OUTPUT_TOKENS, VOCAB_SIZE, NUM_RANKS = 16, 128, 128_256, 50
rng = np.random.default_rng(0)


def random_ids(num_rows, length):
    ids = rng.integers(3, VOCAB_SIZE, num_rows * length, np.int32)
    return pa.ListArray.from_arrays(np.arange(num_rows + 1, dtype=np.int32) * length, ids)


def made_up_columns(rows, prompts):
    latency = rng.lognormal(1, 1, len(rows)).astype(np.float32)
    return {
        "row": rows,
        "sample": np.zeros(len(rows), np.int32),
        "input_ids": prompts.take(rows),
        "output_ids": random_ids(len(rows), OUTPUT_TOKENS),
        "finish_reason": pa.repeat("length", len(rows)),
        "num_prompt_tokens": np.full(len(rows), PROMPT_TOKENS),
        "num_output_tokens": np.full(len(rows), OUTPUT_TOKENS),
        "latency_seconds": latency,
        "first_token_seconds": latency / 50,
    }


def as_table(columns, schema):
    nulls = pa.nulls(len(columns["row"]))
    return pa.table([columns.get(name, nulls) for name in schema.names], schema.names).cast(schema)


def leave_nearly_finished(folder, num_rows, num_parts):
    prompts = random_ids(num_rows, PROMPT_TOKENS)
    job_file = write_job(folder, pa.table({"input_ids": prompts}), sampling={"max_tokens": OUTPUT_TOKENS})
    write_bare_model(folder / "model", VOCAB_SIZE)
    job = load_job(job_file)
    dataset = open_dataset(job)
    schema = result_schema(job, dataset.layout)
    resolved = resolve(job)
    fingerprint = fingerprint_of(job, resolved, dataset, rollout=None)
    one_commit_a_part = job.output.model_copy(update={"part_mb": 0.001})
    writing_seconds = 0
    with begin_attempt(job, fingerprint, num_rows, NUM_RANKS, overwrite=True) as attempt:
        writers = [PartWriter(attempt.staging(rank), schema, one_commit_a_part) for rank in range(NUM_RANKS)]
        for index, rows in enumerate(np.array_split(rng.permutation(num_rows), num_parts + 1)[1:]):
            columns = made_up_columns(rows, prompts)
            tables = as_table(columns, schema), as_table(columns, completion_schema(job.sampling))
            began = time.process_time()
            writers[index % NUM_RANKS].add(*tables)
            writing_seconds += time.process_time() - began
    print(f"writer: {num_rows / writing_seconds:,.0f} rows per CPU second, {len(attempt.out.parts()):,} parts")
    return job_file


def timed(*arguments):
    began, cpu_began, peak = time.monotonic(), sum(os.times()[2:4]), 0
    with psutil.Popen([*TOKENMILL, *arguments], env=environment(), stdout=subprocess.DEVNULL) as command:
        while command.poll() is None:
            try:
                peak = max(peak, *(each.memory_info().rss for each in (command, *command.children(recursive=True))))
            except psutil.NoSuchProcess:
                continue
            time.sleep(0.1)
    assert command.returncode == 0
    seconds, cpu_seconds = time.monotonic() - began, sum(os.times()[2:4]) - cpu_began
    print(f"{arguments[0]}: {seconds:.1f} s ({cpu_seconds:.1f} s of CPU), largest process {peak >> 20} MiB", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--parts", type=int, default=5000)
    parser.add_argument("--also-read", action="store_true")
    options = parser.parse_args()
    folder, out = options.folder.resolve(), options.folder.resolve() / "out"
    timed("run", leave_nearly_finished(folder, options.rows, options.parts))
    assert read_stats(out)["rows"] == options.rows
    if options.also_read:
        timed("status", out)
        timed("verify", out)
        timed("export", out, folder / "all.parquet", "--overwrite")
    print(f"load average: {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    main()
