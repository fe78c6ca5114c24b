"""A tensor-parallel engine, as real MPI processes, answers as one process does."""

import contextlib
import math
import os

import numpy as np
import psutil
import pytest

from support.builtin import answers, complete, drain, make_requests, make_setup, random_prompts
from support.families import save_model
from support.jobs import environment, wait_until
from support.models import save_tiny_model
from support.shards import complete_sharded
from tokenmill.cluster.placement import RankHost, place_replicas
from tokenmill.engine_process.client import EngineFailure
from tokenmill.engine_process.local import LocalEngine
from tokenmill.executors import builtin
from tokenmill.executors.builtin.models.families import FAMILIES

VOCAB_SIZE = 387  # neither 2 nor 4 divides it
SCORES = {"max_tokens": 12, "logprobs": True, "prompt_logprobs": True}
MIXED = {**SCORES, "top_logprobs": 2, "columns": {"beam_width": "width"}}
OPTIONS = [
    {"beam_width": 1},
    {"temperature": 0.9, "top_p": 0.9, "n": 3},
    {"beam_width": 3},
    {"repetition_penalty": 1.3, "min_tokens": 6},
] * 2
# With those that run expert-parallel, they have every kind of weight that is split.
SHARDED_TYPES = ("deepseek_v2", "glm4_moe", "granitemoe", "olmo3", "phi3", "qwen3_5_moe_text", "qwen3_next")
PROMPTS = random_prompts(len(OPTIONS), longest=40, prefix=20, vocab_size=VOCAB_SIZE)


@pytest.fixture(scope="module")
def biased_model(tmp_path_factory):
    """With 2 KV heads, which 4 ranks must copy."""
    settings = {"vocab_size": VOCAB_SIZE, "attention_bias": True, "mlp_bias": True, "intermediate_size": 130}
    return save_tiny_model(tmp_path_factory.mktemp("biased"), with_tokenizer=False, **settings)


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts an engine whose ranks all see this machine's devices. It may leave no process and no file behind."""
    temporary = tmp_path / "temporary"
    temporary.mkdir()
    monkeypatch.setenv("PYTHONPATH", environment()["PYTHONPATH"])
    monkeypatch.setenv("TMPDIR", str(temporary))
    processes, shared_files = [], set()

    @contextlib.contextmanager
    def start(model, sampling, **engine):
        setup, before = make_setup(model, sampling, **engine), set(psutil.Process().children(recursive=True))
        blueprint = builtin.inspect(setup)
        (place,) = place_replicas([RankHost.here("cpu")], blueprint.world_size, replicas=1).places
        with LocalEngine(setup, blueprint, place, tmp_path / "engine.log") as sharded:
            processes.extend(set(psutil.Process().children(recursive=True)) - before)
            ranks = [
                process for process in processes if process.cmdline()[1:3] == ["-m", "tokenmill.engine_process.server"]
            ]
            assert len(ranks) == setup.engine.tensor_parallel
            shared_files.update(area.path for rank in ranks for area in rank.memory_maps() if "/dev/shm/" in area.path)
            yield sharded, ranks

    yield start
    wait_until(lambda: not any(process.is_running() for process in processes))
    assert not [path for path in shared_files if os.path.exists(path)]
    assert not [path for path in temporary.rglob("*") if path.is_file()]


def flat(lines, column):
    return np.array([value for line in lines for value in line[column] if value is not None])


def assert_same(lines, expected, tolerance=1e-4):
    assert answers(lines) == answers(expected)
    for column in ("logprobs", "prompt_logprobs", "top_logprobs"):
        np.testing.assert_allclose(flat(lines, column), flat(expected, column), atol=tolerance)


