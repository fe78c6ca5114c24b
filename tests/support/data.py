"""Takes a job through the data path in this process, with scripted answers in place of an engine."""

import json

import pyarrow as pa
import pyarrow.parquet as pq

from support.models import TINY_VOCAB_SIZE
from tokenmill.checkpoint.locate import locate_model
from tokenmill.executors.batches import completion_schema, pack_completions, unpack_requests
from tokenmill.executors.protocol import Limits
from tokenmill.inputs.arrays import take_rows
from tokenmill.inputs.dataset import open_dataset
from tokenmill.job.load import load_job
from tokenmill.rows.finish import Finisher
from tokenmill.rows.plan import plan
from tokenmill.rows.prepare import Preparer

CONTEXT = 64
LIMITS = Limits(TINY_VOCAB_SIZE, CONTEXT, CONTEXT, 8)
ROOMY = Limits(TINY_VOCAB_SIZE, 8192, 8192, 8)


def make_job(path, model="/no/model", **sections):
    job = {"input": {"path": path}, "output": {"path": "/no/output"}, "engine": {"model": model}}
    for name, value in sections.items():
        job[name] = job.get(name, {}) | value if isinstance(value, dict) else value
    return load_job(job)


def write_parquet(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)
    return path


def write_lines(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_input(path, wanted=None, **sections):
    """The rows as the coordinator reads them."""
    return [row for window in open_dataset(make_job(path, **sections)).windows(wanted) for row in window.to_pylist()]


def echo(request):
    """Each sample answers with the prompt as the engine got it."""
    line = {"output_ids": request.input_ids.tolist(), "finish_reason": "length"}
    return [line] * request.sampling.num_samples


def run_table(job, answer=echo, limits=LIMITS):
    """The results in input order. `answer` gives the completions of a request."""
    dataset, model = open_dataset(job), locate_model(job.engine)
    preparer, finisher = Preparer(job, dataset.layout, model, limits), Finisher(job, dataset.layout, model)
    results = []
    for window in dataset.windows():
        prepared = preparer.prepare(take_rows(window, plan(window, dataset.layout, job).order))
        finisher.hold(prepared)
        lines = [
            {"row": request.row, "sample": sample, **line}
            for request in unpack_requests(prepared.requests, job.sampling)
            for sample, line in enumerate(answer(request))
        ]
        for completions in (pack_completions(lines, completion_schema(job.sampling)), prepared.errors):
            results += [done.results for done in finisher.finish(completions)]
    assert finisher.held_bytes == 0
    return pa.concat_tables(results).sort_by([("row", "ascending"), ("sample", "ascending")])


def prompts_of(path, model, limits=LIMITS, **sections):
    """For each row, the ids that reach the engine, or else its error code."""
    results = run_table(make_job(path, model, **sections), limits=limits).to_pylist()
    return [result["error_code"] or result["output_ids"] for result in results]


def texts_of(path, model, **sections):
    """For each row, the text that reaches the engine, or else its error."""
    results = run_table(make_job(path, model, **sections), limits=ROOMY).select(["error_code", "error", "output_text"])
    return [
        f"{code}: {error}" if code else text for code, error, text in zip(*results.to_pydict().values(), strict=True)
    ]
