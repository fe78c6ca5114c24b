"""The TensorRT-LLM backends on the stand-in: what they ask of it, and how they meet its failures."""

import importlib
import json
import logging
import time

import pytest

from support.jobs import random_prompts
from support.models import with_config
from support.requests import generate, inspect, open_driver, setup_for
from support.tensorrt import (
    EAGLE,
    EARLY_1_3,
    LATE_1_3,
    LOOKAHEAD,
    MEDUSA,
    RELEASE_1_2,
    RELEASE_1_4,
    USUAL_EAGLE,
    write_engine,
)
from tokenmill.errors import InvalidJob
from tokenmill.executors.backends import get_backend
from tokenmill.executors.tensorrt_llm.installation import find_installation

PROMPTS = random_prompts(6)
ENDLESS = {"ignore_eos": True, "max_tokens": 20}
LOOPING = {"ignore_eos": True, "max_tokens": 100}
TEMPERED = {"temperature": 0.5, "logprobs": True, "tempered_logprobs": True}
EVICTING = {"options": {"scheduler_config": {"capacity_scheduler_policy": "MAX_UTILIZATION"}}}
NGRAM = {"options": {"speculative_config": {"decoding_type": "NGram", "max_draft_len": 3}}}


@pytest.fixture(params=["tensorrt", "trtllm"])
def either(request, standin, tiny_model, tiny_engine):
    """Makes a setup for each of the two backends."""
    standin()
    model = tiny_engine if request.param == "tensorrt" else tiny_model
    return lambda sampling=ENDLESS, **engine: setup_for(
        model, sampling, backend=request.param, tokenizer=str(tiny_model), **engine
    )


@pytest.fixture
def configs(standin, monkeypatch):
    """Each `ExecutorConfig` that an engine is loaded with."""
    standin()
    api, seen = importlib.import_module("tensorrt_llm.bindings.executor"), []
    real = api.Executor
    monkeypatch.setattr(api, "Executor", lambda **given: seen.append(given["executor_config"]) or real(**given))
    return seen


@pytest.fixture
def llm_args(standin, monkeypatch, tiny_model):
    """The validated arguments of the `LLM` that these settings load."""
    standin()

    def load(sampling=(), **engine):
        with open_driver(setup_for(tiny_model, sampling, backend="trtllm", **engine)) as driver:
            return driver.executor.runtime._llm.args

    return load


def answers(lines):
    return [line["output_ids"] for line in lines]


def test_a_failed_forward_pass_is_retried_and_costs_no_row(either, monkeypatch):
    sampling = {"max_tokens": 20, "min_tokens": 8, "temperature": 1, "n": 2, "keep_stop": True}
    expected = answers(generate(either(sampling), PROMPTS))
    monkeypatch.setenv("STANDIN_FAILING_STEPS", "5 12")
    with open_driver(either(sampling, streaming=True)) as driver:
        driver.submit(PROMPTS)
        lines = sorted(driver.lines(len(PROMPTS)), key=lambda line: (line["row"], line["sample"]))
        assert driver.executor.stats().counters["retried_requests"] > 0
    assert answers(line for line in lines if line["finish_reason"]) == expected
    assert min(map(len, expected)) > 8
    streamed = [token for line in lines if not line["finish_reason"] for token in line["output_ids"]]
    assert streamed == [token for ids in expected for token in ids]


def test_passes_that_keep_failing_break_the_engine_and_blame_no_row(either, monkeypatch):
    monkeypatch.setenv("STANDIN_FAILING_STEPS", " ".join(map(str, range(100))))
    with open_driver(either()) as driver, pytest.raises(RuntimeError, match=r"3 forward passes failed.*out of memory"):
        driver.run(PROMPTS)


def test_a_small_cache_gives_error_rows_and_never_a_short_answer(either):
    """TensorRT-LLM shrinks the context to fit its cache, and then rejects prompts or lowers max_tokens."""
    fits, cut, rejected = generate(either(kv_tokens=64), [[5] * 10, [5] * 60, [5] * 70])
    assert (fits["finish_reason"], len(fits["output_ids"])) == ("length", 20)
    assert (cut["error_code"], rejected["error_code"]) == ("kv_cache_too_small", "rejected")
    assert "lowered max_tokens from 20" in cut["error"]


def test_beams_that_a_small_cache_cut_short_are_an_error_row(standin, tiny_engine):
    standin()
    lines = generate(setup_for(tiny_engine, ENDLESS | {"beam_width": 2}, kv_tokens=64), [[5] * 10, [5] * 60])
    assert [line["error_code"] for line in lines] == [None, None, "kv_cache_too_small"]


