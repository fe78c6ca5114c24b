from itertools import groupby

import numpy as np
import pyarrow as pa
import pytest

from support.data import make_job
from tokenmill.inputs.layout import lay_out
from tokenmill.rows.plan import plan
from tokenmill.rows.prefixes import STRIDE_TOKENS


def plan_of(columns, **sections):
    table, job = pa.table(columns), make_job("/no/input", **sections)
    return plan(pa.Table.from_batches(table.to_batches(37)), lay_out(table.schema, set(), job), job)


def assert_adjacent(keys):
    runs = [key for key, _ in groupby(keys) if key is not None]
    assert len(runs) == len(set(runs))


def random_tree(random):
    """Prompts that branch from each other at random places, shuffled."""
    prompts = [[]]
    for _ in range(random.integers(1, 300)):
        stem = prompts[random.integers(len(prompts))]
        stem = stem[: random.integers(len(stem) + 1)] if random.random() < 0.5 else stem
        prompts.append(stem + random.integers(3, 300, random.integers(0, 50)).tolist())
    return [prompts[index] for index in random.permutation(len(prompts))]


def as_text(ids):
    return "".join(f"{id_:03} " for id_ in ids)


FORMS = {
    "int32": lambda prompts: {"input_ids": pa.array(prompts, pa.list_(pa.int32()))},
    "uint16": lambda prompts: {"input_ids": pa.array(prompts, pa.list_(pa.uint16()))},
    "left-padded": lambda prompts: {
        "input_ids": [[2] * (999 - len(ids)) + ids for ids in prompts],
        "attention_mask": [[0] * (999 - len(ids)) + [1] * len(ids) for ids in prompts],
    },
    "text": lambda prompts: {"text": [as_text(ids) or None for ids in prompts]},
    "chat": lambda prompts: {
        "messages": [[{"role": "user", "content": as_text(part)} for part in (ids[:20], ids[20:])] for ids in prompts]
    },
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("seed", range(12))
def test_every_shared_prefix_is_adjacent_and_counted_once(seed, form):
    random = np.random.default_rng(seed)
    prompts = random_tree(random)
    columns = FORMS[form](prompts) | {
        "budget": random.integers(0, 2, len(prompts)) * random.integers(1, 500, len(prompts))
    }
    result = plan_of(columns, sampling={"max_tokens": {"column": "budget"}})
    assert sorted(result.order) == list(range(len(prompts)))
    assert np.array_equal(result.order, plan_of(columns, sampling={"max_tokens": {"column": "budget"}}).order)

    planned, seen = [prompts[index] for index in result.order], set()
    for length in range(STRIDE_TOKENS, max(map(len, prompts)) + 1, STRIDE_TOKENS):
        assert_adjacent(tuple(ids[:length]) if len(ids) >= length else None for ids in planned)
    for ids, budget, cost in zip(planned, columns["budget"][result.order], result.cost, strict=True):
        prefixes = {tuple(ids[:length]) for length in range(STRIDE_TOKENS, len(ids) + 1, STRIDE_TOKENS)}
        if budget == 0:
            assert cost == max(1, len(ids) - STRIDE_TOKENS * len(prefixes & seen))
        seen |= prefixes


def test_templated_rows_group_by_the_columns_in_order_of_use():
    random = np.random.default_rng(0)
    languages, documents = random.choice(["en", "fr"], 200), random.integers(0, 10, 200)
    columns = {
        "question": [f"question {number} " * 9 for number in range(200)],
        "document": [[f"page of document {number} " * 20] * 2 for number in documents],
        "language": languages,
    }
    template = [
        {"role": "system", "content": "Use {{ language }}."},
        {"role": "user", "content": "{{ document }} {{ question }}"},
    ]
    order = plan_of(columns, input={"template": template}).order
    assert_adjacent(languages[order])
    assert_adjacent(zip(languages[order], documents[order], strict=True))


def test_chunks_can_be_cut_between_documents_under_one_system_prompt():
    random = np.random.default_rng(0)
    documents = random.permutation(np.arange(8).repeat(5))
    prompts = [[1] * 100 + [10 + document] * 100 + random.integers(3, 300, 40).tolist() for document in documents]
    assert plan_of({"input_ids": prompts}).shares_prefix.tolist() == [False, True, True, True, True] * 8


@pytest.mark.parametrize("option", ["max_tokens", "n"])
def test_costly_rows_start_first_even_under_a_shared_prefix(option):
    amounts = np.random.default_rng(0).permutation(200) + 100
    prompts = [[1] * 64 + [number] for number in range(200)]
    result = plan_of({"input_ids": prompts, "k": amounts}, sampling={option: {"column": "k"}, "temperature": 1})
    assert amounts[result.order[:40]].mean() > amounts[result.order[-40:]].mean() + 50
    assert np.flatnonzero(amounts[result.order] == amounts.max())[0] < 2


def test_prefill_and_decode_are_spread_evenly():
    random = np.random.default_rng(0)
    lengths, budgets = np.repeat([1000, 20], 400), np.repeat([10, 500], 400)
    prompts = [random.integers(3, 300, length) for length in lengths]
    order = plan_of({"input_ids": prompts, "k": budgets}, sampling={"max_tokens": {"column": "k"}}).order
    assert all(18 <= count <= 22 for count in (lengths[order] == 1000).reshape(20, 40).sum(axis=1))


def test_equal_rows_and_unplanned_jobs_keep_their_order():
    assert plan_of({"input_ids": [[number] * 40 for number in range(99)]}).order.tolist() == list(range(99))
    prompts = random_tree(np.random.default_rng(1))
    assert plan_of({"input_ids": prompts}, plan=False).order.tolist() == list(range(len(prompts)))


def test_bad_rows_and_options_do_not_stop_planning():
    columns = {"input_ids": [None, [], [None] * 40, [2**40] * 40], "k": ["many", None, "-1", "2"]}
    result = plan_of(columns, sampling={"max_tokens": {"column": "k"}})
    assert sorted(result.order) == [0, 1, 2, 3] and (result.cost >= 1).all()
