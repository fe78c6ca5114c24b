"""Rows share a batch, and what befalls one leaves the others alone."""

import contextlib
import shutil

import pytest

from support.builtin import answers, complete, drain, make_requests, make_setup, random_prompts
from support.models import TINY_VOCAB_SIZE
from tokenmill.executors import builtin

ENDLESS = {"max_tokens": 30, "ignore_eos": True}


def open_executor(model, sampling, **settings):
    return contextlib.closing(builtin.load(make_setup(model, sampling, **settings)))


def test_options_mixed_in_one_batch_act_as_they_do_alone(tiny_model):
    options = [
        {"max_tokens": 3},
        {"temperature": 0.8, "n": 3, "seed": 5},
        {"top_k": 4, "frequency_penalty": 0.7},
        {"beam_width": 3, "repetition_penalty": 1.4},
        {"beam_width": 2, "length_penalty": 0.5, "stop_ids": list(range(3, 40)), "min_tokens": 2},
        {"min_tokens": 5, "stop_ids": list(range(100, 300))},
        {"min_p": 0.2, "stop": ["a", "o"]},
        {"regex": r"\d{5}", "top_p": 0.9},
    ]
    prompts = random_prompts(len(options), prefix=20)
    sampling = {"max_tokens": 12, "logprobs": True, "columns": {"beam_width": "width", "regex": "pattern"}}
    for engine in ({}, {"max_batch_size": 3}):  # with few slots, each is taken over by other options
        lines, _ = complete(tiny_model, prompts, sampling, options, **engine)
        for row, own in enumerate(options):
            with open_executor(tiny_model, {"max_tokens": 12, "logprobs": True, **own}) as executor:
                executor.submit(make_requests(prompts, own.get("max_tokens", 12)).slice(row, 1))
                alone = drain(executor, 1)
            together = [line for line in lines if line["row"] == row]
            assert answers(together) == answers(alone), own
            assert together[0]["logprobs"] == pytest.approx(alone[0]["logprobs"], abs=1e-4)


def test_streamed_tokens_add_up_to_the_answer_despite_preemption(tiny_model):
    # Short answers first teach the scheduler to hope for too much.
    prompts, options = random_prompts(20, longest=20), [{"stop_ids": list(range(TINY_VOCAB_SIZE))}] * 16 + [None] * 4
    streamed, finished = {}, {}
    with open_executor(tiny_model, {"temperature": 1, "n": 2}, streaming=True, kv_tokens=192) as executor:
        executor.submit(make_requests(prompts, 60, options))
        while len(finished) < 2 * len(prompts):
            for line in executor.poll(1).to_pylist():
                assert (line["row"], line["sample"]) not in finished
                kind = finished if line["finish_reason"] else streamed
                kind.setdefault((line["row"], line["sample"]), []).extend(line["output_ids"])
        assert executor.stats().counters["preemptions"] > 0
    assert streamed == finished


@pytest.mark.parametrize("sampling", [{}, {"beam_width": 2}, {"temperature": 1, "n": 3, "prompt_logprobs": True}])
def test_cancel_at_any_stage(tiny_model, sampling):
    prompts = random_prompts(6, longest=20, prefix=20)
    expected, _ = complete(tiny_model, prompts, ENDLESS | sampling)
    for num_steps in (0, 1, 2, 9):
        with open_executor(tiny_model, ENDLESS | sampling, max_batch_size=4, max_batch_tokens=24) as executor:
            executor.submit(make_requests(prompts, 30))
            for _ in range(num_steps):
                assert not len(executor.poll(0))
            executor.cancel([0, 2, 5, 99])
            assert answers(drain(executor, 3)) == answers([line for line in expected if line["row"] in (1, 3, 4)])
            stats = executor.stats()
            assert (stats.running_sequences, stats.waiting_sequences, stats.gauges["kv_used_fraction"]) == (0, 0, 0)
            assert not len(executor.poll(0))


def test_a_timeout_counts_from_when_the_row_starts(tiny_model, monkeypatch):
    options = [{"timeout_seconds": 10}, {"timeout_seconds": 1000}, {"timeout_seconds": 10, "max_tokens": 3}]
    with open_executor(tiny_model, {**ENDLESS, "columns": {"timeout_seconds": "t"}}, max_batch_size=1) as executor:
        monkeypatch.setattr("time.monotonic", lambda: 1.0 + executor.stats().steps)  # each step takes a second
        executor.submit(make_requests(random_prompts(3), 30, options))
        lines = drain(executor, 3)
    assert [line["error_code"] for line in lines] == ["timeout", None, None]
    assert lines[0]["error"] == "not finished after 10 seconds"


@pytest.mark.parametrize("sampling", [{}, {"top_p": 0.9, "n": 2}, {"beam_width": 2}, {"prompt_logprobs": True}])
def test_logits_that_are_not_finite_fail_their_row_alone(tiny_model, tmp_path, sampling):
    from safetensors.torch import load_file, save_file

    poison, model = 1, shutil.copytree(tiny_model, tmp_path / "model")
    for path in model.glob("*.safetensors"):
        if "model.embed_tokens.weight" in (tensors := load_file(path)):
            tensors = {name: tensor.clone() for name, tensor in tensors.items()}
            tensors["model.embed_tokens.weight"][poison] = float("nan")
            save_file(tensors, path)
    prompts = [[poison] * 30, *random_prompts(5, longest=20)]  # the later rows take over its pages
    sampling = {"max_tokens": 4, "min_tokens": 4, "stop_ids": [poison], **sampling}
    expected, _ = complete(tiny_model, prompts, sampling)
    (failed, *others), _ = complete(model, prompts, sampling, max_batch_size=2)
    assert failed["error_code"] == "no_token"
    assert "not finite" in failed["error"]
    assert answers(others) == answers([line for line in expected if line["row"]])


def test_a_row_that_outgrows_the_kv_cache_is_an_error_and_not_a_short_answer(tiny_model):
    prompts = [[5] * 10, [5] * 10, [5] * 10, [5] * 64, [5] * 65]
    options = [{"max_tokens": 54}, {"stop_ids": list(range(384))}, {"n": 2, "temperature": 1}, {"max_tokens": 1}, None]
    lines, _ = complete(tiny_model, prompts, {"max_tokens": 100, "ignore_eos": True}, options, kv_tokens=64)
    assert builtin.load(make_setup(tiny_model, {}, kv_tokens=64)).limits.cache_tokens == 64
    assert [line["finish_reason"] for line in lines] == ["length", "stop", "error", "length", "error"]
    assert {line["error_code"] for line in lines} == {None, "kv_cache_too_small"}
    assert len(lines[0]["output_ids"]) == 54
