"""Times the data path without an engine: read and plan on the coordinator, prepare and finish on a replica.

    python benchmarks/data_path.py

Each workload is written to one Parquet row group or to JSON Lines, and then measured in a fresh process.
"""

import argparse
import json
import multiprocessing
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tokenmill.checkpoint.locate import locate_model
from tokenmill.checkpoint.tokenizer import load_tokenizer
from tokenmill.executors.batches import completion_schema
from tokenmill.executors.protocol import Limits
from tokenmill.inputs.arrays import take_rows
from tokenmill.inputs.dataset import open_dataset
from tokenmill.job.load import load_job
from tokenmill.rows.finish import Finisher
from tokenmill.rows.plan import planned_windows
from tokenmill.rows.prepare import Preparer

MODEL, VOCAB_SIZE = "HuggingFaceTB/SmolLM2-135M-Instruct", 49152
CHUNK_ROWS, FINISHED_ROWS = 1024, 32768
WORKLOADS = (
    "ids",
    "ids-int64",
    "ids-shared",
    "text",
    "text-jsonl",
    "tools-jsonl",
    "documents",
    "documents-int64",
    "documents-chat",
)


def job_for(path):
    return load_job({"input": {"path": path}, "output": {"path": f"{path}.out"}, "engine": {"model": MODEL}})


def write(workload, path, rows):
    random = np.random.default_rng(0)
    if workload.startswith("documents"):
        documents = random.integers(100, VOCAB_SIZE, (512, 4096), np.int32).repeat(16, axis=0)
        ids = random.permutation(np.hstack([documents, random.integers(100, VOCAB_SIZE, (8192, 64), np.int32)]))
    else:
        ids = random.integers(100, VOCAB_SIZE, (rows if workload.startswith("ids") else rows // 10, 128), np.int32)
    if workload == "ids-shared":
        ids[:, :96] = ids[random.integers(0, 1000, rows), :96]
    if workload in ("text", "documents-chat") or workload.endswith("jsonl"):
        decode = load_tokenizer(locate_model(job_for(path).engine, weights=False)).decode
        texts = [text for start in range(0, len(ids), 512) for text in decode(ids[start : start + 512].tolist())]
        if workload.endswith("jsonl"):
            return write_lines(path, texts, with_tools=workload.startswith("tools"))
        prompts = texts if workload == "text" else [[{"role": "user", "content": text}] for text in texts]
    else:
        values = ids.ravel().astype(np.int64 if workload.endswith("int64") else np.int32)
        prompts = pa.ListArray.from_arrays(np.arange(len(ids) + 1, dtype=np.int32) * ids.shape[1], values)
    pq.write_table(pa.table({"prompt": prompts}), path, row_group_size=len(ids))


def write_lines(path, texts, with_tools):
    """With tools, no two neighbouring rows have the same shape, so their columns are kept as JSON."""
    with open(path, "w") as file:
        for index, text in enumerate(texts):
            row = {"id": index, "prompt": text}
            if with_tools:
                function = {"name": "look_up", "parameters": {"properties": {f"key{index % 7}": {"type": "string"}}}}
                message = {"role": "user", "content": text, **({"name": "a"} if index % 2 else {})}
                row |= {"prompt": [message], "tools": [{"type": "function", "function": function}]}
            print(json.dumps(row), file=file)


def measure(workload, path):
    job, started, started_cpu = job_for(path), time.perf_counter(), time.process_time()
    dataset, most_rows = open_dataset(job), 0
    for item in planned_windows(dataset, job, lambda start, stop: np.ones(stop - start, bool), dataset.num_rows):
        window, order = item[0], item[1].order
        most_rows = max(most_rows, len(window))
    seconds, cpu_seconds = time.perf_counter() - started, time.process_time() - started_cpu
    peak_mib = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
    print(
        f"{workload:16} read and plan: {dataset.num_rows / seconds:9,.0f} rows/s, "
        f"{dataset.num_rows / cpu_seconds:,.0f} per CPU second, {most_rows:,} rows a window, peak {peak_mib:,.0f} MiB"
    )
    if not workload.startswith("documents"):
        rate, cpu_rate = prepare_and_finish(job, dataset.layout, window, order[:FINISHED_ROWS])
        print(f"{'':11} prepare and finish: {rate:9,.0f} rows/s, {cpu_rate:,.0f} per CPU second")


def prepare_and_finish(job, layout, window, order):
    """Rows per second and per CPU second, when each answer is its prompt."""
    model, schema = locate_model(job.engine, weights=False), completion_schema(job.sampling)
    preparer = Preparer(job, layout, model, Limits(VOCAB_SIZE, 8191, 8192, 1024))
    finisher = Finisher(job, layout, model)
    started, started_cpu, finished = time.perf_counter(), time.process_time(), 0
    for start in range(0, len(order), CHUNK_ROWS):
        prepared = preparer.prepare(take_rows(window, order[start : start + CHUNK_ROWS]))
        finisher.hold(prepared)
        requests, count = prepared.requests, len(prepared.requests)
        known = {"row": requests["row"], "output_ids": requests["input_ids"], "finish_reason": pa.repeat("stop", count)}
        columns = [known.get(field.name, pa.nulls(count, field.type)) for field in schema]
        finished += sum(len(done.results) for done in finisher.finish(pa.record_batch(columns, schema=schema)))
    return finished / (time.perf_counter() - started), finished / (time.process_time() - started_cpu)


def in_fresh_process(step, *arguments):
    child = multiprocessing.get_context("spawn").Process(target=step, args=arguments)
    child.start()
    child.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    arguments = parser.parse_args()
    for workload in arguments.workloads:
        with tempfile.TemporaryDirectory() as folder:
            path = f"{folder}/prompts.{'jsonl' if workload.endswith('jsonl') else 'parquet'}"
            in_fresh_process(write, workload, path, arguments.rows)
            in_fresh_process(measure, workload, path)
    print(f"load average: {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    main()
