"""Drafts change no result, and `auto` drafts only where that pays."""

from unittest import mock

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from support.builtin import answers, complete, drain, make_requests, make_setup, random_prompts
from support.families import save_model
from support.models import save_tiny_model
from support.shards import complete_sharded
from support.speculation import COLUMNS, OPTIONS, assert_same_results, drafting_from
from tokenmill.executors import builtin
from tokenmill.executors.batches import Request
from tokenmill.executors.builtin.scheduling.drafts import Drafts
from tokenmill.executors.builtin.scheduling.layout import KvNeed, lay_out
from tokenmill.executors.builtin.scheduling.pages import PagePool
from tokenmill.executors.builtin.scheduling.rows import Row
from tokenmill.executors.builtin.scheduling.scheduler import Policy, Scheduler
from tokenmill.executors.builtin.scheduling.slots import Slots
from tokenmill.executors.builtin.scheduling.step import Step, build_step
from tokenmill.executors.builtin.scheduling.tiles import TileSizes, make_tiles
from tokenmill.executors.builtin.speculation.ngrams import NgramDrafter
from tokenmill.executors.builtin.speculation.payoff import Payoff, StepCost
from tokenmill.executors.builtin.speculation.speculator import Speculator
from tokenmill.job.sampling import Sampling

SCORED = {"max_tokens": 40, "logprobs": True, "top_logprobs": 2}
LAYOUT = lay_out([KvNeed(32, 8, 128, 128, 1)] * 32, 8192, 8192)  # Llama 8B's in FP8


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize("by_halves", [False, True], ids=["in step", "by halves"])
def test_drafts_change_no_result_with_any_option(model, by_halves):
    prompts, sampling = random_prompts(len(OPTIONS), longest=20, prefix=200), SCORED | {"columns": COLUMNS}
    # Stops that fall among accepted drafts.
    tokens = answers(complete(model, prompts[:1], SCORED, speculation="none")[0])[0]
    stops = [{"stop_ids": [tokens[9]]}, {"stop_sequences": [tokens[11:13]]}, {"stop_ids": tokens[4:9], "min_tokens": 7}]
    prompts, options = prompts + prompts[:1] * 3, OPTIONS + stops
    plain, plain_counters = complete(model, prompts, sampling, options, speculation="none")
    assert [line["finish_reason"] for line in plain[-3:]] == ["stop"] * 3

    with drafting_from(plain, by_halves) as moves:
        drafted, counters = complete(model, prompts, sampling, options, speculation="ngram")
    assert_same_results(drafted, plain)
    assert counters["draft_tokens"] > counters["accepted_draft_tokens"] > 0.4 * sum(map(len, answers(plain)))
    assert len(moves) > 5
    assert (by_halves or counters["shared_prefix_tiles"]) and "draft_tokens" not in plain_counters


@pytest.mark.parametrize("model_type", ["gemma3_text", "qwen3_5_text", "deepseek_v3", "gpt2"])
def test_drafts_change_no_result_on_any_cache_or_when_preempted(tmp_path, model_type):
    model = save_model(tmp_path, model_type)
    prompts, sampling = (
        random_prompts(16, longest=4) + random_prompts(8, longest=20, prefix=16),
        SCORED | {"max_tokens": 70},
    )
    options = [{"stop_ids": list(range(384))}] * 16 + [
        {"ignore_eos": True}
    ] * 8  # short answers make the scheduler hope
    plain, _ = complete(model, prompts, sampling, options, speculation="none")
    with drafting_from(plain, by_halves=True) as moves:
        drafted, counters = complete(model, prompts, sampling, options, speculation="ngram", kv_tokens=384)
        assert_same_results(drafted, plain)
        assert counters["preemptions"] and counters["accepted_draft_tokens"] > 250
        assert len(moves) > 20 or model_type == "qwen3_5_text"


def test_drafts_change_no_result_when_sharded(model):
    prompts, sampling = random_prompts(4), SCORED | {"temperature": 0.7, "max_tokens": 20}
    plain, _ = complete(model, prompts, sampling, speculation="none")
    with drafting_from(plain, by_halves=True) as moves:
        assert_same_results(complete_sharded(model, prompts, sampling, speculation="ngram", tensor_parallel=2), plain)
    assert moves


def test_a_later_turn_reuses_an_answer_and_none_of_its_wrong_drafts(model):
    prompts, sampling = random_prompts(6), {"max_tokens": 40, "ignore_eos": True, "logprobs": True}
    first, _ = complete(model, prompts, sampling, speculation="none")
    later = [prompt + answer + [7] for prompt, answer in zip(prompts, answers(first), strict=True)]
    with drafting_from(first) as moves:
        executor = builtin.load(make_setup(model, sampling, speculation="ngram"))
        for turn in (prompts, later):
            executor.submit(make_requests(turn, 40))
            lines = drain(executor, len(turn))
    assert len(moves) > 5
    assert all(line["num_reused_tokens"] > len(prompt) for line, prompt in zip(lines, prompts, strict=True))
    assert_same_results(lines, complete(model, later, sampling, speculation="none")[0])


def test_a_wrong_draft_that_overflows_does_not_fail_its_row(tmp_path):
    model = save_tiny_model(tmp_path, tie_word_embeddings=False)
    prompts, sampling = random_prompts(3), SCORED | {"max_tokens": 12, "ignore_eos": True}
    plain, _ = complete(model, prompts, sampling, speculation="none")
    unused = min(set(range(3, 100)).difference(*prompts, *answers(plain)))
    for path in model.glob("*.safetensors"):
        weights = {name: weight.clone() for name, weight in load_file(path).items()}
        if "model.embed_tokens.weight" in weights:
            weights["model.embed_tokens.weight"][unused] = np.inf
            save_file(weights, path)

    def propose(_, slots, least_chance):
        return Drafts(np.full((len(slots), 1), unused), np.ones((len(slots), 1)))

    with mock.patch.object(NgramDrafter, "propose", propose):
        (*drafted, spoilt), counters = complete(model, [*prompts, [unused]], sampling, speculation="ngram")
    assert_same_results(drafted, plain)
    assert (counters["preemptions"], spoilt["error_code"]) == (3, "no_token")