def test_a_rows_top_k_beyond_the_limit_is_its_error(either):
    sampling, options = ENDLESS | {"top_k": {"column": "k"}}, [{"top_k": 1025}, {"top_k": 1024}]
    lines = generate(either(sampling), PROMPTS[:2], options=options)
    assert [line["error_code"] for line in lines] == ["bad_option", None]


def test_a_rows_negative_length_penalty_is_its_error(standin, tiny_engine):
    standin()
    setup = setup_for(tiny_engine, ENDLESS | {"beam_width": 2, "n": 1, "length_penalty": {"column": "penalty"}})
    lines = generate(setup, PROMPTS[:2], options=[{"length_penalty": -0.5}, {"length_penalty": 0}])
    assert [line["error_code"] for line in lines] == ["bad_option", None]


@pytest.mark.parametrize("option", [{"regex": "a+"}, {"seed": 7}], ids=str)
def test_constraints_and_seeds_are_refused_where_a_request_can_be_paused(either, option):
    with pytest.raises(InvalidJob, match=rf"^sampling\.{next(iter(option))}: .*guaranteed_no_evict$"):
        inspect(either(option | {"temperature": 1}, scheduler_policy="max_utilization"))


def test_time_spent_waiting_is_not_held_against_a_row(either, monkeypatch):
    monkeypatch.setenv("STANDIN_STEP_SECONDS", "0.02")
    started = time.monotonic()
    lines = generate(either(ENDLESS | {"timeout_seconds": 1, "max_tokens": 2}, max_batch_size=1), [[5]] * 55)
    assert time.monotonic() - started > 1
    assert {line["finish_reason"] for line in lines} == {"length"}


def test_iteration_and_reuse_figures_are_counted(either):
    with open_driver(either(kv_tokens=4096)) as driver:
        for row in range(2):
            driver.run([list(range(3, 103))], first_row=row)
        while (stats := driver.executor.stats()).steps < 21:
            time.sleep(0.01)
    assert stats.counters["iterations"] == stats.steps
    assert (stats.counters["kv_reused_blocks"], stats.counters["kv_missed_blocks"]) == (3, 3)
    assert stats.counters["prefill_tokens"] == 104
    assert 0 <= stats.gauges["kv_used_fraction"] <= 1
    assert stats.gauges["kv_tokens"] == 4096


def test_only_a_bounded_part_of_the_queue_is_handed_over(standin, tiny_engine, monkeypatch):
    standin()
    executor, requests = importlib.import_module("tensorrt_llm.bindings.executor").Executor, []
    enqueue = executor.enqueue_request
    monkeypatch.setattr(executor, "enqueue_request", lambda self, one: requests.append(one) or enqueue(self, one))
    with open_driver(setup_for(tiny_engine, {"temperature": 1, "n": 500}, eos_ids=[2, 3], max_batch_size=4)) as driver:
        driver.submit(PROMPTS)
        assert driver.executor.stats().waiting_sequences > 2990
    assert len(requests) == 8
    assert all((request.end_id, request.stop_words) == (2, [[3]]) for request in requests)


def test_reuse_and_chunking_are_on_by_default_and_settings_arrive(configs, tiny_engine):
    settings = {"kv_fraction": 0.5, "kv_tokens": 4096, "max_batch_size": 4, "max_batch_tokens": 64, "cuda_graphs": True}
    settings |= {"scheduler_policy": "max_utilization", "multi_block_mode": False, "prefix_reuse": False}
    for engine in ({}, settings):
        generate(setup_for(tiny_engine, ENDLESS, **engine), PROMPTS[:1])
    plain, tuned = configs
    assert plain.enable_chunked_context and plain.kv_cache_config.enable_block_reuse
    assert plain.extended_runtime_perf_knob_config.multi_block_mode
    cache, knobs = tuned.kv_cache_config, tuned.extended_runtime_perf_knob_config
    assert (cache.free_gpu_memory_fraction, cache.max_tokens, cache.enable_block_reuse) == (0.5, 4096, False)
    assert (tuned.max_batch_size, tuned.max_num_tokens) == (4, 64)
    assert (knobs.multi_block_mode, knobs.cuda_graph_mode, knobs.cuda_graph_cache_size) == (False, True, 4)
    assert tuned.scheduler_config.capacity_scheduler_policy.name == "MAX_UTILIZATION"


