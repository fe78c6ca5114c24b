"""Samples follow the model's distribution, and depend on nothing but their seed."""

import numpy as np
import pytest

from support.builtin import (
    ROUNDING_MARGIN,
    answers,
    assert_greedy_matches,
    complete,
    random_prompts,
    reference_logprobs,
)
from support.models import TINY_EOS_ID, TINY_VOCAB_SIZE, save_tiny_model

SAMPLED = {"max_tokens": 40, "temperature": 1.0, "top_p": 0.95, "n": 6, "repetition_penalty": 1.2, "logprobs": True}


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    """Its vocabulary is wider than a draw's lanes."""
    return save_tiny_model(tmp_path_factory.mktemp("wide"), with_tokenizer=False, vocab_size=9000)


def reference_distribution(model, tokens, temperature=1.0, top_k=None, top_p=None, min_p=None):
    import torch
    import transformers

    warpers = {"Temperature": temperature, "TopK": top_k, "TopP": top_p, "MinP": min_p}
    scores = torch.tensor(reference_logprobs(model, tokens)[-1:])
    for name, value in warpers.items():
        if value is not None:
            scores = getattr(transformers, f"{name}LogitsWarper")(value)(None, scores)
    return scores.double().softmax(1)[0].numpy()


def assert_frequencies_match(counts, probabilities):
    """A chi-squared test, with the rare outcomes in one bin."""
    assert not counts[probabilities == 0].any()
    expected = probabilities * counts.sum()
    is_rare = expected < 8
    counts, expected = (np.append(values[~is_rare], values[is_rare].sum()) for values in (counts, expected))
    freedom = len(counts) - 1
    assert freedom >= 4
    assert ((counts - expected) ** 2 / expected.clip(1e-9)).sum() < freedom + 4 * np.sqrt(2 * freedom)


@pytest.mark.parametrize(
    "filters",
    [
        {"temperature": 0.6},
        {"top_k": 12},
        {"temperature": 0.7, "top_p": 0.4},
        {"temperature": 1.5, "min_p": 0.15},
        {"temperature": 1.3, "top_k": 60, "top_p": 0.6},
        {"temperature": 1.2, "top_k": 200, "top_p": 0.5, "min_p": 0.07},
    ],
    ids=str,
)
def test_frequencies_match_the_distribution(wide_model, filters):
    (prompt,) = random_prompts(1)
    lines, _ = complete(wide_model, [prompt], {"max_tokens": 1, "n": 3000, **filters})
    counts = np.bincount(np.ravel(answers(lines)), minlength=9000)
    assert_frequencies_match(counts, reference_distribution(wide_model, prompt, **filters))


def test_a_second_token_has_noise_of_its_own(tiny_model):
    (prompt,) = random_prompts(1)
    lines, _ = complete(tiny_model, [prompt], {"max_tokens": 2, "n": 2000, "top_k": 3, "ignore_eos": True})
    first = reference_distribution(tiny_model, prompt, top_k=3)
    joint = np.zeros((TINY_VOCAB_SIZE, TINY_VOCAB_SIZE))
    for token in np.flatnonzero(first):
        joint[token] = first[token] * reference_distribution(tiny_model, [*prompt, token], top_k=3)
    pairs = np.ravel_multi_index(np.transpose(answers(lines)), joint.shape)
    assert_frequencies_match(np.bincount(pairs, minlength=joint.size), joint.ravel())


@pytest.mark.parametrize(
    ("engine", "preempts"),
    [({"max_batch_size": 4}, False), ({"max_batch_tokens": 9}, False), ({"kv_tokens": 320}, True)],
    ids=str,
)
def test_samples_do_not_depend_on_how_they_are_batched(tiny_model, engine, preempts):
    # Short answers first teach the scheduler to hope for too much.
    prompts = random_prompts(9, longest=30, prefix=20)
    options = [{"stop_ids": list(range(TINY_VOCAB_SIZE))}] * 5 + [None] * 4
    expected, _ = complete(tiny_model, prompts, SAMPLED, options)
    lines, counters = complete(tiny_model, prompts, SAMPLED, options, **engine)
    assert (counters["preemptions"] > 0) == preempts
    assert answers(lines) == answers(expected)
    for line, other in zip(lines, expected, strict=True):
        assert line["logprobs"] == pytest.approx(other["logprobs"], abs=1e-4)


def test_samples_share_one_prefill_and_differ_by_seed_row_and_sample(tiny_model):
    prompts, sampling = random_prompts(1, prefix=30) * 2, {**SAMPLED, "max_tokens": 8, "ignore_eos": True}
    lines, counters = complete(tiny_model, prompts, sampling, prefix_reuse=False)
    assert counters["prefill_tokens"] == 2 * len(prompts[0])
    reseeded, _ = complete(tiny_model, prompts, {**sampling, "seed": 1})
    assert len(set(map(tuple, answers(lines + reseeded)))) == 2 * 2 * 6
    fewer, _ = complete(tiny_model, prompts[:1], {**sampling, "n": 2})
    assert answers(fewer) == answers(lines)[:2]


def test_the_repetition_penalty_is_that_of_transformers(tiny_model):
    prompts = random_prompts(4, prefix=40)  # the penalty must see a reused prefix too
    lines, _ = complete(tiny_model, prompts, {"max_tokens": 24, "repetition_penalty": 1.5})
    assert_greedy_matches(tiny_model, prompts, answers(lines), max_new_tokens=24, repetition_penalty=1.5)
    assert answers(lines) != answers(complete(tiny_model, prompts, {"max_tokens": 24})[0])


@pytest.mark.parametrize(("presence", "frequency"), [(2.0, 0.0), (0.0, 1.0), (-2.0, 0.4)])
def test_presence_and_frequency_penalties_count_the_answer_alone(tiny_model, presence, frequency):
    prompts, plain = random_prompts(3), {"max_tokens": 48, "ignore_eos": True}
    lines, _ = complete(tiny_model, prompts, {**plain, "presence_penalty": presence, "frequency_penalty": frequency})
    assert answers(lines) != answers(complete(tiny_model, prompts, plain)[0])
    for prompt, answer in zip(prompts, answers(lines), strict=True):
        counts = np.zeros(TINY_VOCAB_SIZE)
        for token, logprobs in zip(
            answer, reference_logprobs(tiny_model, prompt + answer)[len(prompt) - 1 :], strict=False
        ):
            scores = logprobs - presence * (counts > 0) - frequency * counts
            assert scores.max() - scores[token] < ROUNDING_MARGIN
            counts[token] += 1


def test_min_tokens_holds_back_eos_and_stop_ids(tiny_model):
    prompts, stop_ids = random_prompts(6), list(range(3, 200))
    lines, _ = complete(tiny_model, prompts, {"max_tokens": 20, "min_tokens": 7, "stop_ids": stop_ids})
    ends = [TINY_EOS_ID, *stop_ids]
    assert_greedy_matches(tiny_model, prompts, answers(lines), max_new_tokens=20, min_new_tokens=7, eos_token_id=ends)
    assert min(map(len, answers(lines))) == 8
