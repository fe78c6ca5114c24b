"""Times rollout jobs against plain ones.

    PYTHONPATH=tests python benchmarks/rollouts.py calls    # calls a second and memory, on an instant executor
    PYTHONPATH=tests python benchmarks/rollouts.py gpu      # one call against a plain job, and a chat of four turns

`calls` has prompts and answers of 128 ids, or chats of that length. `gpu` is 8B FP8 with random weights.
"""

import argparse
import contextlib
import os
import tempfile
import time
from pathlib import Path

import gpu_workloads
import numpy as np
import psutil
import pyarrow as pa

from support.jobs import ECHO, finish, read_stats, start_tokenmill, write_bare_model, write_job
from support.models import SMOLLM

TOKENS, VOCAB_SIZE = 128, 128_256
PROCESSES = {"tokenmill.launch.entry": "rank", "tokenmill.rollout.worker": "worker"}


def write_rollout_job(folder, function, rows):
    settings = {"rollout": f"support.rollouts:{function}", "sampling": {"max_tokens": TOKENS}, "replicas": 1}
    random = np.random.default_rng(0)
    if function == "chat":
        words = random.choice(["red", "green", "stone", "river", "seven", "quiet"], (rows, TOKENS - 30))
        table = pa.table({"question": [" ".join(each) for each in words.tolist()]})
        return write_job(folder, table, engine={"model": SMOLLM, "backend": ECHO}, **settings)
    ids = random.integers(100, VOCAB_SIZE, rows * TOKENS, np.int32)
    prompts = pa.ListArray.from_arrays(np.arange(rows + 1, dtype=np.int32) * TOKENS, ids)
    job = write_job(folder, pa.table({"input_ids": prompts}), input={"window_mb": 16}, **settings)
    write_bare_model(folder / "model", VOCAB_SIZE, context=8 * TOKENS)
    return job


def watch(command):
    """The peak MiB and the CPU seconds of the rank and of the worker, until the command ends."""
    seen = {}
    while command.poll() is None:
        with contextlib.suppress(psutil.Error, OSError, IndexError):
            for process in psutil.Process(command.pid).children(recursive=True):
                if role := PROCESSES.get(process.cmdline()[2]):
                    peak = int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0])
                    seen[role] = f"{role} {peak / 1024:.0f} MiB and {sum(process.cpu_times()[:2]):.1f} CPU s"
        time.sleep(0.1)
    return ", ".join(seen.values())


def time_calls(cases):
    for case in cases or ["once:100000", "once:1000000", "four_turns:25000", "chat:100000"]:
        function, rows = case.split(":")
        with tempfile.TemporaryDirectory() as folder:
            command = start_tokenmill("run", write_rollout_job(Path(folder), function, int(rows)), "--quiet")
            usage = watch(command)
            finish(command)
            stats = read_stats(Path(folder, "out"))
        calls = int(rows) * (4 if function == "four_turns" else 1)
        assert stats["counters"]["generated_tokens"] == calls * TOKENS
        rate = calls / stats["generation_seconds"]
        print(f"{case:18} {rate:7,.0f} calls/s; {usage}; load average {os.getloadavg()[0]:.1f}", flush=True)


def run_on_gpu(workload, *overrides):
    with tempfile.TemporaryDirectory() as folder:
        stats = gpu_workloads.run(workload, overrides, Path(folder))
    assert not stats["error_rows"], stats["errors"]
    return stats


def time_gpu(cases, overrides):
    cases = cases or ["once:3072", "four_turns:768"]
    for function, rows in (case.split(":") for case in cases):
        rollout = f"rollout=support.rollouts:{function}"
        if function == "once":
            workload = f"8b-fp8:{TOKENS}/{TOKENS}:{rows}"
            plain, once = (
                run_on_gpu(workload, *overrides, *more)["output_tokens_per_second"] for more in ([], [rollout])
            )
            print(f"plain {plain:,.0f} tokens/s, rollout of one call {once:,.0f}: {once / plain:.1%}", flush=True)
        else:
            # A long job in small: the cache holds a quarter of the finished chats, and the batch a third.
            turn = 100
            small = f"engine.kv_tokens={int(rows) * 2 * turn}", f"engine.max_batch_size={int(rows) // 3}"
            stats = run_on_gpu(f"8b-fp8:{turn}/{turn}:{rows}", *small, *overrides, rollout)
            computed = stats["prompt_tokens"] - stats["reused_tokens"] + stats["output_tokens"]
            distinct = int(rows) * 8 * turn
            rate, preemptions = stats["output_tokens_per_second"], stats["counters"]["preemptions"]
            print(
                f"four turns: each token was computed {computed / distinct:.2f} times (2.50 without reuse), "
                f"at {rate:,.0f} tokens/s, with {preemptions} preemptions"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=["calls", "gpu"])
    parser.add_argument("cases", nargs="*", metavar="FUNCTION:ROWS", help="once, four_turns or, for calls, chat")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="for gpu, as for tokenmill run")
    arguments = parser.parse_args()
    if arguments.kind == "calls":
        time_calls(arguments.cases)
    else:
        time_gpu(arguments.cases, arguments.set)


if __name__ == "__main__":
    main()