@pytest.mark.parametrize(("capability", "is_on"), [((9, 0), True), ((7, 5), False)])
def test_reuse_and_chunking_need_compute_capability_8(configs, tiny_engine, capability, is_on):
    with open_driver(setup_for(tiny_engine, ENDLESS, gpu_capability=capability)) as loaded:
        assert loaded.executor.limits.max_prompt_tokens == (255 if is_on else 128)
    assert configs[0].enable_chunked_context == configs[0].kv_cache_config.enable_block_reuse == is_on


@pytest.mark.parametrize(
    "plugins", [{"use_paged_context_fmha": False}, {"use_paged_context_fmha": False, "context_fmha": False}]
)
def test_the_limit_of_an_unchunked_engine_is_exact(standin, tiny_model, tmp_path, plugins):
    standin()
    with open_driver(setup_for(write_engine(tmp_path / "engine", tiny_model, plugins=plugins), ENDLESS)) as driver:
        limit = driver.executor.limits.max_prompt_tokens
        longest, too_long = driver.run([[5] * limit, [5] * (limit + 1)])
    assert longest["finish_reason"] == "length"
    assert "exceeds maximum input length" in too_long["error"]


@pytest.mark.parametrize(
    ("build", "settings", "expected"),
    [
        (MEDUSA, {"medusa_choices": [[0], [1], [0, 0]]}, "medusa_choices=[[0], [1], [0, 0]]"),
        (USUAL_EAGLE, {}, "eagle_choices=None, greedy_sampling=True"),
        (EAGLE, {"eagle": {"choices": [[0], [0, 1]]}}, "eagle_choices=[[0], [0, 1]]"),
        (EAGLE, {"eagle": {"dynamic_top_k": 2}}, "use_dynamic_tree=True, dynamic_tree_max_topK=2"),
        (
            LOOKAHEAD,
            {"lookahead": {"window_size": 3, "ngram_size": 2, "verification_set_size": 4}},
            "max_window_size=3, max_ngram_size=2, max_verification_set_size=4",
        ),
    ],
)
def test_a_speculative_engine_gives_the_same_answers_and_counts_its_drafts(
    configs, tiny_model, tiny_engine, tmp_path, build, settings, expected
):
    folder = write_engine(tmp_path / "engine", tiny_model, **build)
    with open_driver(setup_for(folder, LOOPING, **settings)) as driver:
        lines, counters = driver.run(PROMPTS[:3]), driver.executor.stats().counters
        limits = driver.executor.limits
        (full,) = driver.run([[5] * (limits.max_sequence_tokens - 9)], max_tokens=9)
    assert expected in repr(configs[0].decoding_config)
    assert answers(lines) == answers(generate(setup_for(tiny_engine, LOOPING), PROMPTS[:3]))
    assert 0 < counters["accepted_draft_tokens"] < counters["draft_tokens"]
    assert full["finish_reason"] == "length"


@pytest.mark.skipif(find_installation() is not None, reason="it is installed")
def test_loading_says_that_tensorrt_llm_is_not_installed(tiny_engine):
    with pytest.raises(InvalidJob, match="TensorRT-LLM is not installed"):
        get_backend("tensorrt").load(setup_for(tiny_engine, ENDLESS))


def test_an_executor_worker_that_is_not_there_is_refused_before_spawning(standin, tiny_engine, tmp_path):
    (standin(editable=True) / "tensorrt_llm" / "bin" / "executorWorker").unlink()
    for settings, path in (({}, "bin/executorWorker"), ({"executor_worker": tmp_path / "mine"}, "mine")):
        with pytest.raises(InvalidJob, match=rf"{path}, which is not an executable.*engine\.mode: leader"):
            generate(setup_for(tiny_engine, ENDLESS, mode="orchestrator", **settings), PROMPTS)


def test_an_engine_built_for_smaller_nodes_is_refused(standin, tmp_path):
    standin()
    with pytest.raises(InvalidJob, match="built for 8 GPUs a node, and would get 16"):
        generate(setup_for(write_engine(tmp_path / "engine", tp=16), ENDLESS), PROMPTS)


def test_an_engine_of_another_release_is_warned_of(standin, tiny_engine, caplog):
    standin(EARLY_1_3)
    with caplog.at_level(logging.WARNING):
        generate(setup_for(tiny_engine, ENDLESS), PROMPTS[:1])
    assert "1.2.1 built this engine, so 1.3.0rc4 may fail" in caplog.text


