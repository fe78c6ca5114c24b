import dataclasses
import json
import os
import shutil
import sys

import numpy as np
import pyarrow as pa
import pytest

from support.executors import read_traces
from support.jobs import ECHO, random_prompts, tokenmill, write_job
from support.models import with_config
from support.slurm import open_mpi  # noqa: F401
from tokenmill.errors import InvalidJob
from tokenmill.inputs.dataset import open_dataset
from tokenmill.job.load import load_job
from tokenmill.tools.bench.against import OtherTool
from tokenmill.tools.bench.report import benchmark
from tokenmill.tools.bench.workload import WorkloadShape, make_workload, sample_rows


def bench(job, *arguments, **variables):
    report = job.parent / "report.json"
    printed = tokenmill("bench", job, *arguments, "--report", report, timeout=300, **variables)
    return json.loads(report.read_text()), printed


def test_a_sample_is_timed_after_a_warm_up_and_beside_another_backend(tmp_path):
    job = write_job(tmp_path, 500, echo={"folder": str(tmp_path)}, sampling={"n": 2, "temperature": 1})
    report, printed = bench(job, "--requests", 40, "--streaming", "--against", ECHO)
    assert (report["rows"], report["samples"], report["output_tokens"]) == (40, 80, 640)
    assert report["output_tokens_per_second"] == pytest.approx(640 / report["generation_seconds"])
    (other,) = report["against"]
    assert other["ratio"] == pytest.approx(report["output_tokens_per_second"] / other["output_tokens_per_second"])
    assert f"{other['ratio']:.2f}x" in printed
    assert all(sum(len(step["rows"]) for step in steps) > 40 for steps in read_traces(tmp_path))
    assert not (tmp_path / "out").exists()

    before = (tmp_path / "report.json").read_bytes()
    assert "never overwritten" in tokenmill("bench", job, "--report", tmp_path / "report.json", status=2)
    assert (tmp_path / "report.json").read_bytes() == before
    assert "output folder" in tokenmill("bench", job, "--report", tmp_path / "out/report.json", status=2)


def test_a_synthetic_load_needs_only_a_config_and_is_compared_with_transformers(tmp_path, quick_model):
    (tmp_path / "shape").mkdir()
    shutil.copy(quick_model / "config.json", tmp_path / "shape")
    (tmp_path / "job.yaml").write_text("engine: {model: shape, weights: random}\n")
    lengths = ["--input-len", 24, "--output-len", 6, "--requests", 10]
    report, _ = bench(tmp_path / "job.yaml", *lengths, "--against", "transformers")
    assert (report["backend"], report["random_weights"]) == ("builtin", True)
    assert (report["prompt_tokens"], report["output_tokens"], report["reused_tokens"]) == (240, 60, 0)
    assert report["against"][0]["output_tokens"] == 60 and report["against"][0]["ratio"] > 0


def test_the_baseline_fills_its_memory_batch_by_batch_and_backs_off_when_it_runs_out(monkeypatch):
    import torch

    from tokenmill.tools.bench import plain_generate

    sizes = []

    def generate(model, batch, options):
        if len(batch) * sum(plain_generate.padded_lengths(batch)) > 800:
            raise torch.OutOfMemoryError
        sizes.append(len(batch))
        return 1

    monkeypatch.setattr(plain_generate, "generate", generate)
    monkeypatch.setattr(plain_generate, "room_in_tokens", lambda model: 1000)
    requests = [([7] * 5, [5])] * 150 + [([7] * 245, [5, 5, 5])]
    result = plain_generate.time_requests(torch.zeros(1), requests, {"num_beams": 1})
    assert sizes[1:] == [3, 75, 75]  # after the warm-up
    assert (result["output_tokens"], result["generation_seconds"], result["batch_size"]) == (765, 3, 75)


def test_gpus_that_only_the_shell_names_do_not_swell_the_workload(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "97,98")
    workload = make_workload(load_job(write_job(tmp_path)), WorkloadShape(input_len=8), tmp_path)
    assert workload.description["requests"] == 64


@pytest.mark.parametrize(("num_rows", "count"), [(10, 10), (11, 10), (1000, 1), (1000, 33), (10**9, 4096)])
def test_sampled_rows_are_distinct_and_spread_evenly(num_rows, count):
    rows = sample_rows(num_rows, count)
    assert len(np.unique(rows)) == count and rows[0] >= 0 and rows[-1] < num_rows
    assert rows.mean() == pytest.approx((num_rows - 1) / 2, rel=0.03, abs=0.5)


def test_a_sample_keeps_the_jobs_columns_and_options(tmp_path):
    table = pa.table({"row": range(100), "ids": random_prompts(100), "error": [n % 7 + 1 for n in range(100)]})
    job = load_job(write_job(tmp_path, table, sampling={"max_tokens": {"column": "error"}}))
    sample = open_dataset(make_workload(job, WorkloadShape(requests=10), tmp_path).job)
    layouts = [dataclasses.replace(each.layout, schema=None, sources=None) for each in (sample, open_dataset(job))]
    assert layouts[0] == layouts[1]  # but for the ids' type
    (window,) = sample.windows()
    assert window["source_row"].to_pylist() == sample_rows(100, 10).tolist()


