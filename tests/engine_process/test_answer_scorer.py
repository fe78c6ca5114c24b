"""A row's answers go to the executor one by one, and come back as its samples."""

import pyarrow as pa
import pytest

from tokenmill.engine_process.answer_scorer import AnswerScorer
from tokenmill.errors import JobFailed
from tokenmill.executors.batches import ANSWERS, REQUESTS, completion_schema, error_completion, pack_completions
from tokenmill.job.sampling import Sampling

SCHEMA = completion_schema(Sampling(logprobs=True, prompt_logprobs=True, top_logprobs=1))


def split(scorer, *answers):
    lines = [{"row": row, "input_ids": [5, 6], "max_tokens": 4, "answers": each} for row, each in enumerate(answers)]
    return scorer.split(pa.RecordBatch.from_pylist(lines, REQUESTS.append(ANSWERS))).to_pylist()


def scored(request, start=0):
    """Each token's log-probability is its negated id. By default, as an executor that ignores `score_from`."""
    ids = request["input_ids"]
    scores = {
        "logprobs": [-each for each in ids],
        "top_ids": [[each] for each in ids],
        "top_logprobs": [[0]] * len(ids),
    }
    line = {"row": request["row"], "sample": 0, "output_ids": [], "finish_reason": "length"}
    return line | {f"prompt_{name}": [None, *values[1:]][start:] for name, values in scores.items()}


def join(scorer, *lines):
    return scorer.join(pack_completions(lines, SCHEMA)).to_pylist()


@pytest.mark.parametrize("start", [0, 2])
def test_samples_come_together_and_in_order_beside_generated_rows(start):
    scorer = AnswerScorer()
    first, second, generated = split(scorer, [[7, 8, 9], [10]], None)
    assert (second["input_ids"], second["score_from"], second["max_tokens"]) == ([5, 6, 10], 2, 0)
    assert (generated["row"], generated["input_ids"], generated["max_tokens"]) == (1, [5, 6], 4)
    answer = {"row": 1, "sample": 0, "output_ids": [3], "finish_reason": "stop"}
    assert [line["row"] for line in join(scorer, scored(second, start), answer)] == [1]
    names = ("row", "sample", "output_ids", "logprobs", "top_ids", "finish_reason", "prompt_logprobs")
    assert [tuple(map(line.get, names)) for line in join(scorer, scored(first, start))] == [
        (0, 0, [7, 8, 9], [-7, -8, -9], [[7], [8], [9]], "stop", None),
        (0, 1, [10], [-10], [[10]], "stop", None),
    ]


def test_an_answer_that_fails_fails_its_row_as_one_line():
    scorer = AnswerScorer()
    first, second = split(scorer, [[7], [8]])
    (line,) = join(scorer, scored(first), error_completion(second["row"], "timeout", "late"))
    assert (line["row"], line["sample"], line["finish_reason"], line["error_code"]) == (0, 0, "error", "timeout")


def test_cancelling_a_row_cancels_each_of_its_answers():
    scorer = AnswerScorer()
    requests = split(scorer, [[7], [8]], None)
    assert scorer.cancel([0, 1]) == [request["row"] for request in requests]


def test_an_executor_that_leaves_out_scores_is_not_believed():
    scorer = AnswerScorer()
    (request,) = split(scorer, [[7, 8]])
    with pytest.raises(JobFailed, match="prompt_logprobs for every position"):
        join(scorer, scored(request, start=3))