def test_auto_drafts_a_repeated_answer_but_not_fresh_text_nor_with_random_weights(model):
    def run(sampling, speculation="auto", **engine):
        with mock.patch.object(Payoff, "_pace", return_value=1.0):  # in place of the clock
            return complete(
                model,
                [[5, 6, 7]] * 4,
                {"max_tokens": 60, "ignore_eos": True} | sampling,
                speculation=speculation,
                max_batch_size=1,
                **engine,
            )

    lines, counters = run({})
    assert answers(lines) == answers(run({}, speculation="none")[0])
    assert counters["accepted_draft_tokens"] > 80
    assert "draft_tokens" not in run({"temperature": 5.0})[1]
    assert "draft_tokens" not in run({}, weights="random")[1]


def running(prompts, answers, n=1):
    """Slots that hold these rows' samples, in order."""
    slots = Slots(16, LAYOUT, PagePool(500))
    scheduler = Scheduler(slots, Policy(8192))
    for number, prompt in enumerate(prompts):
        scheduler.add(Row(Request(number, np.array(prompt, np.int32), 50, Sampling(n=n, temperature=1))))
    scheduler.schedule()
    for slot, answer in enumerate(answers):
        for token in answer:
            slots.add_token(np.array([slot]), np.array([token]))
    return slots


def proposed(slots, count):
    drafts = NgramDrafter(slots, 1000).propose(np.arange(count), 0.001)
    return [tokens[chances > 0].tolist() for tokens, chances in zip(*drafts[:2], strict=True)]


def test_ngrams_come_from_the_prompt_the_answer_the_siblings_and_if_longer_from_other_rows():
    text = list(range(100, 120))
    assert proposed(running([[*text, 1]], [text[3:5]]), 1) == [text[5:12]]
    assert proposed(running([[*text, 1, text[3]]], [text[4:5]]), 1) == [text[5:12]]
    assert proposed(running([[1]], [[*text, 1, *text[3:5]]]), 1) == [text[5:12]]
    assert proposed(running([[1]], [text[:8], [2, *text[3:5]]], n=2), 2) == [[], text[5:8]]
    assert proposed(running([[1], [2], [3]], [text[:8], text[3:5], text[1:5]]), 3) == [[], [], text[5:8]]


def test_the_longest_ngram_decides():
    assert proposed(running([[1, 2, 3, 4, 50, 9, 9, 3, 4, 60, 8]], [[1, 2, 3, 4]]), 1)[0][0] == 50


def payoff_after(num_sequences, context, chance, drafting_slowdown=None):
    payoff = Payoff(StepCost(LAYOUT, 256, 8 * 10**9, num_layers=32))
    none, each = np.zeros((0, 5), np.int32), np.arange(num_sequences)
    step = Step(
        each, each, each, none, make_tiles(each, 1, each, 0, each * 0 + context), none, none, none, each, each, each
    )
    for _ in range(8):
        payoff.record_step(step, False, 0.01)
        payoff.record_chances(np.full((64, 3), chance).cumprod(1))
        if drafting_slowdown:
            payoff.record_step(step, True, 0.01 * drafting_slowdown)
    return payoff, step


@pytest.mark.parametrize(
    ("num_sequences", "context", "chance", "pays"),
    [
        (8, 100, 0.4, True),
        (128, 6000, 0.4, True),
        (4096, 100, 0.4, False),
        (4096, 100, 0.8, False),
        (8, 100, 0.05, False),
    ],
)
def test_drafts_pay_in_small_batches_and_long_contexts(num_sequences, context, chance, pays):
    assert (payoff_after(num_sequences, context, chance)[0].least_chance(num_sequences) is not None) == pays


@pytest.mark.parametrize(("num_sequences", "context", "pays"), [(1, 100, True), (64, 100, False), (128, 6000, True)])
def test_at_the_end_drafts_must_speed_the_slowest_sequence_or_save_reading_the_cache(num_sequences, context, pays):
    payoff, _ = payoff_after(num_sequences, context, 0.5)
    assert payoff.least_chance(num_sequences) is not None
    assert (payoff.least_chance(num_sequences, is_ending=True) is not None) == pays


@pytest.mark.parametrize(("youngest", "num_waiting", "is_ending"), [(20, 0, True), (20, 1, False), (2, 0, False)])
def test_a_job_is_ending_only_once_no_row_waits_or_has_just_started(youngest, num_waiting, is_ending):
    slots, payoff = running([[1], [2]], [range(20), range(youngest)]), mock.Mock(Payoff)
    speculator = Speculator(slots, NgramDrafter(slots, 1000), payoff, free_tokens=0)
    step, readout = build_step(slots, np.arange(2), [], TileSizes(16, 16))
    while not payoff.least_chance.called:
        speculator.record_step(step, readout, False, num_waiting)
    payoff.least_chance.assert_called_once_with(2, False, False, is_ending)


def test_drafts_that_the_clock_shows_to_be_slower_are_given_up_and_tried_again_later():
    payoff, step = payoff_after(8, 100, 0.4, drafting_slowdown=2)
    assert payoff.least_chance(8) is None
    for _ in range(600):
        payoff.record_step(step, False, 0.01)
    assert payoff.least_chance(8) is not None
