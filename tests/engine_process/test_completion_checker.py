"""An executor that breaks its protocol is told how."""

import pyarrow as pa
import pytest

from tokenmill.engine_process.completion_checker import CompletionChecker
from tokenmill.errors import JobFailed
from tokenmill.executors.batches import completion_schema, error_completion, pack_completions
from tokenmill.job.sampling import Sampling

SAMPLING = Sampling(n=2, temperature=1)


def line(row, sample, **changes):
    return {"row": row, "sample": sample, "output_ids": [5], "finish_reason": "stop"} | changes


def packed(*lines):
    return pack_completions(lines, completion_schema(SAMPLING))


@pytest.fixture
def checker():
    checker = CompletionChecker(SAMPLING)
    checker.in_flight.update([0, 1, 2])
    return checker


def test_answers_and_errors_settle_their_rows_and_streamed_tokens_do_not(checker):
    checker.check(packed())
    checker.check(packed(line(2, 1, finish_reason=None)))
    checker.check(packed(line(1, 0), line(1, 1, output_ids=[]), error_completion(0, "refused", "no")))
    assert checker.in_flight == {2}


@pytest.mark.parametrize(
    ("completions", "cause"),
    [
        (None, "must return a RecordBatch"),
        (pa.table(packed(line(0, 0), line(0, 1))), "must return a RecordBatch"),
        (pa.RecordBatch.from_pylist([line(0, 0), line(0, 1)]), "of completion_schema"),
        (packed(line(0, None)), "no sample"),
        (packed(line(0, 0), line(0, 1, finish_reason="eos")), "'eos'"),
        (packed(line(0, 0, finish_reason="error")), "error_code"),
        (packed(line(0, 0), line(0, 1, output_ids=None)), "no output_ids"),
        (packed(line(3, 0), line(3, 1)), "not in flight"),
        (packed(*[line(0, 0), line(0, 1)] * 2), "twice"),
        (packed(line(0, 1), line(0, 0)), "in order"),
        (packed(line(0, 0), line(1, 0), line(0, 1), line(1, 1)), "together"),
        (packed(line(0, 0)), "all of its 2 samples"),
    ],
)
def test_a_breach_is_named(checker, completions, cause):
    with pytest.raises(JobFailed, match=cause):
        checker.check(completions)
