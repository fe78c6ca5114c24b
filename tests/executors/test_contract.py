"""What every backend owes the run loop, judged against transformers.

The TensorRT-LLM backends run on the stand-in. Where the real library is installed they run on that, with SmolLM2.
vLLM has no stand-in: tests/run-vllm.sh installs it, and runs its part.
"""

import collections
import json
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from support import vllm
from support.jobs import tokenmill, write_job
from support.models import SMOLLM, save_tiny_model
from support.requests import generate, inspect, open_driver, setup_for
from support.tensorrt import RELEASE_1_2, RELEASES
from support.vllm import shared_vllm  # noqa: F401
from tokenmill.checkpoint.locate import locate_model
from tokenmill.checkpoint.tokenizer import load_tokenizer
from tokenmill.engine_process.answer_scorer import AnswerScorer
from tokenmill.errors import InvalidJob
from tokenmill.executors.batches import ANSWERS, REQUESTS, completion_schema
from tokenmill.executors.tensorrt_llm.installation import find_installation
from tokenmill.job.engine import Engine

REAL = find_installation()
MARGIN = 0.3 if REAL else 0.05 if vllm.ON_GPU else 2e-3  # in log-probability: as bfloat16, float16 or float32 rounds
PROMPTS = [np.random.default_rng(length).integers(3, 380, length).tolist() for length in (1, 5, 17, 33, 70)]


@dataclass
class Backend:
    name: str
    model: Path
    checkpoint: Path
    has_cpp_sampler: bool = False
    has_row_seeds: bool = True

    def setup(self, sampling=(), **engine):
        settings = {"backend": self.name, "tokenizer": str(self.checkpoint), "max_sequence_tokens": 256}
        if self.name == "builtin":
            settings |= {"device": "cpu"}
        if self.name == "vllm":
            settings |= vllm.SETTINGS
        return setup_for(self.model, sampling, **settings | engine)

    def generate(self, prompts, sampling=(), *, options=None, **engine):
        return generate(self.setup(sampling, **engine), prompts, options=options)

    def greedy(self, prompt, max_tokens=12):
        return self.generate([prompt], {"ignore_eos": True, "max_tokens": max_tokens})[0]["output_ids"]

    def assert_refuses(self, sampling, option):
        with pytest.raises(InvalidJob, match=rf"sampling\.{option}: the {self.name} backend cannot honour"):
            inspect(self.setup(sampling))


@pytest.fixture(scope="module")
def checkpoint(request, tmp_path_factory):
    if vllm.IS_INSTALLED:
        return save_tiny_model(tmp_path_factory.mktemp("for-vllm"), head_dim=vllm.HEAD_DIM)
    return locate_model(Engine(model=SMOLLM)).folder if REAL else request.getfixturevalue("tiny_model")


@pytest.fixture(scope="module")
def engine_folder(request, checkpoint, tmp_path_factory):
    if not REAL:
        return request.getfixturevalue("tiny_engine")
    if not REAL.has_engines:
        pytest.skip(f"TensorRT-LLM {REAL.release} has no engines")
    folder = tmp_path_factory.mktemp("real")
    limits = {"max_batch_size": 16, "max_sequence_tokens": 256}
    job = write_job(folder, engine={"model": checkpoint, "backend": "tensorrt", **limits}, sampling={"beam_width": 4})
    tokenmill("build", job, folder / "engine", timeout=1800)
    return folder / "engine"


TENSORRT = ["tensorrt", *(["trtllm"] if REAL else [f"trtllm-{release}" for release in RELEASES])]


@pytest.fixture(params=["builtin", *([pytest.param("vllm", marks=vllm.MARKS)] if vllm.IS_INSTALLED else TENSORRT)])
def backend(request, checkpoint, standin):
    if request.param == "vllm":
        request.getfixturevalue("shared_vllm")
        return Backend("vllm", checkpoint, checkpoint)
    name, _, release = request.param.partition("-")
    if name != "builtin" and not REAL:
        standin(release or RELEASE_1_2)
    model = request.getfixturevalue("engine_folder") if name == "tensorrt" else checkpoint
    if name == "builtin":
        return Backend(name, model, checkpoint)
    has_cpp_sampler = find_installation().has_cpp_sampler
    return Backend(name, model, checkpoint, has_cpp_sampler, has_cpp_sampler or find_installation().has_row_seeds)


