"""`tokenmill run` on the builtin engine, from Parquet to Parquet."""

import numpy as np
import pyarrow as pa
import pytest

from support.builtin import assert_greedy_matches, random_prompts
from support.jobs import read_rows, read_stats, tokenmill, write_job

NUM_DOCUMENTS, NUM_QUESTIONS = 12, 6


@pytest.mark.parametrize("replicas", [1, 3])
def test_greedy_answers_are_those_of_transformers(tmp_path, tiny_model, replicas):
    prompts = random_prompts(24, prefix=40)
    engine = {"model": tiny_model, "device": "cpu", "max_batch_size": 4}
    sampling = {"max_tokens": 12, "keep_stop": True}
    tokenmill("run", write_job(tmp_path, prompts, engine=engine, sampling=sampling, replicas=replicas))
    outputs = [line["output_ids"] for line in read_rows(tmp_path / "out")]
    assert_greedy_matches(tiny_model, prompts, outputs, max_new_tokens=12)


def shuffled_questions(as_chat):
    random = np.random.default_rng(0)
    documents = random.integers(ord("a"), ord("z"), (NUM_DOCUMENTS, 300)).repeat(NUM_QUESTIONS, axis=0)
    rows = random.permutation(np.hstack([documents, random.integers(ord("a"), ord("z"), (len(documents), 6))])).tolist()
    if as_chat:
        return pa.table({"messages": [[{"role": "user", "content": bytes(row).decode()}] for row in rows]})
    return rows


@pytest.mark.parametrize("as_chat", [False, True], ids=["ids", "chat"])
def test_planning_computes_each_document_once_and_changes_no_answer(tmp_path, tiny_model, as_chat):
    engine = {"model": tiny_model, "device": "cpu", "kv_tokens": 768}  # room for two documents
    reuse, answers = {}, {}
    for plan in (True, False):
        folder = tmp_path / str(plan)
        tokenmill("run", write_job(folder, shuffled_questions(as_chat), engine=engine, plan=plan))
        stats = read_stats(folder / "out")
        reuse[plan] = stats["reused_tokens"] / stats["prompt_tokens"]
        answers[plan] = [line["output_ids"] for line in read_rows(folder / "out")]
    assert reuse[True] > 0.9 * (1 - 1 / NUM_QUESTIONS) > 2 * reuse[False], reuse
    assert answers[True] == answers[False]
