"""`tokenmill run` on the builtin engine, from Parquet to Parquet."""

import numpy as np
import pyarrow as pa

from support.builtin import assert_greedy_matches
from support.jobs import read_rows, read_stats, tokenmill, write_job

NUM_DOCUMENTS, NUM_QUESTIONS = 12, 6


def shuffled_questions():
    random = np.random.default_rng(0)
    documents = random.integers(ord("a"), ord("z"), (NUM_DOCUMENTS, 300)).repeat(NUM_QUESTIONS, axis=0)
    rows = random.permutation(np.hstack([documents, random.integers(ord("a"), ord("z"), (len(documents), 6))])).tolist()
    return pa.table({"messages": [[{"role": "user", "content": bytes(row).decode()}] for row in rows]})


def test_planning_computes_each_document_once_and_the_answers_are_those_of_transformers(tmp_path, quick_model):
    def run(name, rows, **settings):
        """The prompts, their answers, and the share of prompt tokens that were reused."""
        engine = {"model": quick_model, "device": "cpu", "kv_tokens": 768}  # room for two documents
        settings |= {"engine": engine, "sampling": {"keep_stop": True}, "output": {"include_prompt": True}}
        tokenmill("run", write_job(tmp_path / name, rows, **settings))
        lines, stats = read_rows(tmp_path / name / "out"), read_stats(tmp_path / name / "out")
        prompts = [line["output_ids"][: line["num_prompt_tokens"]] for line in lines]
        answers = [line["output_ids"][line["num_prompt_tokens"] :] for line in lines]
        return prompts, answers, stats["reused_tokens"] / stats["prompt_tokens"]

    prompts, answers, reuse_in_chats = run("chats", shuffled_questions())
    _, planned, reuse_in_ids = run("ids", prompts)
    _, unplanned, reuse_by_chance = run("unplanned", prompts, plan=False, replicas=2)
    assert min(reuse_in_chats, reuse_in_ids) > 0.9 * (1 - 1 / NUM_QUESTIONS) > 2 * reuse_by_chance
    assert answers == planned == unplanned
    assert_greedy_matches(quick_model, prompts[:24], answers[:24], max_new_tokens=8)
