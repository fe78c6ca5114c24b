"""What the contract leaves out, on real vLLM: whole jobs, sharding, and where it differs from builtin if left alone."""

import ipaddress
import json

import numpy as np
import psutil
import pyarrow as pa
import pytest

from support import vllm
from support.jobs import finish, random_prompts, read_rows, read_stats, tokenmill, wait_until, write_job
from support.models import TINY_EOS_ID, save_tiny_model
from support.processes import watched  # noqa: F401
from support.requests import generate, open_driver, setup_for
from support.vllm import shared_vllm  # noqa: F401
from tokenmill.errors import InvalidJob
from tokenmill.executors.batches import REQUESTS
from tokenmill.executors.vllm.arguments import llm_arguments
from tokenmill.store.folder import OutputFolder

pytestmark = vllm.MARKS
in_float32 = pytest.mark.skipif(vllm.ON_GPU, reason="compares tokens with builtin's in float32, on the CPU")
PATIENCE = 900  # seconds: each of vLLM's processes takes a while to import it
PROMPTS = random_prompts(6)
TRACED = vllm.SETTINGS["options"] | {"compilation_config": {"mode": 2, "backend": "eager"}}  # this builds no C++


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("for-vllm"), head_dim=vllm.HEAD_DIM)


def vllm_setup(model, sampling=(), **engine):
    return setup_for(model, sampling, backend="vllm", **vllm.SETTINGS | engine)


def answers(lines):
    return [(line["output_ids"], line["finish_reason"]) for line in lines]


def on_builtin(model, sampling, prompts=PROMPTS, **request):
    return generate(setup_for(model, sampling, backend="builtin", device="cpu"), prompts, **request)


def open_ports(processes):
    """Those that other hosts could reach."""
    connections = [connection for process in processes for connection in process.net_connections()]
    addresses = [connection.laddr for connection in connections if connection.status == psutil.CONN_LISTEN]
    return [address for address in addresses if not ipaddress.ip_address(address.ip).is_loopback]


def test_a_killed_engine_core_costs_a_restart_and_no_row(model, tmp_path, watched, gate):
    from vllm.utils import network_utils

    engine = {"model": model, "backend": gate.before("vllm"), "max_batch_size": 4, **vllm.SETTINGS}
    sampling = {"temperature": 1, "n": 2, "max_tokens": 64, "ignore_eos": True}
    job = write_job(tmp_path, 100, engine=engine, sampling=sampling, output={"commit_seconds": 0.2}, replicas=1)
    out, command = OutputFolder(tmp_path / "out"), watched.start("run", job)
    wait_until(lambda: out.parts() or command.poll() is not None, PATIENCE)
    (ours,) = watched.processes()["engine"][:1]
    theirs = ours.children(recursive=True)
    (core,) = [process for process in theirs if "EngineCore" in " ".join(process.cmdline())]
    assert ours.environ()["VLLM_NO_USAGE_STATS"] == "1"
    # Older releases meet at torch's TCP store, which listens on all interfaces whatever address it is given.
    assert len(open_ports([ours, *theirs])) <= (not hasattr(network_utils, "get_file_store_init_method"))
    core.kill()
    gate.open()

    printed = finish(command, timeout=PATIENCE)
    assert printed.count("Restarting") == 1 and "no progress" not in printed
    results = read_rows(out.path)
    assert [(line["row"], line["sample"]) for line in results] == [(row, n) for row in range(100) for n in range(2)]
    assert {(len(line["output_ids"]), line["finish_reason"]) for line in results} == {(64, "length")}
    assert read_stats(out.path)["attempts"][-1]["replicas"][0]["engine_failures"] == 1


@in_float32
@pytest.mark.parametrize(
    ("family", "sharding"),
    [
        # On the CPU, vLLM makes a stage's buffers only when it compiles.
        ({"model_type": "llama"}, {"pipeline_parallel": 2, "cuda_graphs": True, "options": TRACED}),
        # Its CPU kernel crashes on experts that another rank holds, so test_vllm_sharded.py has expert_parallel.
        ({"model_type": "mixtral", "num_local_experts": 4}, {"tensor_parallel": 2}),
    ],
    ids=["pipeline", "tensor"],
)
def test_a_sharded_job_gives_the_answers_of_builtin(tmp_path, watched, family, sharding):
    model = save_tiny_model(tmp_path / "model", head_dim=vllm.HEAD_DIM, **family)
    sampling = {"max_tokens": 12, "ignore_eos": True}
    job = write_job(tmp_path, PROMPTS, engine={"model": model, **vllm.SETTINGS, **sharding}, sampling=sampling)
    finish(watched.start("run", job), timeout=PATIENCE)
    assert read_stats(tmp_path / "out")["backend"] == "vllm"  # by auto
    assert answers(read_rows(tmp_path / "out")) == answers(on_builtin(model, sampling))