@pytest.fixture(scope="module")
def model(checkpoint):
    import torch
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32).requires_grad_(False)


@pytest.fixture(scope="module")
def logits(model):
    """For each token of `answer`, the logits that it was chosen from."""
    import torch

    return lambda prompt, answer: model(torch.tensor([prompt + answer[:-1]])).logits[0, len(prompt) - 1 :].numpy()


def log_softmax(values):
    return values - np.logaddexp.reduce(values, axis=-1, keepdims=True)


def chosen(values, ids):
    return values[np.arange(len(ids)), ids]


def assert_greedy(values, ids):
    np.testing.assert_allclose(chosen(values, ids), values.max(-1), atol=MARGIN)


def first_unseen(answer, start=2):
    """The place of a token that the answer has not had before."""
    return next(index for index in range(start, len(answer)) if answer[index] not in answer[:index])


def assert_frequencies(lines, probabilities):
    counts = np.bincount([line["output_ids"][-1] for line in lines], minlength=len(probabilities))
    assert probabilities[counts > 0].min() > 0
    spread = np.sqrt(probabilities * (1 - probabilities) / len(lines))
    assert (abs(counts / len(lines) - probabilities) <= 4.5 * spread + 2 / len(lines) + MARGIN / 4).all()


def test_greedy_answers_are_the_models_own(backend, logits):
    setup = backend.setup({"ignore_eos": True})
    with open_driver(setup) as driver:
        driver.submit(PROMPTS, first_row=100)
        batches = list(driver.batches(len(PROMPTS)))
    assert all(batch.schema == completion_schema(setup.sampling) for batch in batches)
    lines = sorted((line for batch in batches for line in batch.to_pylist()), key=lambda line: line["row"])
    assert [(line["row"], line["sample"]) for line in lines] == [(100 + row, 0) for row in range(len(PROMPTS))]
    for prompt, line in zip(PROMPTS, lines, strict=True):
        assert (len(line["output_ids"]), line["finish_reason"], line["error"]) == (12, "length", None)
        assert 0 <= line["first_token_seconds"] <= line["latency_seconds"] < 60
        assert_greedy(logits(prompt, line["output_ids"]), line["output_ids"])


def test_temperature_zero_is_greedy_whatever_else_is_set(backend):
    (line,) = backend.generate(PROMPTS[1:2], {"temperature": 0, "top_p": 0.99, "ignore_eos": True})
    assert line["output_ids"] == backend.greedy(PROMPTS[1])


def test_a_row_can_fill_the_limits(backend):
    with open_driver(backend.setup({"ignore_eos": True})) as driver:
        limits, declared = driver.executor.limits, inspect(driver.setup).limits
        room = limits.max_sequence_tokens - limits.max_prompt_tokens
        (line,) = driver.run([[limits.vocab_size - 1] * limits.max_prompt_tokens], max_tokens=room)
    assert (len(line["output_ids"]), line["finish_reason"]) == (room, "length")
    assert limits.max_prompt_tokens <= declared.max_prompt_tokens < declared.max_sequence_tokens == 256


@pytest.mark.parametrize("place", [0, 1], ids=["first", "second"])
@pytest.mark.parametrize("keep_stop", [False, True])
def test_every_eos_id_ends_an_answer(backend, place, keep_stop):
    answer = backend.greedy(PROMPTS[2])
    end = first_unseen(answer)
    eos_ids = [next(token for token in range(3, 99) if token not in answer)]
    eos_ids.insert(place, answer[end])
    (line,) = backend.generate(PROMPTS[2:3], {"keep_stop": keep_stop}, eos_ids=eos_ids)
    assert line["finish_reason"] == "stop"
    assert line["output_ids"] in ([answer[: end + 1]] if keep_stop else [answer[:end], answer[: end + 1]])


def test_an_eos_id_in_the_last_place_is_a_stop(backend):
    answer = backend.greedy(PROMPTS[2])
    end = first_unseen(answer)
    (line,) = backend.generate(PROMPTS[2:3], {"max_tokens": end + 1}, eos_ids=[0, answer[end]])
    assert line["finish_reason"] == "stop"


