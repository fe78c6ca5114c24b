"""Sets a job up for the requests of an OpenAI batch file, so that its engine prepares for just what they ask."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tokenmill.errors import InvalidJob
from tokenmill.inputs.dataset import Dataset
from tokenmill.job.spec import Job
from tokenmill.rows.openai_requests import BatchRequest, read_requests
from tokenmill.runtime.resolve import Resolved

_UNTIL_THE_CONTEXT_ENDS = 2**31 - 1


def fit_to_batch(job: Job, dataset: Dataset, resolve: Callable[[Job], Resolved]) -> tuple[Job, Resolved]:
    """What the engine cannot do is left out, and fails the rows that ask for it. Other jobs resolve as they are."""
    if dataset.layout.kind != "openai":
        return job, resolve(job)
    job, (options, top_logprobs) = _with_openais_defaults(job), _survey(dataset)
    needs: list[dict[str, Any]] = [{"columns": {option: "body"}} for option in sorted(options)]
    needs += [{"logprobs": True}] * bool(top_logprobs)
    needs += [{"top_logprobs": count} for count in sorted(top_logprobs) if count > job.sampling.top_logprobs]
    with suppress(InvalidJob):
        return (fitted := _with(job, *needs)), resolve(fitted)
    resolved = resolve(job)
    for need in needs:
        with suppress(InvalidJob):
            resolved, job = resolve(fitted := _with(job, need)), fitted
    return job, resolved


def _with_openais_defaults(job: Job) -> Job:
    sampling, defaults = job.sampling, dict[str, Any]()
    if "max_tokens" not in sampling.model_fields_set:
        defaults["max_tokens"] = _UNTIL_THE_CONTEXT_ENDS
    if sampling.temperature is None and sampling.beam_width == 1 and not sampling.from_model:
        defaults["temperature"] = 1.0
    return _with(job, defaults)


def _survey(dataset: Dataset) -> tuple[set[str], set[int]]:
    """The options that any request has, and the values of `top_logprobs`."""
    options, top_logprobs = set[str](), set[int]()
    for window in dataset.windows():
        for batch in window.to_batches(max_chunksize=256):
            requests = [each for each in read_requests(batch) if isinstance(each, BatchRequest)]
            options.update(*(request.options for request in requests))
            top_logprobs.update(request.top_logprobs for request in requests if request.top_logprobs is not None)
    return options, top_logprobs


def _with(job: Job, *changes: dict[str, Any]) -> Job:
    sampling = job.sampling
    for change in changes:
        sampling = sampling.model_copy(update=change | {"columns": sampling.columns | change.get("columns", {})})
    return job.model_copy(update={"sampling": sampling})
