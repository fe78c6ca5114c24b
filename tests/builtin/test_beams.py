"""Beam search finds transformers' beams, in its order."""

import pytest

from support.builtin import answers, complete, random_prompts, reference_generate, reference_logprobs
from support.models import TINY_EOS_ID, TINY_VOCAB_SIZE

MANY_EOS = [TINY_EOS_ID, *range(10, 40)]  # so that beams end at different lengths


def reference_beams(model, prompt, width, eos_ids, **settings):
    beams = (
        reference_generate(model, prompt, num_beams=width, num_return_sequences=width, eos_token_id=eos_ids, **settings)
        .sequences[:, len(prompt) :]
        .tolist()
    )
    return [beam[: next((i + 1 for i, token in enumerate(beam) if token in eos_ids), None)] for beam in beams]


@pytest.mark.parametrize(
    ("width", "eos_ids", "options"),
    [
        (3, [TINY_EOS_ID], {}),
        (4, MANY_EOS, {}),
        (4, MANY_EOS, {"length_penalty": 0.0}),
        (3, MANY_EOS, {"length_penalty": 2.0}),
        (2, MANY_EOS, {"length_penalty": -0.5}),
        (3, MANY_EOS, {"repetition_penalty": 1.6, "min_tokens": 5}),
    ],
    ids=lambda value: str(len(value) if isinstance(value, list) else value),
)
def test_beams_are_those_of_transformers(tiny_model, width, eos_ids, options):
    prompts = [*random_prompts(3, prefix=20), list(range(50, 82))]  # the last fills its pages exactly
    lines, _ = complete(tiny_model, prompts, {"max_tokens": 20, "beam_width": width, **options}, eos_ids=eos_ids)
    settings = {name.replace("min_tokens", "min_new_tokens"): value for name, value in options.items()}
    expected = [
        reference_beams(tiny_model, prompt, width, eos_ids, max_new_tokens=20, **settings) for prompt in prompts
    ]
    assert answers(lines) == [beam for beams in expected for beam in beams]
    for line in lines:
        assert line["finish_reason"] == ("stop" if line["output_ids"][-1] in eos_ids else "length")


def test_each_beam_has_its_own_raw_logprobs(tiny_model):
    (prompt,) = random_prompts(1)
    sampling = {"max_tokens": 20, "beam_width": 4, "n": 3, "logprobs": True, "top_logprobs": 2, "presence_penalty": 1}
    lines, _ = complete(tiny_model, [prompt], sampling, eos_ids=MANY_EOS)
    assert [line["sample"] for line in lines] == [0, 1, 2]
    for line in lines:
        reference = reference_logprobs(tiny_model, prompt + line["output_ids"])[len(prompt) - 1 : -1]
        chosen = reference[range(len(reference)), line["output_ids"]]
        assert line["logprobs"] == pytest.approx(chosen, abs=1e-4)
        assert line["cumulative_logprob"] == pytest.approx(chosen.sum(), abs=1e-3)
        assert [ids[0] for ids in line["top_ids"]] == reference.argmax(1).tolist()


def test_preemption_changes_no_beam(tiny_model):
    # Short answers first teach the scheduler to hope for too much.
    prompts, sampling = random_prompts(26, longest=20), {"max_tokens": 60, "beam_width": 2}
    options = [{"stop_ids": list(range(TINY_VOCAB_SIZE))}] * 20 + [{"ignore_eos": True}] * 6
    expected, _ = complete(tiny_model, prompts, sampling, options)
    lines, counters = complete(tiny_model, prompts, sampling, options, kv_tokens=192)
    assert counters["preemptions"] > 0
    assert answers(lines) == answers(expected)


def test_beams_that_cannot_run_are_error_rows(tiny_model):
    options = [{"beam_width": 400, "max_tokens": 1}, {"beam_width": 500}, {"beam_width": 2}]
    sampling = {"max_tokens": 4, "columns": {"beam_width": "width"}}
    lines, _ = complete(tiny_model, random_prompts(3), sampling, options, max_batch_size=400)
    assert [line["error_code"] for line in lines] == ["too_few_beams", "kv_cache_too_small", None, None]