def test_min_tokens_holds_back_every_eos_and_stop_id_for_just_so_long(backend, logits):
    prompt, penalty = PROMPTS[2], 0 if backend.has_cpp_sampler else 0.5
    *eos_ids, stop_id = ends = np.argsort(-logits(prompt, [0])[0])[:3].tolist()
    sampling = {"min_tokens": {"column": "least"}, "stop_ids": stop_id, "keep_stop": True, "frequency_penalty": penalty}
    leasts = [0, 1, 5, 12]
    lines = backend.generate([prompt] * 4, sampling, options=[{"min_tokens": each} for each in leasts], eos_ids=eos_ids)
    for least, line in zip(leasts, lines, strict=True):
        answer = line["output_ids"]
        values = logits(prompt, answer).copy()
        for step, scores in enumerate(values):
            scores -= penalty * np.bincount(answer[:step], minlength=len(scores))
        values[:least, ends] = -np.inf
        assert_greedy(values, answer)
        assert line["finish_reason"] == ("stop" if answer[-1] in ends else "length")
        assert answer[-1] in ends or len(answer) == 12
        assert 0 <= line["first_token_seconds"] <= line["latency_seconds"]


def test_an_answer_can_end_right_after_min_tokens(backend):
    answer = backend.greedy(PROMPTS[2])
    end = first_unseen(answer)
    (line,) = backend.generate(PROMPTS[2:3], {"min_tokens": end, "keep_stop": True}, eos_ids=answer[end])
    assert (line["output_ids"], line["finish_reason"]) == (answer[: end + 1], "stop")


def test_stop_ids_apply_when_eos_is_ignored(backend):
    answer = backend.greedy(PROMPTS[2])
    end = first_unseen(answer)
    sampling = {"stop_ids": answer[end], "ignore_eos": True, "keep_stop": True}
    (line,) = backend.generate(PROMPTS[2:3], sampling, eos_ids=answer[0])
    assert (line["output_ids"], line["finish_reason"]) == (answer[: end + 1], "stop")


def test_a_stop_sequence_lies_wholly_in_the_answer(backend):
    answer = backend.greedy(PROMPTS[2], 40)
    end = first_unseen(answer, 4) + 1
    stops = [[PROMPTS[2][-1], answer[0]], answer[end - 2 : end]]
    (line,) = backend.generate(PROMPTS[2:3], {"stop_sequences": stops, "ignore_eos": True, "max_tokens": 40})
    assert (line["output_ids"], line["finish_reason"]) == (answer[:end], "stop")


def test_a_stop_string_across_tokens_ends_the_answer_soon_after(backend):
    tokenizer = load_tokenizer(backend.setup().model)
    answer = backend.greedy(PROMPTS[3], 120)
    pieces = tokenizer.decode([[token] for token in answer])
    place = next(index for index in range(1, 60) if (pieces[index - 1] + pieces[index]).isascii())
    stop = pieces[place - 1][-1] + pieces[place][0]
    (line,) = backend.generate(PROMPTS[3:4], {"stop": stop, "ignore_eos": True, "max_tokens": 120})
    assert line["finish_reason"] == "stop"
    assert line["output_ids"] == answer[: len(line["output_ids"])]
    assert stop in tokenizer.decode([line["output_ids"]])[0]
    assert len(line["output_ids"]) < place + 20


def test_a_sample_depends_on_its_seed_row_and_number_alone(backend):
    sampling = {"temperature": 1.5, "n": 3, "ignore_eos": True}

    def answers(prompts, **changes):
        return [tuple(line["output_ids"]) for line in backend.generate(prompts, sampling | changes)]

    together = answers([PROMPTS[1], PROMPTS[1], PROMPTS[4]])
    assert len(set(together)) == 9
    if not backend.has_row_seeds:
        return backend.assert_refuses(sampling | {"seed": 1}, "seed")
    assert answers([PROMPTS[1]], n=2) == together[:2]
    assert set(answers([PROMPTS[1]], seed=1)).isdisjoint(together)


