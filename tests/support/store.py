"""Drives the store as the run loop does, with made-up results and no processes."""

from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tokenmill.inputs.layout import lay_out
from tokenmill.job.spec import Job
from tokenmill.report.finish import finish_attempt
from tokenmill.rows.finish import result_schema
from tokenmill.store.attempt import begin_attempt
from tokenmill.store.bounds import Bounds
from tokenmill.store.fingerprint import Fingerprint
from tokenmill.store.folder import OutputFolder
from tokenmill.store.writer import PartWriter

FINGERPRINT = {"engine.backend": "builtin", "input prompt": "question"}


def make_job(out, n=1, **output):
    sections = {"input": {"path": "/nowhere"}, "output": {"path": out, **output}, "engine": {"model": "a/model"}}
    return Job.model_validate(sections | {"sampling": {"n": n, "temperature": 1}})


def _schema():
    """Of a job that carries a column `question`. The metadata stands for any that a job may have."""
    sections = {"input": {"path": "/nowhere"}, "output": {"path": "/nowhere", "text": False}}
    job = Job.model_validate(sections | {"engine": {"model": "a/model"}})
    schema = result_schema(job, lay_out(pa.schema({"question": pa.string()}), set(), job))
    return schema.with_metadata({"tokenmill.logprobs": "raw"})


SCHEMA = _schema()


def result_lines(rows, n=1, errors=()):
    def line(row, sample):
        ids = None if row in errors else [row * 7 + sample + step for step in range((row + sample) % 5)]
        return {
            "row": row,
            "sample": sample,
            "output_ids": ids,
            "finish_reason": "error" if ids is None else "length" if len(ids) == 4 else "stop",
            "error_code": "timeout" if ids is None else None,
            "error": f"row {row} took too long" if ids is None else None,
            "num_prompt_tokens": 10 + row % 3,
            "num_output_tokens": len(ids or ()),
            "question": f"What is {row}?",
        }

    return [line(int(row), sample) for row in rows for sample in range(n)]


def results(rows, n=1, errors=()):
    return pa.Table.from_pylist(result_lines(rows, n, errors), SCHEMA)


def fingerprint_of(job, settings):
    return Fingerprint(settings, Bounds.of(job.model_dump(mode="json"), 99, 100))


@contextmanager
def attempt_on(out, num_rows, *, n=1, num_ranks=2, fingerprint=FINGERPRINT, max_tokens=4, pad_id=None, **options):
    job = make_job(out, n)
    job = job.model_copy(update={"sampling": job.sampling.model_copy(update={"max_tokens": max_tokens})})
    job = job.model_copy(update={"input": job.input.model_copy(update={"pad_id": pad_id})})
    with begin_attempt(job, fingerprint_of(job, fingerprint), num_rows, num_ranks, **options) as attempt:
        yield attempt


def writer_for(attempt, rank=0, schema=SCHEMA, **output):
    return PartWriter(attempt.staging(rank), schema, make_job(attempt.out.path, **output).output)


def commit(writer, table):
    return np.concatenate([writer.add(table), writer.commit()]).tolist()


def missing_rows(attempt):
    return np.flatnonzero(attempt.committed.missing(0, attempt.committed.capacity))


def run(out, num_rows, *, n=1, errors=(), stop_after=None, **options):
    """Commit what is missing, shuffled over two ranks that commit twice each. Returns the rows run and the stats."""
    with attempt_on(out, num_rows, n=n, **options) as attempt:
        rows = np.random.default_rng(0).permutation(missing_rows(attempt))[:stop_after]
        writers = [writer_for(attempt, rank) for rank in range(2)]
        for writer, share in zip(writers * 2, np.array_split(rows, 4), strict=True):
            commit(writer, results(share, n, errors))
        return sorted(rows.tolist()), finish_attempt(attempt)


def stored_lines(out):
    """As a plain Parquet reader finds them, in input order."""
    lines = [line for part in OutputFolder(out).parts() for line in pq.ParquetFile(part).read().to_pylist()]
    return sorted(lines, key=lambda line: (line["row"], line["sample"]))


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
