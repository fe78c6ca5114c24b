"""The stand-in has upstream's traps, so the tests that pass on it show that the backends avoid them."""

import importlib
import subprocess
import sys
from datetime import timedelta

import pytest
from tokenizers import Tokenizer

from support.jobs import environment
from support.slurm import open_mpi  # noqa: F401
from support.tensorrt import EAGLE, write_engine

PROMPT = [5, 6, 7, 8]


@pytest.fixture
def api(standin):
    standin()
    return importlib.import_module("tensorrt_llm.bindings.executor")


@pytest.fixture
def ask(api, tiny_engine):
    executor = api.Executor(tiny_engine, api.ModelType.DECODER_ONLY, api.ExecutorConfig())

    def ask(max_tokens=10, output=(("exclude_input_from_output", True),), request=(), **sampling):
        configs = {"sampling_config": api.SamplingConfig(**sampling), "output_config": api.OutputConfig(**dict(output))}
        executor.enqueue_request(api.Request(PROMPT, max_tokens, **configs, **dict(request)))
        (response,) = executor.await_responses(timedelta(seconds=30))
        return response.result

    yield ask
    executor.shutdown()


def test_temperature_alone_is_greedy_and_zero_with_top_p_samples(ask):
    greedy = ask().output_token_ids
    assert ask(temperature=5.0).output_token_ids == greedy
    assert (
        ask(temperature=0.0, top_p=0.5).output_token_ids == ask(temperature=1.0, top_p=1.0).output_token_ids != greedy
    )


def test_the_prompt_is_echoed_and_the_end_id_dropped(ask):
    (greedy,) = ask().output_token_ids
    assert ask(output={}).output_token_ids == [PROMPT + greedy]
    assert ask(request={"end_id": greedy[0]}, min_tokens=0).output_token_ids == [[]]
    assert ask(request={"end_id": greedy[0]}).output_token_ids != [[]]
    assert ask(request={"stop_words": [[PROMPT[-1], greedy[0]]]}).output_token_ids == [greedy[:1]]


def test_greedy_logprobs_are_normalised_to_zero_and_max_tokens_is_lowered(ask):
    result = ask(max_tokens=1000, output={"return_log_probs": True})
    assert result.log_probs == [pytest.approx([0] * (256 - len(PROMPT)), abs=1e-6)]


@pytest.mark.parametrize(("policy", "holds"), [("GUARANTEED_NO_EVICT", True), ("MAX_UTILIZATION", False)])
def test_a_paused_request_begins_its_grammar_again(api, tiny_engine, tiny_model, policy, holds):
    tokenizer = Tokenizer.from_file(str(tiny_model / "tokenizer.json"))
    vocabulary = [tokenizer.id_to_token(token) for token in range(tokenizer.get_vocab_size())]
    xgrammar = api.GuidedDecodingConfig.GuidedDecodingBackend.XGRAMMAR
    config = api.ExecutorConfig(
        scheduler_config=api.SchedulerConfig(api.CapacitySchedulerPolicy[policy]),
        kv_cache_config=api.KvCacheConfig(max_tokens=256),
        guided_decoding_config=api.GuidedDecodingConfig(xgrammar, vocabulary, tokenizer.to_str(), [2]),
    )
    executor = api.Executor(tiny_engine, api.ModelType.DECODER_ONLY, config)
    guide = api.GuidedDecodingParams(api.GuidedDecodingParams.GuideType.REGEX, "x7q3z")
    executor.enqueue_request(api.Request([5] * 128, 100))
    guided = executor.enqueue_request(api.Request([5] * 128, 10, end_id=2, guided_decoding_params=guide))
    (response,) = executor.await_responses(guided, timedelta(seconds=30))
    executor.shutdown()
    assert (tokenizer.decode(response.result.output_token_ids[0][128:]) == "x7q3z") == holds


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        ({}, "numChoices"),
        ({"eagle_choices": [[0]]}, "depth"),
        ({"eagle_choices": [[0], [1], [2], [0, 0], [1, 0], [2, 0]]}, "non leaf"),
        ({"use_dynamic_tree": True, "dynamic_tree_max_topK": 3}, "dynamicTreeMaxTopK"),
    ],
)
def test_an_eagle_tree_must_have_the_shape_of_the_engine(api, tmp_path, tree, message):
    decoding = api.DecodingConfig(api.DecodingMode.Eagle(), eagle_config=api.EagleConfig(**tree))
    folder = write_engine(tmp_path / "engine", **EAGLE)
    with pytest.raises(RuntimeError, match=message):
        api.Executor(folder, api.ModelType.DECODER_ONLY, api.ExecutorConfig(decoding_config=decoding))


def test_unknown_names_and_wrong_types_are_errors(api):
    with pytest.raises((AttributeError, ValueError)):
        api.ExecutorConfig().max_batchsize = 4
    for wrong in ({"max_new_tokens": 4}, {"top_p": 0.0}, {"top_k": 1.5}, {"seed": -1}, {"length_penalty": -1.0}):
        with pytest.raises(ValueError):
            api.SamplingConfig(**wrong)


@pytest.mark.openmpi
def test_an_orchestrator_must_be_alone_in_its_world(api, open_mpi, tiny_model, tmp_path):
    script = f"""
from tensorrt_llm.bindings.executor import *
parallel = ParallelConfig(communication_mode=CommunicationMode.ORCHESTRATOR, orchestrator_config=OrchestratorConfig())
folder = {str(write_engine(tmp_path / "engine", tp=2))!r}
Executor(folder, ModelType.DECODER_ONLY, ExecutorConfig(parallel_config=parallel))
"""
    settings = {"MPI4PY_LIBMPI": "libmpi.so.40", "OMPI_MCA_btl": "self,vader", "OMPI_MCA_oob_tcp_if_include": "lo"}
    command = [*open_mpi.launch(), "-n", "2", sys.executable, "-c", script]
    result = subprocess.run(command, env=environment(**settings), capture_output=True, text=True, timeout=60)
    assert "expect MPI worldSize to be 1" in result.stderr
