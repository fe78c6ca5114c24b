"""Log-probabilities are those of transformers."""

import numpy as np
import pytest

from support.builtin import complete, random_prompts, reference_logprobs
from support.models import TINY_VOCAB_SIZE

EVERYTHING = {"logprobs": True, "top_logprobs": 3, "prompt_logprobs": True}
PROMPTS = [[7], *random_prompts(4, prefix=40)]


def assert_scores_match(model, prompts, lines, temperature=1.0):
    for line in lines:
        prompt = prompts[line["row"]]
        tokens = prompt + line["output_ids"]
        reference = reference_logprobs(model, tokens)[:-1] / temperature
        reference -= np.logaddexp.reduce(reference, axis=1, keepdims=True)
        names = ("logprobs", "top_ids", "top_logprobs")
        assert [(line[f"prompt_{name}"][0], len(line[f"prompt_{name}"])) for name in names] == [(None, len(prompt))] * 3
        chosen, top_ids, top = (line[f"prompt_{name}"][1:] + line[name] for name in names)
        assert chosen == pytest.approx(reference[range(len(reference)), tokens[1:]], abs=2e-4)
        for ids, values, expected in zip(top_ids, top, reference, strict=True):
            assert values == pytest.approx(np.sort(expected)[:-4:-1], abs=2e-4)
            assert values == pytest.approx(expected[ids], abs=2e-4)


@pytest.mark.parametrize(
    ("options", "engine"),
    [
        ({"max_tokens": 6}, {}),
        ({"max_tokens": 6}, {"max_batch_tokens": 13}),
        ({"max_tokens": 0}, {"max_batch_tokens": 13}),
        ({"max_tokens": 0}, {"max_batch_size": 1}),
        ({"max_tokens": 0, "beam_width": 2}, {}),
        ({"max_tokens": 6, "beam_width": 2}, {"max_batch_tokens": 13}),
        ({"max_tokens": 6, "n": 3, "temperature": 0.5, "top_k": 5}, {"max_batch_size": 2}),
        ({"max_tokens": 6, "repetition_penalty": 2.0, "min_tokens": 6, "regex": "[a-z]+"}, {}),
        ({"max_tokens": 6, "tempered_logprobs": True}, {}),
    ],
    ids=str,
)
def test_they_are_raw_whatever_chooses_the_tokens(tiny_model, options, engine):
    lines, _ = complete(tiny_model, PROMPTS, EVERYTHING | options, **engine)
    assert len(lines) == len(PROMPTS) * options.get("n", options.get("beam_width", 1))
    assert max(len(line["output_ids"]) for line in lines) == options["max_tokens"]
    assert_scores_match(tiny_model, PROMPTS, lines)


@pytest.mark.parametrize("engine", [{}, {"max_batch_tokens": 13}], ids=str)
def test_scoring_starts_where_asked_on_the_cached_prefix(tiny_model, engine):
    (whole,) = random_prompts(1, longest=1, prefix=63)  # exactly the context
    starts = [50, 49, 48, 63, 1, 64]
    sampling = {**EVERYTHING, "max_tokens": 0}
    lines, _ = complete(tiny_model, [whole] * 6, sampling, score_from=starts, max_sequence_tokens=64, **engine)
    reference = reference_logprobs(tiny_model, whole)[:-1]
    for line, start in zip(lines[:-1], starts, strict=False):
        assert line["prompt_logprobs"] == pytest.approx(reference[range(start - 1, 63), whole[start:]], abs=2e-4)
        assert [ids[0] for ids in line["prompt_top_ids"]] == reference[start - 1 :].argmax(1).tolist()
    assert lines[-1]["prompt_logprobs"] is None
    assert [line["num_reused_tokens"] for line in lines] == [0, 48, 32, 48, 0, 48]


def test_tempered(tiny_model):
    sampling = {**EVERYTHING, "max_tokens": 6, "temperature": 0.6, "top_k": 4, "n": 2, "tempered_logprobs": True}
    assert_scores_match(tiny_model, PROMPTS, complete(tiny_model, PROMPTS, sampling)[0], temperature=0.6)


def test_a_long_prompts_logits_are_never_all_held_at_once(tiny_model, monkeypatch):
    from tokenmill.executors.builtin.device import sampler
    from tokenmill.executors.builtin.models.decoder import Decoder

    counts, logits = [], Decoder.logits
    monkeypatch.setitem(sampler._MAX_LOGITS, "cpu", 32 * TINY_VOCAB_SIZE)
    monkeypatch.setattr(Decoder, "logits", lambda self, hidden: counts.append(len(hidden)) or logits(self, hidden))
    prompts = random_prompts(2, prefix=300)
    assert_scores_match(tiny_model, prompts, complete(tiny_model, prompts, {**EVERYTHING, "max_tokens": 2})[0])
    assert max(counts) == 32


def test_preemption_loses_and_doubles_none(tiny_model):
    # Short answers first teach the scheduler to hope for too much.
    prompts, options = random_prompts(36, longest=30), [{"stop_ids": list(range(TINY_VOCAB_SIZE))}] * 30 + [None] * 6
    lines, counters = complete(tiny_model, prompts, {**EVERYTHING, "max_tokens": 60}, options, kv_tokens=192)
    assert counters["preemptions"] > 0
    assert_scores_match(tiny_model, prompts, lines[30:])
