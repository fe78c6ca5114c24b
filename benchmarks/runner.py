"""Times `tokenmill run` with an executor that answers at once, and notes the ranks' peak memory.

    PYTHONPATH=tests python benchmarks/runner.py [--cases 1m 10m ...] [--replicas 1]

Prompts and answers are 128 random ids. The 10-million-row cases need 12 GB of temporary disk space. The short cases
have 8 ids, and show whether memory levels off with the number of rows; the longest runs only when it is named.
"""

import argparse
import contextlib
import itertools
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from support.jobs import finish, read_stats, start_tokenmill, write_bare_model, write_job

TOKENS, VOCAB_SIZE = 128, 128_256
CASES = {
    "1m": {"rows": 1_000_000, "group_rows": 100_000},
    "10m": {"rows": 10_000_000, "group_rows": 100_000},
    "1m-one-group": {"rows": 1_000_000, "group_rows": 1_000_000},
    "10m-one-group": {"rows": 10_000_000, "group_rows": 10_000_000},
    **{f"{count}m-short": {"rows": count * 10**6, "group_rows": 10**6, "tokens": 8} for count in (2, 20, 100)},
    "1mb-column-n64": {"rows": 1000, "group_rows": 1000, "carried_bytes": 2**20, "n": 64},
}


def write_input(path, rows, group_rows, tokens, carried_bytes):
    rng, block_rows = np.random.default_rng(0), min(rows, 100_000)

    def block():
        ids = rng.integers(100, VOCAB_SIZE, block_rows * tokens, np.int32)
        columns = {"input_ids": pa.ListArray.from_arrays(np.arange(block_rows + 1, dtype=np.int32) * tokens, ids)}
        if carried_bytes:  # it compresses, so that 64 copies of it fit on the disk
            columns["document"] = [rng.bytes(64).hex() * (carried_bytes // 128) for _ in range(block_rows)]
        return pa.table(columns)

    distinct = [block() for _ in range(min(10, rows // block_rows))]  # more than a window, so no two meet in one
    blocks = itertools.cycle(distinct)
    # A Parquet page is read whole, and by default pyarrow would put 1,024 large values, a gigabyte, into one.
    with pq.ParquetWriter(path, distinct[0].schema, write_batch_size=8 if carried_bytes else None) as writer:
        for _ in range(rows // group_rows):
            writer.write_table(pa.concat_tables(itertools.islice(blocks, group_rows // block_rows)), group_rows)


def peak_memory_of_ranks(command):
    """The kernel's high-water mark of each, until the command ends."""
    peaks = {}
    while command.poll() is None:
        with contextlib.suppress(psutil.Error, OSError, IndexError):
            for process in psutil.Process(command.pid).children(recursive=True):
                if process.cmdline()[1:3] == ["-m", "tokenmill.launch.entry"]:
                    status = Path(f"/proc/{process.pid}/status").read_text()
                    peaks[process.pid] = int(status.split("VmHWM:")[1].split()[0]) / 1024
        time.sleep(0.1)
    return sorted(peaks.values(), reverse=True)


def measure(name, replicas, rows, group_rows, tokens=TOKENS, carried_bytes=0, n=1):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        job = write_job(folder, sampling={"max_tokens": tokens, "n": n, "temperature": 1}, replicas=replicas)
        write_bare_model(folder / "model", VOCAB_SIZE)
        write_input(folder / "prompts.parquet", rows, group_rows, tokens, carried_bytes)
        began, times_before = time.perf_counter(), os.times()
        command = start_tokenmill("run", job, "--quiet")
        peaks = peak_memory_of_ranks(command)
        finish(command)
        seconds, cpu_seconds = time.perf_counter() - began, sum(os.times()[2:4]) - sum(times_before[2:4])
        assert read_stats(folder / "out")["output_tokens"] == rows * n * tokens
    print(
        f"{name:15} {rows / seconds:7,.0f} rows/s from command to exit ({seconds:.1f} s, {cpu_seconds:.1f} CPU s), "
        f"peak MiB of the ranks: {', '.join(f'{peak:,.0f}' for peak in peaks)}; load average {os.getloadavg()[0]:.1f}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=[name for name in CASES if name != "100m-short"])
    parser.add_argument("--replicas", type=int, default=1)
    arguments = parser.parse_args()
    for name in arguments.cases:
        measure(name, arguments.replicas, **CASES[name])


if __name__ == "__main__":
    main()