@in_float32
def test_constraints_give_the_answers_and_errors_of_builtin(model, shared_vllm):
    schema = {"type": "object", "properties": {"a": {"enum": [1, 2]}, "b": {"type": "boolean"}}}
    schema |= {"required": ["a", "b"], "additionalProperties": False}
    options = [{"json_schema": json.dumps(schema)}, {"regex": r"\d{3}"}, {"regex": "x{40}"}, {"regex": "x{41}"}]
    options += [{"regex": "("}, {}]
    sampling = {"json_schema": {"column": "schema"}, "regex": {"column": "regex"}, "max_tokens": 40, "keep_stop": True}
    lines = generate(vllm_setup(model, sampling), PROMPTS, options=options)
    assert answers(lines) == answers(on_builtin(model, sampling, options=options))
    assert [line["finish_reason"] for line in lines[:5]] == ["stop", "stop", "stop", "length", "error"]
    assert lines[4]["error_code"] == "bad_option"


def test_an_answer_that_left_its_constraint_is_an_error_row(model, shared_vllm, monkeypatch):
    monkeypatch.setattr("tokenmill.executors.vllm.runtime._structured_outputs", lambda grammar: None)
    (line,) = generate(vllm_setup(model, {"regex": "x{5}"}), PROMPTS[:1])
    assert line["error_code"] == "constraint_failed"


def test_a_value_that_vllm_would_change_fails_its_row_alone(model, shared_vllm):
    options = [{"temperature": 0.001}, {"temperature": 1}]
    lines = generate(vllm_setup(model, {"temperature": {"column": "t"}}), PROMPTS[:2], options=options)
    assert [line["error_code"] for line in lines] == ["bad_option", None]


def test_min_tokens_does_not_hold_back_an_eos_id_that_the_job_replaced(model, shared_vllm):
    sampling = {"temperature": 2, "n": 300, "min_tokens": 12, "ignore_eos": True}
    assert any(TINY_EOS_ID in line["output_ids"] for line in generate(vllm_setup(model, sampling), PROMPTS[:1]))


def test_only_the_tail_of_a_prompt_is_scored(model, shared_vllm):
    prompt, sampling = PROMPTS[0], {"prompt_logprobs": True, "top_logprobs": 2, "max_tokens": 0}
    with open_driver(vllm_setup(model, sampling)) as driver:
        firsts = [0, 1, 5, len(prompt)]
        rows = [{"row": first, "input_ids": prompt, "max_tokens": 0, "score_from": first} for first in firsts]
        driver.executor.submit(pa.RecordBatch.from_pylist(rows, schema=REQUESTS))
        lines = {line["row"]: line for line in driver.lines(len(firsts))}
    for first in firsts[1:]:
        np.testing.assert_allclose(lines[first]["prompt_logprobs"], lines[0]["prompt_logprobs"][first:], atol=0.05)
        assert len(lines[first]["prompt_top_ids"]) == len(prompt) - first


def test_an_answer_that_outgrows_the_cache_is_an_error_and_not_a_short_answer(model):
    options = vllm.SETTINGS["options"] | {"kv_cache_memory_bytes": 2**18}
    with open_driver(vllm_setup(model, {"ignore_eos": True}, options=options)) as driver:
        room = driver.executor.limits.cache_tokens
        assert room < driver.executor.limits.max_prompt_tokens
        (fitting,), (cut,) = driver.run([[5] * room], max_tokens=1), driver.run([[5] * room], max_tokens=2)
    assert (fitting["finish_reason"], cut["error_code"]) == ("length", "kv_cache_too_small")


def test_a_memory_cap_becomes_a_share_of_the_device(model):
    from vllm.platforms import current_platform

    def share(gibibytes):
        return llm_arguments(setup_for(model, backend="vllm", gpu_memory_gb=gibibytes))["gpu_memory_utilization"]

    total = current_platform.get_device_total_memory() / 2**30
    assert 3 <= share(5) * total < 5
    assert share(10 * total) < 1


def test_an_option_that_vllm_lacks_is_the_jobs_fault(model):
    with pytest.raises(InvalidJob, match="no_such_option"):
        generate(vllm_setup(model, options={"no_such_option": 1}), PROMPTS)


def test_bench_gives_bare_vllm_the_same_requests(model, tmp_path):
    job = write_job(tmp_path, engine={"model": model, "backend": "vllm", **vllm.SETTINGS})
    shape = ("--input-len", 40, "--output-len", 6, "--requests", 10)
    printed = tokenmill("bench", job, *shape, "--against", "vllm", "--report", tmp_path / "out.json", timeout=PATIENCE)
    report = json.loads((tmp_path / "out.json").read_text())
    (bare,) = report["against"]
    assert (bare["prompt_tokens"], bare["output_tokens"]) == (report["prompt_tokens"], report["output_tokens"])
    assert (bare["output_tokens"], bare["reused_tokens"]) == (60, 0)
    assert "vllm.LLM" in printed and f"{bare['ratio']:.2f}x" in printed
