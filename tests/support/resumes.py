"""Runs attempts in this process, quickly enough to try hundreds, on an executor that every setting bears on."""

import zlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from support.executors import Echo
from support.models import TINY_EOS_ID
from tokenmill.cluster.placement import RankHost
from tokenmill.errors import ErrorCode
from tokenmill.executors.batches import error_completion, pack_completions
from tokenmill.job.load import load_job
from tokenmill.rows.finish import Finisher
from tokenmill.rows.prepare import Preparer
from tokenmill.runtime.options import RunOptions
from tokenmill.runtime.preflight import preflight
from tokenmill.store.attempt import begin_attempt
from tokenmill.store.files import TrackedFile
from tokenmill.store.writer import PartWriter

SENSITIVE = "support.resumes:Sensitive"


class Sensitive(Echo):
    """Its answers depend on every byte of the weights, end by themselves now and then, and need room in the cache."""

    def __init__(self, setup, cache_tokens=None):
        seed = zlib.crc32((setup.model.folder / "model.safetensors").read_bytes(), setup.sampling.seed)
        super().__init__(setup.model_copy(update={"sampling": setup.sampling.model_copy(update={"seed": seed})}))
        self._cache_tokens = setup.engine.kv_tokens or cache_tokens or 10**6
        self.limits = self.limits.with_cache(self._cache_tokens)

    def _complete(self, requests):
        prompts = dict(
            zip(requests["row"].to_pylist(), pc.list_value_length(requests["input_ids"]).to_pylist(), strict=True)
        )
        lines, too_large = super()._complete(requests).to_pylist(), {}
        for line in lines:
            ids = line["output_ids"]
            if ends := [position for position, token in enumerate(ids) if token % 9 == 0]:
                line |= {"output_ids": [*ids[: ends[0]], TINY_EOS_ID], "finish_reason": "stop"}
            if prompts[line["row"]] + len(line["output_ids"]) > self._cache_tokens:
                too_large[line["row"]] = f"it does not fit in {self._cache_tokens} tokens"
        lines = [line for line in lines if line["row"] not in too_large]
        errors = [error_completion(row, ErrorCode.KV_CACHE_TOO_SMALL, text) for row, text in too_large.items()]
        return pack_completions(lines + errors, self._schema)


@pytest.fixture
def digested(monkeypatch):
    """The name of each file that is read for its digest."""
    names, take_digest = [], TrackedFile.take_digest

    def spy(file, *arguments):
        names.extend([] if file.digest else [file.name])
        return take_digest(file, *arguments)

    monkeypatch.setattr(TrackedFile, "take_digest", spy)
    return names


def run_here(job_file, *overrides, killed_after=None, gpus=(), **options):
    """Returns the rows that it committed. If it is killed after so many, it leaves no record of its end.

    Its cache holds a token for each GiB of a GPU.
    """
    job = load_job(job_file, overrides)
    ready = preflight(job, RunOptions(**options), [RankHost("here", gpus)])
    dataset, setup, rows = ready.dataset, ready.resolved.setup, []
    with begin_attempt(job, ready.fingerprint, dataset.num_rows, 1, **options) as attempt:
        executor = Sensitive(setup, sum(gpu.memory_gb for gpu in gpus))
        finisher = Finisher(job, dataset.layout, setup.model)
        preparer = Preparer(job, dataset.layout, setup.model, executor.limits)
        writer = PartWriter(attempt.staging(0), finisher.schema, job.output)
        writer.note_limits(ready.resolved.blueprint.limits, executor.limits)
        for window in dataset.windows(attempt.committed.missing):
            shuffled = np.random.default_rng(len(window)).permutation(len(window))
            chunk = window.take(np.sort(shuffled[: None if killed_after is None else killed_after - len(rows)]))
            if not len(chunk):
                break
            prepared = preparer.prepare(chunk)
            finisher.hold(prepared)
            answers = pa.Table.from_batches([prepared.errors, executor._complete(prepared.requests)])
            for finished in finisher.finish(answers.combine_chunks().to_batches()[0]):
                writer.add(finished.results, finished.completions, finished.truncated_rows)
            writer.commit()
            rows += chunk["row"].to_pylist()
        if killed_after is None:
            attempt.end()
        else:
            attempt.files.close(patience_seconds=60)  # so that what becomes of the next attempt is not left to chance
    return rows
