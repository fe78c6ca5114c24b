"""The whole engine on a GPU: Triton kernels, CUDA graphs and steps in flight."""

import numpy as np
import pytest

from support.builtin import answers, assert_greedy_matches, complete, random_prompts, reference_logprobs
from support.models import save_tiny_model
from support.speculation import COLUMNS, OPTIONS, assert_same_results, drafting_from

pytestmark = pytest.mark.gpu

PROMPTS = random_prompts(6, longest=200) + random_prompts(30, longest=20, prefix=130)
SCORED = {"max_tokens": 24, "ignore_eos": True, "logprobs": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"), num_attention_heads=8, head_dim=64, hidden_size=128)


@pytest.fixture(scope="module", params=[64, 128], ids="heads of {}".format)
def rounded_model(request, tmp_path_factory):
    """Hopper has kernels of its own for heads of 128 dims, though not in float32."""
    shape = {"num_attention_heads": 8, "head_dim": request.param, "hidden_size": 128}
    return save_tiny_model(tmp_path_factory.mktemp("model"), **shape)


def error_against_float32(model, lines):
    """The root mean square error of the chosen tokens' log-probabilities."""
    errors = []
    for prompt, line in zip(PROMPTS, lines, strict=True):
        expected = reference_logprobs(model, prompt + line["output_ids"])[len(prompt) - 1 : -1]
        errors += list(line["logprobs"] - expected[np.arange(len(expected)), line["output_ids"]])
    return np.sqrt(np.mean(np.square(errors)))


def test_float32_is_exact_through_graphs_sharing_and_preemption(model):
    options = [{"stop_ids": list(range(384))}] * 60 + [None] * len(PROMPTS)
    prompts = random_prompts(60, longest=5) + PROMPTS
    lines, counters = complete(
        model, prompts, {"max_tokens": 60}, options, device="cuda", dtype="float32", kv_tokens=1600
    )
    assert min(counters[name] for name in ("graph_steps", "shared_prefix_tiles", "preemptions")) > 0
    assert_greedy_matches(model, prompts[60::3], answers(lines)[60::3], max_new_tokens=60)


def test_float32_is_exact_without_graphs(model):
    engine = {"device": "cuda", "dtype": "float32", "kv_tokens": 16384, "cuda_graphs": False}
    lines, counters = complete(model, PROMPTS, {"max_tokens": 12}, **engine)
    assert counters["graph_steps"] == 0
    assert_greedy_matches(model, PROMPTS[::3], answers(lines)[::3], max_new_tokens=12)


def test_bfloat16_is_as_close_to_float32_as_transformers_own_bfloat16(rounded_model):
    import torch
    import transformers

    lines, counters = complete(rounded_model, PROMPTS, SCORED, device="cuda", dtype="bfloat16", kv_tokens=16384)
    assert min(counters["graph_steps"], counters["shared_prefix_tiles"]) > 0
    reference = transformers.AutoModelForCausalLM.from_pretrained(rounded_model, dtype=torch.bfloat16).cuda()
    theirs = []
    for prompt, output in zip(PROMPTS, answers(lines), strict=True):
        logits = reference(torch.tensor([prompt + output]).cuda()).logits[0, len(prompt) - 1 : -1].detach().cpu()
        logprobs = logits.float().log_softmax(1)[range(len(output)), output]
        theirs.append({"output_ids": output, "logprobs": logprobs.tolist()})
    assert error_against_float32(rounded_model, lines) < 1.5 * error_against_float32(rounded_model, theirs)


def test_fp8_is_as_close_to_float32_as_its_torch_counterpart(rounded_model):
    fp8 = {"quantization": "fp8", "kv_dtype": "fp8", "kv_tokens": 16384}
    lines, _ = complete(rounded_model, PROMPTS, SCORED, device="cuda", **fp8)
    counterpart, _ = complete(rounded_model, PROMPTS, SCORED, **fp8)
    assert error_against_float32(rounded_model, lines) < 1.25 * error_against_float32(rounded_model, counterpart)


def test_every_option_gives_the_tokens_that_the_cpu_gives(model):
    options = [
        {"temperature": 0.8, "n": 20},
        {"top_k": 20, "top_p": 0.8, "min_p": 0.05, "n": 3},
        {"repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.2, "min_tokens": 8},
        {"beam_width": 3},
        {"regex": "[a-z ]{5,30}"},
    ]
    columns = {name: name for own in options for name in own}
    sampling = {"max_tokens": 16, "top_logprobs": 2, "logprobs": True, "prompt_logprobs": True, "columns": columns}
    on_gpu, _ = complete(model, PROMPTS[:5], sampling, options, device="cuda", dtype="float32", kv_tokens=16384)
    on_cpu, _ = complete(model, PROMPTS[:5], sampling, options)
    assert answers(on_gpu) == answers(on_cpu)
    for actual, expected in zip(on_gpu, on_cpu, strict=True):
        assert actual["top_ids"] == expected["top_ids"]
        assert actual["logprobs"] == pytest.approx(expected["logprobs"], abs=2e-3)
        assert actual["prompt_logprobs"][1:] == pytest.approx(expected["prompt_logprobs"][1:], abs=2e-3)


@pytest.mark.parametrize("by_halves", [False, True], ids=["in step", "by halves"])
def test_drafts_change_no_result_through_graphs(model, by_halves):
    prompts, sampling = PROMPTS[-len(OPTIONS) :], SCORED | {"max_tokens": 60, "ignore_eos": False, "columns": COLUMNS}
    engine = {"device": "cuda", "dtype": "float32", "kv_tokens": 16384}
    plain, _ = complete(model, prompts, sampling, OPTIONS, speculation="none", **engine)
    with drafting_from(plain, by_halves):
        drafted, counters = complete(model, prompts, sampling, OPTIONS, speculation="ngram", **engine)
    assert min(counters["graph_steps"], counters["accepted_draft_tokens"]) > 0
    assert_same_results(drafted, plain, tolerance=2e-3)


@pytest.mark.parametrize("precision", ["auto", "fp8"])
def test_rounded_steps_are_as_close_to_float32_with_drafts_as_without(rounded_model, precision):
    engine = {"device": "cuda", "dtype": "bfloat16", "kv_dtype": precision, "kv_tokens": 16384}
    plain, _ = complete(rounded_model, PROMPTS, SCORED, speculation="none", **engine)
    with drafting_from(plain):
        drafted, counters = complete(rounded_model, PROMPTS, SCORED, speculation="ngram", **engine)
    assert counters["accepted_draft_tokens"] > 100
    assert error_against_float32(rounded_model, drafted) < 1.25 * error_against_float32(rounded_model, plain)
