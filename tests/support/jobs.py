"""Writes small jobs, runs the real command on them, and reads what comes out."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from support.executors import FIRST_PLAIN_ID, answer
from support.models import TINY_EOS_ID, TINY_VOCAB_SIZE

ECHO = "support.executors:Echo"
TOKENMILL = [sys.executable, "-m", "tokenmill"]
UNUSED_ID = TINY_VOCAB_SIZE - 1
"""No prompt of `random_prompts` has it, so it can mark a row."""
_ROOT = Path(__file__).parents[2]


def environment(**variables):
    """Child processes can import `support`, and tokenmill from this tree."""
    path = [str(_ROOT / "runner"), str(_ROOT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(path)} | variables


def random_prompts(num_rows, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(FIRST_PLAIN_ID, UNUSED_ID, length).tolist() for length in rng.integers(3, 20, num_rows)]


def write_bare_model(folder, vocab_size=TINY_VOCAB_SIZE, context=512):
    """A config with no weights and no tokenizer: enough for `Echo`."""
    folder.mkdir(parents=True, exist_ok=True)
    config = {"vocab_size": vocab_size, "max_position_embeddings": context, "eos_token_id": TINY_EOS_ID}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_job(folder, rows=50, *, echo=None, **sections):
    """Write `folder`/job.yaml, whose output goes to `folder`/out, and return its path.

    `rows` is a count, a list of prompts or a table. `echo` holds the options of `Echo`, which runs the job unless
    `engine` names a model. Each of `sections` is merged into the section of that name.
    """
    folder.mkdir(parents=True, exist_ok=True)
    if not isinstance(rows, pa.Table):
        prompts = random_prompts(rows) if isinstance(rows, int) else rows
        rows = pa.table({"input_ids": pa.array(prompts, pa.list_(pa.int32()))})
    pq.write_table(rows, folder / "prompts.parquet")
    job = {"input": {"path": "prompts.parquet"}, "output": {"path": "out"}, "sampling": {"max_tokens": 8}}
    if "model" not in sections.get("engine", {}):
        job["engine"] = {"model": write_bare_model(folder / "model"), "backend": ECHO, "options": echo or {}}
    for name, value in sections.items():
        job[name] = job.get(name, {}) | value if isinstance(value, dict) else value
    (folder / "job.yaml").write_text(yaml.safe_dump(json.loads(json.dumps(job, default=str))))
    return folder / "job.yaml"


def start_tokenmill(*arguments, launcher=(), **variables):
    """Standard error is merged into standard output."""
    command = [*map(str, launcher), *TOKENMILL, *map(str, arguments)]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(command, env=environment(**variables), text=True, **pipes)


def finish(process, status=0, timeout=120):
    """Wait for the command, check its exit status unless that is None, and return what it printed."""
    try:
        output, _ = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert status in (None, process.returncode), f"exit status {process.returncode}, not {status}:\n{output}"
    return output


def tokenmill(*arguments, status=0, timeout=120, launcher=(), **variables):
    """Run a command to its end, with these environment variables, and return what it printed."""
    return finish(start_tokenmill(*arguments, launcher=launcher, **variables), status, timeout)


def wait_until(condition, timeout=90, describe=str):
    """The condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting after {timeout} s\n{describe()}"
        time.sleep(0.05)
    return value


def read_rows(out):
    """The results as dicts, in input order."""
    if not any(Path(out, "data").glob("*.parquet")):
        return []
    return pq.read_table(Path(out, "data")).sort_by([("row", "ascending"), ("sample", "ascending")]).to_pylist()


def read_stats(out):
    return json.loads(Path(out, "stats.json").read_text())


def assert_echoed(out, num_rows, *, n=1, max_tokens=8, errors=()):
    """The job is complete: each row and sample is there once, with `Echo`'s answer unless it is among `errors`."""
    results = read_rows(out)
    assert [(line["row"], line["sample"]) for line in results] == [(r, s) for r in range(num_rows) for s in range(n)]
    assert {line["row"] for line in results if line["finish_reason"] == "error"} == set(errors)
    for line in results:
        if line["finish_reason"] != "error":
            place = line["input_ids"], line["row"], line["sample"]
            assert line["output_ids"] == answer(*place, max_tokens=max_tokens, vocab_size=TINY_VOCAB_SIZE)
    assert Path(out, "_SUCCESS").exists()