def test_a_rows_samples_come_together_even_when_they_outnumber_the_batch(backend):
    with open_driver(backend.setup({"temperature": 1, "n": 9, "max_tokens": 4}, max_batch_size=2)) as driver:
        driver.submit(PROMPTS[:3])
        batches = [batch for batch in driver.batches(3) if len(batch)]
    assert sum(map(len, batches)) == 27
    for batch in batches:
        assert batch["sample"].to_pylist() == list(range(9)) * (len(batch) // 9)
        assert (batch["row"].to_numpy().reshape(-1, 9).std(axis=1) == 0).all()


@pytest.mark.parametrize(
    "option", [{"temperature": 0.4}, {"top_k": 3}, {"temperature": 0.8, "top_p": 0.6}, {"min_p": 0.5}], ids=str
)
def test_sampled_tokens_follow_the_distribution(backend, logits, option):
    probabilities = np.exp(log_softmax(logits(PROMPTS[1], [0])[0] / option.get("temperature", 1)))
    ranked = np.sort(probabilities)[::-1]
    floor = ranked[option["top_k"] - 1] if "top_k" in option else ranked[0] * option.get("min_p", 0)
    if "top_p" in option:
        floor = ranked[np.searchsorted(ranked.cumsum(), option["top_p"])]
    count = 100 if "top_p" in option else 400
    lines = backend.generate(PROMPTS[1:2], option | {"n": count, "max_tokens": 1, "ignore_eos": True})
    drawn = list({line["output_ids"][0] for line in lines})
    assert len(drawn) > 1
    kept = np.where(probabilities >= floor, probabilities, 0)
    kept[drawn] = np.where(probabilities >= floor * (1 - MARGIN), probabilities, 0)[drawn]  # rounding may let one in
    if "top_p" in option:  # the C++ decoder gives the last token only the part of its weight that is within top_p
        assert all(kept[line["output_ids"][0]] for line in lines)
    else:
        assert_frequencies(lines, kept / kept.sum())


def test_repetition_counts_the_prompt_and_the_other_penalties_only_the_answer(backend, logits):
    penalties = {"repetition_penalty": 1.1, "presence_penalty": -1.5, "frequency_penalty": 0.7}
    if backend.has_cpp_sampler:
        for option in penalties:
            backend.assert_refuses(penalties, option)
        return
    prompt = PROMPTS[4] + backend.greedy(PROMPTS[4], 30)
    (line,) = backend.generate([prompt], penalties | {"ignore_eos": True, "max_tokens": 40})
    answer = line["output_ids"]
    values = logits(prompt, answer).copy()
    for step, scores in enumerate(values):
        seen, counts = np.unique(prompt + answer[:step]), np.bincount(answer[:step], minlength=len(scores))
        scores[seen] = np.where(scores[seen] < 0, scores[seen] * 1.1, scores[seen] / 1.1)
        scores -= -1.5 * (counts > 0) + 0.7 * counts
    assert_greedy(values, answer)
    assert answer != backend.greedy(prompt, 40)


def test_penalties_come_before_the_temperature(backend):
    """At a temperature near 0, a penalty that came after it would be too small to matter."""
    sampling = {"presence_penalty": -2.0, "ignore_eos": True, "max_tokens": 20}
    if backend.has_cpp_sampler:
        return backend.assert_refuses(sampling | {"temperature": 1}, "presence_penalty")
    (greedy,) = backend.generate(PROMPTS[2:3], sampling)
    coldest = 0.01 if backend.name == "vllm" else 1e-4
    (cold,) = backend.generate(PROMPTS[2:3], sampling | {"temperature": coldest})
    assert cold["output_ids"] == greedy["output_ids"] != backend.greedy(PROMPTS[2], 20)


@pytest.mark.parametrize("sampling", [{}, {"top_k": 5}, {"stop": "never there"}], ids=str)
def test_logprobs_are_the_models_raw_ones(backend, logits, sampling):
    lines = backend.generate(PROMPTS[:3], sampling | {"logprobs": True, "ignore_eos": True, "max_tokens": 20})
    for prompt, line in zip(PROMPTS, lines, strict=False):
        expected = chosen(log_softmax(logits(prompt, line["output_ids"])), line["output_ids"])
        np.testing.assert_allclose(line["logprobs"], expected, atol=MARGIN)


def test_a_kept_eos_has_its_logprob(backend, logits):
    answer = backend.greedy(PROMPTS[2])
    answer = answer[: first_unseen(answer) + 1]
    (line,) = backend.generate(PROMPTS[2:3], {"logprobs": True, "keep_stop": True}, eos_ids=answer[-1])
    assert line["output_ids"] == answer
    np.testing.assert_allclose(line["logprobs"], chosen(log_softmax(logits(PROMPTS[2], answer)), answer), atol=MARGIN)


def test_an_answer_with_logprobs_can_be_empty(backend):
    (line,) = backend.generate(PROMPTS[2:3], {"logprobs": True}, eos_ids=backend.greedy(PROMPTS[2], 1))
    assert line["finish_reason"] == "stop"
    assert len(line["logprobs"]) == len(line["output_ids"]) <= 1


def test_logprobs_under_a_penalty_are_raw_or_refused(backend, logits):
    sampling = {"logprobs": True, "repetition_penalty": 1.5, "ignore_eos": True}
    if backend.name not in ("builtin", "vllm"):
        return backend.assert_refuses(sampling, "repetition_penalty")
    (line,) = backend.generate(PROMPTS[4:], sampling)
    expected = chosen(log_softmax(logits(PROMPTS[4], line["output_ids"])), line["output_ids"])
    np.testing.assert_allclose(line["logprobs"], expected, atol=MARGIN)


@pytest.mark.parametrize("is_tempered", [False, True])
def test_logprobs_at_a_temperature_are_as_asked_or_refused(backend, logits, is_tempered):
    sampling = {"temperature": 0.5, "logprobs": True, "tempered_logprobs": is_tempered, "ignore_eos": True}
    if backend.has_cpp_sampler and not is_tempered:
        return backend.assert_refuses(sampling, "logprobs")
    (line,) = backend.generate(PROMPTS[1:2], sampling)
    expected = log_softmax(logits(PROMPTS[1], line["output_ids"]) / (0.5 if is_tempered else 1))
    np.testing.assert_allclose(line["logprobs"], chosen(expected, line["output_ids"]), atol=2 * MARGIN)


@pytest.mark.parametrize("temperature", [0, 2.0])
def test_top_logprobs(backend, logits, temperature):
    sampling = {"top_logprobs": 3, "temperature": temperature, "ignore_eos": True, "max_tokens": 20}
    if backend.name == "tensorrt" or (backend.has_cpp_sampler and temperature):
        return backend.assert_refuses(sampling, "top_logprobs")
    (line,) = backend.generate(PROMPTS[1:2], sampling)
    expected = log_softmax(logits(PROMPTS[1], line["output_ids"]))
    np.testing.assert_allclose(line["top_logprobs"], -np.sort(-expected)[:, :3], atol=MARGIN)
    np.testing.assert_allclose(
        line["top_logprobs"], np.take_along_axis(expected, np.array(line["top_ids"]), 1), atol=MARGIN
    )


def test_prompts_can_be_scored_without_generating(backend, logits):
    sampling, prompt = {"prompt_logprobs": True, "top_logprobs": 2, "max_tokens": 0}, PROMPTS[4]
    if backend.has_cpp_sampler:
        return backend.assert_refuses(sampling, "prompt_logprobs")
    expected = log_softmax(logits(prompt[:1], prompt[1:]))
    for line in backend.generate([prompt, prompt], sampling):
        assert (line["output_ids"], line["top_ids"], line["finish_reason"]) == ([], [], "length")
        assert line["prompt_logprobs"][0] is None and line["prompt_top_ids"][0] is None
        np.testing.assert_allclose(line["prompt_logprobs"][1:], chosen(expected, prompt[1:]), atol=MARGIN)
        np.testing.assert_allclose(line["prompt_top_logprobs"][1:], -np.sort(-expected)[:, :2], atol=MARGIN)


def test_given_answers_are_scored(backend, logits):
    sampling, prompt, answers = {"prompt_logprobs": True, "top_logprobs": 2, "max_tokens": 0}, PROMPTS[3], PROMPTS[:2]
    if backend.has_cpp_sampler:
        return backend.assert_refuses(sampling, "prompt_logprobs")
    scorer, line = AnswerScorer(), {"row": 0, "input_ids": prompt, "max_tokens": 0, "answers": answers}
    with open_driver(backend.setup(sampling | {"logprobs": True})) as driver:
        driver.executor.submit(scorer.split(pa.RecordBatch.from_pylist([line], REQUESTS.append(ANSWERS))))
        lines = [line for batch in driver.batches(len(answers)) for line in scorer.join(batch).to_pylist()]
    for line, answer in zip(lines, answers, strict=True):
        expected = log_softmax(logits(prompt, answer))
        np.testing.assert_allclose(line["logprobs"], chosen(expected, answer), atol=MARGIN)
        np.testing.assert_allclose(line["top_logprobs"], -np.sort(-expected)[:, :2], atol=MARGIN)


@pytest.mark.parametrize("length_penalty", [1.0, 0.0])
def test_beams_are_those_of_transformers(backend, model, logits, length_penalty):
    import torch

    sampling = {"beam_width": 4, "n": 3, "length_penalty": length_penalty, "keep_stop": True}
    if backend.name == "vllm" or (backend.name == "trtllm" and backend.has_cpp_sampler):
        return backend.assert_refuses(sampling, "beam_width")
    prompt = PROMPTS[2]
    eos = backend.generate([prompt], {"beam_width": 4, "ignore_eos": True})[0]["output_ids"][3]
    lines = backend.generate([prompt], sampling, eos_ids=eos)
    settings = {"num_beams": 4, "num_return_sequences": 3, "length_penalty": length_penalty, "max_new_tokens": 12}
    beams = model.generate(torch.tensor([prompt]), eos_token_id=eos, do_sample=False, **settings)[:, len(prompt) :]
    expected = [ids[: ids.index(eos) + 1] if eos in ids else ids for ids in beams.tolist()]
    assert REAL or [line["output_ids"] for line in lines] == expected  # 16-bit rounding reorders close beams
    for sample, line in enumerate(lines):
        ids = line["output_ids"]
        assert (line["sample"], line["finish_reason"]) == (sample, "stop" if ids[-1] == eos else "length")
        total = chosen(log_softmax(logits(prompt, ids)), ids).sum()
        assert line["cumulative_logprob"] == pytest.approx(total, abs=4 * MARGIN)


def test_each_beam_has_its_own_logprobs(backend, logits):
    sampling = {"beam_width": 4, "logprobs": True, "ignore_eos": True, "max_tokens": 20}
    if backend.name == "vllm" or (backend.name == "trtllm" and backend.has_cpp_sampler):
        return backend.assert_refuses(sampling, "beam_width")
    for line in backend.generate(PROMPTS[2:3], sampling):
        expected = chosen(log_softmax(logits(PROMPTS[2], line["output_ids"])), line["output_ids"])
        np.testing.assert_allclose(line["logprobs"], expected, atol=MARGIN)


def test_constrained_answers_fit_their_constraints(backend):
    schema = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"], "additionalProperties": False}
    choices = ['say "yes"', "a|b\\c", "nö\n"]
    options = [{"json_schema": json.dumps(schema)}, {"regex": "[ab]{3}-[0-9]"}, {"choices": choices}]
    sampling = {name: {"column": name} for name in ("json_schema", "regex", "choices")}
    sampling |= {"temperature": 1, "n": 6, "max_tokens": 200}
    lines = backend.generate([PROMPTS[1]] * 3, sampling, options=options)
    tokenizer, texts = load_tokenizer(backend.setup().model), collections.defaultdict(list)
    for line in filter(lambda line: line["finish_reason"] == "stop", lines):
        texts[line["row"]] += tokenizer.decode([[token for token in line["output_ids"] if token != tokenizer.eos_id]])
    assert texts[0] and all(json.loads(text) in ({"a": 1}, {"a": 2}) for text in texts[0])
    assert len(texts[1]) == 6 and all(re.fullmatch("[ab]{3}-[0-9]", text) for text in texts[1])
    assert len(texts[2]) == 6 and set(texts[2]) <= set(choices)


def test_each_row_can_have_its_own_options(backend):
    sampling = {"temperature": {"column": "t"}, "n": {"column": "n"}, "ignore_eos": True}
    options = [{"temperature": 0}, {"temperature": 2.0, "n": 2}]
    greedy, *sampled = backend.generate([PROMPTS[1]] * 2, sampling, options=options)
    assert greedy["output_ids"] == backend.greedy(PROMPTS[1])
    assert [line["sample"] for line in sampled] == [0, 1]
    assert greedy["output_ids"] not in [line["output_ids"] for line in sampled]


def test_streamed_tokens_come_first_and_add_up_to_the_answer(backend):
    sampling = {"temperature": 1, "n": 2, "ignore_eos": True}
    with open_driver(backend.setup(sampling, streaming=True)) as driver:
        driver.submit(PROMPTS[:2])
        lines = driver.lines(2)
    pieces = collections.defaultdict(list)
    for line in lines:
        if line["finish_reason"] is None:
            pieces[line["row"], line["sample"]].append(line["output_ids"])
        else:
            streamed = pieces.pop((line["row"], line["sample"]))
            assert len(streamed) > 1
            assert [token for piece in streamed for token in piece] == line["output_ids"]
    assert not pieces


def test_cancelled_rows_are_never_mentioned_and_can_be_submitted_again(backend):
    with open_driver(backend.setup({"ignore_eos": True}, max_batch_size=2, streaming=True)) as driver:
        driver.submit([PROMPTS[1]] * 8, max_tokens=200)
        while not len(driver.executor.poll(0.05)):
            pass
        driver.executor.cancel([*range(8), 999])
        driver.submit([PROMPTS[2]], first_row=1)
        lines = driver.lines(1) + driver.executor.poll(0.05).to_pylist()
        stats = driver.executor.stats()
    assert {line["row"] for line in lines} == {1}
    assert lines[-1]["output_ids"] == backend.greedy(PROMPTS[2])
    assert (stats.running_sequences, stats.waiting_sequences) == (0, 0)


def test_a_row_that_runs_too_long_is_one_error_line(backend):
    sampling = {"timeout_seconds": {"column": "t"}, "temperature": 1, "n": 2, "ignore_eos": True, "max_tokens": 200}
    late, *others = backend.generate(PROMPTS[:2], sampling, options=[{"timeout_seconds": 1e-3}, {}])
    assert (late["row"], late["finish_reason"], late["error_code"]) == (0, "error", "timeout")
    assert [(line["row"], len(line["output_ids"])) for line in others] == [(1, 200), (1, 200)]


def test_stats_show_progress_and_waiting_work(backend):
    with open_driver(backend.setup({"ignore_eos": True, "max_tokens": 30}, max_batch_size=2)) as driver:
        driver.submit([PROMPTS[1]] * 8)
        history = [driver.executor.stats(), *(driver.executor.stats() for _ in driver.batches(8))]
    assert history[0].waiting_sequences >= 6
    assert all(stats.running_sequences <= 2 for stats in history)
    for counts in ([stats.steps for stats in history], [stats.generated_tokens for stats in history]):
        assert counts == sorted(counts) and counts[-1] > 0
    assert (history[-1].generated_tokens, history[-1].waiting_sequences) == (240, 0)


@pytest.mark.parametrize("prefix_reuse", [None, False])
def test_a_prefix_is_reused_unless_the_job_says_no(backend, prefix_reuse):
    with open_driver(backend.setup({"ignore_eos": True}, prefix_reuse=prefix_reuse)) as driver:
        (first,), (second,) = driver.run(PROMPTS[4:]), driver.run(PROMPTS[4:], first_row=1)
    assert first["output_ids"] == second["output_ids"]
    assert first["num_reused_tokens"] == 0
    assert second["num_reused_tokens"] in ([0] if prefix_reuse is False else range(32, 70))


def test_an_idle_poll_is_empty_and_closing_drops_the_work(backend):
    with open_driver(backend.setup({"ignore_eos": True, "max_tokens": 200}, max_batch_size=2)) as driver:
        assert len(driver.executor.poll(0)) == 0
        driver.submit([PROMPTS[1]] * 5000)
        driver.executor.close()
        driver.executor.close()