@pytest.mark.parametrize("size", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_greedy_sampled_and_beams_equal_the_unsharded_and_a_lost_rank_is_noticed(start, biased_model, size):
    expected, _ = complete(biased_model, PROMPTS, MIXED, OPTIONS)
    with start(biased_model, MIXED, tensor_parallel=size, max_batch_tokens=48) as (engine, ranks):
        engine.submit(make_requests(PROMPTS, 12, OPTIONS))
        assert_same(drain(engine, len(PROMPTS)), expected)
        ports = [port for rank in ranks for port in rank.net_connections() if port.status == psutil.CONN_LISTEN]
        assert {port.laddr.ip for port in ports} == {"127.0.0.1"}

        max(ranks, key=lambda rank: rank.pid).kill()
        with pytest.raises(EngineFailure):
            engine.submit(make_requests(PROMPTS, 12, OPTIONS))
            drain(engine, len(PROMPTS))


def test_more_ranks_than_kv_heads(biased_model):
    sharded = complete_sharded(biased_model, PROMPTS, MIXED, OPTIONS, tensor_parallel=4, max_batch_tokens=48)
    assert_same(sharded, complete(biased_model, PROMPTS, MIXED, OPTIONS)[0])


@pytest.mark.parametrize("size", [2, 4])
def test_fp8_errs_no_more_than_unsharded(tiny_model, size):
    """Each rank scales its own share, so the roundings differ from the unsharded ones, but are as fine."""
    prompts, sampling = random_prompts(16), SCORES | {"max_tokens": 2}
    fp8 = {"quantization": "fp8", "kv_dtype": "fp8"}
    exact, rounded = (flat(complete(tiny_model, prompts, sampling, **kind)[0], "prompt_logprobs") for kind in ({}, fp8))
    sharded = flat(complete_sharded(tiny_model, prompts, sampling, tensor_parallel=size, **fp8), "prompt_logprobs")
    assert np.std(sharded - exact) == pytest.approx(np.std(rounded - exact), rel=0.25)


@pytest.mark.parametrize(
    ("model_type", "size", "expert_parallel"),
    [
        *(pytest.param(name, 2, 1, marks=() if name in SHARDED_TYPES else pytest.mark.slow) for name in FAMILIES),
        *[("gpt_oss", 4, 2), ("deepseek_v3", 4, 4), ("gemma4_text", 2, 2)],
    ],
)
def test_each_family(model_type, size, expert_parallel, tmp_path):
    model, prompts = save_model(tmp_path, model_type, vocab_size=VOCAB_SIZE), PROMPTS[:2]
    sampling = {**SCORES, "max_tokens": 3, "top_logprobs": 2}
    sharded = complete_sharded(model, prompts, sampling, tensor_parallel=size, expert_parallel=expert_parallel)
    assert_same(sharded, complete(model, prompts, sampling)[0], 3e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(("model_type", "expert_parallel"), [("gemma4_text", 1), ("qwen3_5_moe_text", 2)])
def test_two_ranks_on_the_gpu_over_nccl_and_in_graphs(start, model_type, expert_parallel, tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_IB_DISABLE", "1")
    model = save_model(tmp_path / "model", model_type, vocab_size=VOCAB_SIZE)
    expected, _ = complete(model, PROMPTS, MIXED, OPTIONS)
    settings = {"device": "cuda", "dtype": "float32", "kv_tokens": 8192, "max_batch_size": 32, "max_batch_tokens": 48}
    with start(model, MIXED, tensor_parallel=2, expert_parallel=expert_parallel, **settings) as (engine, ranks):
        engine.submit(make_requests(PROMPTS, 12, OPTIONS))
        assert_same(drain(engine, len(PROMPTS)), expected, 2e-3)
        assert engine.stats().counters["graph_steps"] > 0
        ports = [port for rank in ranks for port in rank.net_connections() if port.status == psutil.CONN_LISTEN]
        assert {port.laddr.ip for port in ports} == {"127.0.0.1"}


def test_each_rank_reads_only_its_shard(biased_model, monkeypatch):
    import torch

    from tokenmill.executors.builtin.models import weights
    from tokenmill.executors.builtin.models.loading import load_model
    from tokenmill.executors.builtin.models.shard import Shard

    shares, read = {}, weights.CheckpointWeights.read

    def read_and_note(self, name, shape, *part):
        weight = read(self, name, shape, *part)
        if len(shape) == 2:
            shares.setdefault(name, []).append(weight.values.numel() / math.prod(shape))
        return weight

    monkeypatch.setattr(weights.CheckpointWeights, "read", read_and_note)
    for rank in range(4):
        load_model(make_setup(biased_model), Shard(torch.device("cpu"), rank, 4))
    assert len(shares) == 2 + 2 * 7
    for name, parts in shares.items():
        is_copied = "k_proj" in name or "v_proj" in name
        assert parts == pytest.approx([0.5 if is_copied else 0.25] * 4, abs=0.02), name
