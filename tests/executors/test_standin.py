"""The stand-in has upstream's traps, so the tests that pass on it show that the backends avoid them."""

import importlib
import subprocess
import sys
from datetime import timedelta

import pytest

from support.jobs import environment
from support.slurm import open_mpi  # noqa: F401
from support.tensorrt import write_engine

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


def test_unknown_names_and_wrong_types_are_errors(api):
    with pytest.raises((AttributeError, ValueError)):
        api.ExecutorConfig().max_batchsize = 4
    for wrong in ({"max_new_tokens": 4}, {"top_p": 0.0}, {"top_k": 1.5}, {"seed": -1}):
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