def test_penalties_on_an_engine_are_refused_with_the_way_out(tiny_engine):
    with pytest.raises(InvalidJob, match=r"frequency_penalty: .*tokens: run the checkpoint on another backend"):
        inspect(setup_for(tiny_engine, ENDLESS | {"frequency_penalty": 0.1}))


@pytest.mark.parametrize("release", [RELEASE_1_2, RELEASE_1_4])
def test_penalties_with_beams_are_refused_with_ways_out_that_work(standin, tiny_model, tiny_engine, release):
    standin(release)
    beams, penalty = ENDLESS | {"beam_width": 2}, {"repetition_penalty": 1.2}
    model, backend = (tiny_engine, "tensorrt") if release == RELEASE_1_2 else (tiny_model, "trtllm")
    with pytest.raises(InvalidJob, match=r"^sampling.repetition_penalty: .*remove it, or run .*checkpoint on builtin$"):
        inspect(setup_for(model, beams | penalty, backend=backend))
    assert inspect(setup_for(model, beams, backend=backend)).world_size == 1
    assert inspect(setup_for(tiny_model, beams | penalty, backend="builtin")).world_size == 1


@pytest.mark.parametrize(
    ("sampling", "sampler"),
    [
        ({}, "auto"),
        ({"logprobs": True, "temperature": 0, "top_p": 0.5}, "auto"),
        ({"regex": "a+"}, "auto"),
        ({"min_tokens": 2}, "TRTLLMSampler"),
        ({"temperature": {"column": "t"}}, "TRTLLMSampler"),
    ],
    ids=str,
)
def test_the_cpp_sampler_takes_its_memory_only_from_jobs_that_need_it(llm_args, sampling, sampler):
    assert llm_args(sampling).sampler_type == sampler


@pytest.mark.parametrize("release", [RELEASE_1_2, LATE_1_3])
def test_a_hybrid_model_loads_without_block_reuse(standin, tiny_model, tmp_path, release):
    standin(release)
    hybrid = with_config(tiny_model, tmp_path, hybrid_override_pattern="M*")
    (line,) = generate(setup_for(hybrid, ENDLESS, backend="trtllm"), PROMPTS[:1])
    assert line["finish_reason"] == "length"


def test_block_reuse_is_left_to_the_models_own_default(llm_args):
    assert "enable_block_reuse" not in llm_args().kv_cache_config.model_fields_set
    assert "enable_block_reuse" in llm_args(prefix_reuse=True).kv_cache_config.model_fields_set


def test_an_executor_that_has_died_breaks_the_engine_and_blames_no_row(standin, tiny_model, monkeypatch):
    standin()
    monkeypatch.setenv("STANDIN_FAILING_STEPS", "3")
    monkeypatch.setenv("STANDIN_FATAL", "1")
    with pytest.raises(RuntimeError, match="PyExecutor has already been shutdown"):
        generate(setup_for(tiny_model, ENDLESS, backend="trtllm"), PROMPTS)


def test_the_pytorch_sampler_takes_any_top_k(standin, tiny_model):
    standin(LATE_1_3)
    setup = setup_for(tiny_model, ENDLESS | {"top_k": {"column": "k"}}, backend="trtllm")
    assert generate(setup, PROMPTS[:1], options=[{"top_k": 1025}])[0]["finish_reason"] == "length"


@pytest.mark.parametrize(
    ("sampling", "engine", "option"),
    [
        (TEMPERED | {"top_k": 5}, {}, "top_k"),
        (TEMPERED | {"top_p": {"column": "p"}}, {}, "top_p"),
        (TEMPERED | {"prompt_logprobs": True}, {}, "prompt_logprobs"),
        ({"temperature": 1, "seed": 1}, NGRAM, "seed"),
        ({"min_p": 0.1}, NGRAM, "min_p"),
        ({"presence_penalty": 1}, NGRAM, "presence_penalty"),
        ({"logprobs": True}, NGRAM, "logprobs"),
        ({"top_k": 5}, {"options": {"speculative_config": {"advanced_sampling_mode": "no_topk"}}}, "top_k"),
    ],
)
def test_what_the_pytorch_sampler_would_give_another_meaning_is_refused(standin, tiny_model, sampling, engine, option):
    standin(RELEASE_1_4)
    with pytest.raises(InvalidJob, match=rf"^sampling\.{option}: [^\n]*$"):
        inspect(setup_for(tiny_model, sampling, backend="trtllm", **engine))