@pytest.mark.parametrize(
    ("shape", "against", "message"),
    [
        (WorkloadShape(input_len=500, output_len=100), [], "do not fit"),
        (WorkloadShape(input_len=8, requests=10**12), [], "at most"),
        (WorkloadShape(), ["sglang"], "choose from"),
        (WorkloadShape(), ["gptManagerBenchmark"], "needs a TensorRT engine folder"),
    ],
)
def test_a_benchmark_that_cannot_run_is_refused_first(tmp_path, shape, against, message):
    with pytest.raises(InvalidJob, match=message):
        benchmark(load_job(write_job(tmp_path)), shape, against)


def test_vllm_is_timed_without_our_tuning_but_with_our_sampling(tmp_path_factory, tiny_model, monkeypatch, caplog):
    def vllm_for(sampling=(), **engine):
        folder = tmp_path_factory.mktemp("job")
        job = load_job(write_job(folder, engine={"model": tiny_model, **engine}, sampling=dict(sampling)))
        return OtherTool("vllm", make_workload(job, WorkloadShape(requests=4), folder))._on_vllm.setup.engine

    monkeypatch.setattr("tokenmill.executors.vllm.is_installed", lambda: True)
    caplog.set_level("INFO", "tokenmill")
    engine = vllm_for(speculation="ngram", scheduler_policy="guaranteed_no_evict", max_batch_size=7)
    assert (engine.backend, engine.scheduler_policy, engine.max_batch_size) == ("vllm", None, 7)
    assert "without engine.scheduler_policy, engine.speculation" in caplog.text
    assert vllm_for(chunked_prefill=True, kv_tokens=512).chunked_prefill and "without engine.kv_tokens" in caplog.text
    assert vllm_for(backend=ECHO, options={"rows_per_step": 1}).options == {}
    assert vllm_for(backend="vllm", options={"block_size": 32}).options == {"block_size": 32}
    with pytest.raises(InvalidJob, match=r"^--against vllm: sampling\.temperature"):
        vllm_for({"temperature": 3})
    with pytest.raises(InvalidJob, match=r"^--against vllm: engine\.quantization"):
        gptq = with_config(tiny_model, tmp_path_factory.mktemp("gptq"), quantization_config={"quant_method": "gptq"})
        vllm_for(model=gptq, backend=ECHO, quantization="fp8")


# Upstream's tools cannot be installed here. These accept their options and formats, and report 1 token/s per token.
STAND_INS = {
    "trtllm-bench": """
parser.add_argument("--model", required=True); parser.add_argument("--model_path"); parser.add_argument("--workspace")
command = parser.add_subparsers(required=True).add_parser("throughput", allow_abbrev=False)
for name in ("dataset", "report_json", "engine_dir", "tp", "pp"):
    command.add_argument(f"--{name}")
command.add_argument("--backend", choices=["pytorch", "tensorrt"])
arguments = parser.parse_args()
lines = [json.loads(line) for line in open(arguments.dataset)]
assert all(set(line) == {"task_id", "input_ids", "output_tokens"} for line in lines)
rate = sum(line["output_tokens"] for line in lines)
json.dump({"performance": {"system_output_throughput_tok_s": rate}}, open(arguments.report_json, "w"))
""",
    "gptManagerBenchmark": """
for name in ("engine_dir", "dataset", "max_num_samples"):
    parser.add_argument(f"--{name}", required=True)
samples = json.load(open(parser.parse_args().dataset))["samples"]
assert all(sample["input_len"] == len(sample["input_ids"]) and sample["task_id"] == -1 for sample in samples)
print(f"[BENCHMARK] token_throughput(token/sec) {sum(sample['output_len'] for sample in samples):.2f}")
""",
}


@pytest.mark.openmpi
def test_upstreams_tools_get_the_same_requests(tmp_path, tiny_model, open_mpi):
    for name, source in STAND_INS.items():
        preamble = f"#!{sys.executable}\nimport argparse, json\nparser = argparse.ArgumentParser(allow_abbrev=False)"
        (tmp_path / name).write_text(preamble + source)
        (tmp_path / name).chmod(0o755)
    table = pa.table({"input_ids": [[5, 6], None, [7]], "budget": [3, 4, 5]})
    sampling = {"max_tokens": {"column": "budget"}, "n": 2, "temperature": 1}
    job = write_job(tmp_path, table, sampling=sampling, engine={"tokenizer": tiny_model})
    config = tmp_path / "model/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"build_config": {}}))
    against = [word for name in STAND_INS for word in ("--against", name)]
    report, _ = bench(job, *against, PATH=f"{tmp_path}:{os.environ['PATH']}")
    assert [other["output_tokens_per_second"] for other in report["against"]] == [16, 16]