def test_llm_settings_arrive_and_options_change_only_what_they_name(llm_args):
    options = {"kv_cache_config": {"host_cache_size": 9}, "cuda_graph_config": {"batch_sizes": [1, 8]}}
    args = llm_args(
        kv_fraction=0.5, kv_dtype="fp8", max_batch_size=8, scheduler_policy="max_utilization", options=options
    )
    cache = args.kv_cache_config
    assert (cache.free_gpu_memory_fraction, cache.dtype, cache.host_cache_size) == (0.5, "fp8", 9)
    assert (args.max_batch_size, args.max_seq_len, args.cuda_graph_config.batch_sizes) == (8, 512, [1, 8])
    assert args.scheduler_config.capacity_scheduler_policy == "MAX_UTILIZATION"
    assert args.enable_chunked_prefill and cache.enable_block_reuse and args.skip_tokenizer_init
    assert not args.trust_remote_code
    plain = llm_args(cuda_graphs=False, weights="random")
    assert (plain.cuda_graph_config, plain.load_format) == (None, "dummy")


@pytest.mark.parametrize(
    ("engine", "message"),
    [
        ({"options": {"tensor_parallel_size": 2}}, r"set engine\.tensor_parallel instead"),
        ({"options": {"sampler_type": "TorchSampler"}}, "tokenmill sets it"),
        ({"options": {"enable_atention_dp": True}}, "has no argument enable_atention_dp"),
        ({"quantization": "fp8"}, "cannot quantise at load"),
        ({"dtype": "float16"}, "keeps the checkpoint's float32"),
        ({"sampling": {"regex": "a+"}, "eos_ids": 7}, r"engine\.eos_ids.*tokenizer's EOS, 2"),
        ({"sampling": {"regex": "a+"}, **EVICTING}, "guaranteed_no_evict"),
        ({"sampling": {"top_logprobs": 101}}, "the most is 100"),
        ({"tensor_parallel": 4, "expert_parallel": 3}, "must divide tensor_parallel"),
        ({"device": "cpu"}, "only on GPUs"),
        ({"options": {"speculative_config": "MTP"}}, "should be a mapping"),
    ],
)
def test_llm_settings_that_cannot_hold_are_refused(llm_args, engine, message):
    with pytest.raises(InvalidJob, match=message):
        llm_args(**engine)


def test_a_call_that_upstream_aborts_runs_again(standin, tiny_model):
    standin()
    setup = setup_for(tiny_model, ENDLESS, backend="trtllm")
    expected = answers(generate(setup, PROMPTS[:1]))
    with open_driver(setup) as driver:
        driver.executor.runtime._llm._post(("cancel", 1))
        assert answers(driver.run(PROMPTS[:1])) == expected
        assert driver.executor.stats().counters["retried_requests"] == 1


def test_an_fp8_checkpoint_meets_quantization_fp8(tiny_model, tmp_path):
    config = json.loads((tiny_model / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    setup = setup_for(
        tmp_path, backend="trtllm", quantization="fp8", weights="random", chunked_prefill=False, max_batch_tokens=64
    )
    assert inspect(setup).limits.max_prompt_tokens == 64


@pytest.mark.parametrize("release", [RELEASE_1_2, RELEASE_1_4])
def test_llm_speculation_comes_through_options(standin, tiny_model, release):
    standin(release)
    with open_driver(setup_for(tiny_model, LOOPING, backend="trtllm", **NGRAM)) as driver:
        lines, counters = driver.run(PROMPTS[:3]), driver.executor.stats().counters
    assert answers(lines) == answers(generate(setup_for(tiny_model, LOOPING, backend="trtllm"), PROMPTS[:3]))
    assert counters["accepted_draft_tokens"] < counters["draft_tokens"]


@pytest.mark.parametrize("sampling", [{"temperature": 1, "top_k": 5}, {"regex": "[ab]{9}"}], ids=str)
def test_speculation_samples_and_constrains_only_on_the_pytorch_sampler(standin, tiny_model, sampling):
    standin(RELEASE_1_4)
    drafted, plain = (
        answers(generate(setup_for(tiny_model, sampling, backend="trtllm", **engine), PROMPTS[:2]))
        for engine in (NGRAM, {})
    )
    assert drafted == plain
    standin(EARLY_1_3)
    with pytest.raises(InvalidJob, match="plain greedy"):
        inspect(setup_for(tiny_model, sampling, backend="trtllm", **NGRAM))
