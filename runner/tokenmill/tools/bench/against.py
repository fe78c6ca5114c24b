"""Gives the requests of a finished run to another tool: transformers, vLLM or TensorRT-LLM's benchmarks."""

import dataclasses
import importlib.util
import json
import logging
import os
import re
import shutil
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from tokenmill.cluster.engine_command import engine_command
from tokenmill.cluster.mpi import LIBRARY_VARIABLE, OPEN_MPI_LIBRARY
from tokenmill.cluster.placement import RankHost, place_replicas
from tokenmill.engine_process.reaper import ReapedProcess, make_scratch
from tokenmill.errors import InvalidJob, JobFailed
from tokenmill.executors import vllm
from tokenmill.executors.protocol import Blueprint, Setup
from tokenmill.executors.unsupported import other_backends_settings
from tokenmill.executors.vllm.arguments import engine_faults
from tokenmill.inputs.dataset import open_dataset
from tokenmill.job.section import Effect
from tokenmill.job.spec import Job
from tokenmill.rows.prepare import Preparer
from tokenmill.runtime.resolve import Resolved, resolve
from tokenmill.store.folder import OutputFolder
from tokenmill.tools.bench.timing import Figures
from tokenmill.tools.bench.workload import Workload, change

log = logging.getLogger(__name__)

Requests = list[tuple[list[int], list[int]]]  # each prompt, and the length of each of its answers

TOOLS = ("transformers", "vllm", "trtllm-bench", "gptManagerBenchmark")
# What a tool would leave undone, and so be timed on less work than we were.
_BEYOND_ALL = ("json_schema", "regex", "choices", "logprobs", "top_logprobs", "prompt_logprobs")
_FOR_TRANSFORMERS = ("top_k", "top_p", "min_p", "repetition_penalty")


class OtherTool:
    """Construction refuses a comparison that cannot be made, before any time is spent."""

    def __init__(self, name: str, workload: Workload) -> None:
        self._name, self._workload = name, workload
        if workload.job.rollout:
            raise InvalidJob(f"--against {name}: it cannot run a rollout. To time the engine alone, give --input-len")
        resolved = resolve(workload.job)
        self._setup, self._blueprint = resolved.setup, resolved.blueprint
        sampling, model = self._setup.sampling, self._setup.model
        beyond = _BEYOND_ALL if name == "transformers" else (*_BEYOND_ALL, "beam_width")
        if used := [option for option in beyond if sampling.uses(option)]:
            raise InvalidJob(f"--against {name}: it cannot be timed with sampling.{used[0]}")
        if name == "transformers":
            if model.is_tensorrt or importlib.util.find_spec("torch") is None:
                raise InvalidJob("--against transformers needs torch, and a checkpoint as engine.model")
            return
        if name == "vllm":
            self._on_vllm = _resolve_on_vllm(workload.job, self._setup)
            return
        if name == "gptManagerBenchmark" and not model.is_tensorrt:
            raise InvalidJob("--against gptManagerBenchmark needs a TensorRT engine folder as engine.model")
        if name == "trtllm-bench" and (model.tokenizer_folder is None or self._setup.engine.weights == "random"):
            raise InvalidJob("--against trtllm-bench needs the model's tokenizer and its real weights")
        self._program = shutil.which(name, path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]))
        if self._program is None:
            raise InvalidJob(f"--against {name}: it is not installed here, or not on PATH")

    def time(self, our_output: Path, folder: Path) -> Figures:
        """The tool generates as many tokens for each prompt as our run did, on the GPUs of one replica."""
        folder.mkdir()
        requests = self._requests(our_output)
        runs = {"transformers": self._transformers, "vllm": self._vllm, "trtllm-bench": self._trtllm_bench}
        rate, gpus, details = runs.get(self._name, self._manager)(requests, folder)
        figures = {"output_tokens_per_second": rate, "output_tokens_per_second_per_gpu": rate / gpus if gpus else None}
        return {"backend": self._name, **figures, "gpus": gpus, **details}

    def _requests(self, our_output: Path) -> Requests:
        results = pq.read_table(OutputFolder(our_output).data, columns=["row", "num_output_tokens", "finish_reason"])
        lengths: dict[int, list[int]] = {}
        for line in results.to_pylist():
            if line["finish_reason"] != "error":
                lengths.setdefault(line["row"], []).append(max(1, line["num_output_tokens"]))
        dataset = open_dataset(self._workload.job)
        preparer = Preparer(self._workload.job, dataset.layout, self._setup.model, self._blueprint.limits)
        lines = (line for window in dataset.windows() for line in preparer.prepare(window).requests.to_pylist())
        return [(line["input_ids"], lengths[line["row"]]) for line in lines if line["row"] in lengths]

    def _transformers(self, requests: Requests, folder: Path) -> tuple[float, int, Figures]:
        engine, sampling = self._setup.engine, self._setup.sampling
        options: dict[str, Any] = {"do_sample": False, "num_beams": sampling.beam_width}
        if sampling.effective_temperature:
            options |= {"do_sample": True, "temperature": sampling.effective_temperature, "top_k": 0}
        options |= {
            name: value for name in _FOR_TRANSFORMERS if sampling.uses(name) and (value := getattr(sampling, name))
        }
        task = {"folder": str(self._setup.model.folder), "engine": engine.model_dump(mode="json"), "options": options}
        return self._script("plain_generate", task | {"requests": requests}, Blueprint(self._blueprint.limits), folder)

    def _vllm(self, requests: Requests, folder: Path) -> tuple[float, int, Figures]:
        task = {"setup": self._on_vllm.setup.model_dump(mode="json"), "requests": _one_per_answer(requests)}
        rate, gpus, details = self._script("vllm_generate", task, self._on_vllm.blueprint, folder)
        return rate, gpus, details | {"backend": "vllm.LLM"}  # ours may be the vllm backend

    def _script(self, name: str, task: Figures, blueprint: Blueprint, folder: Path) -> tuple[float, int, Figures]:
        """Run a module of this package that times a library."""
        task_file, result_file = folder / "task.json", folder / "result.json"
        task_file.write_text(json.dumps(task))
        gpus, _ = self._run([sys.executable, "-m", f"{__package__}.{name}", task_file, result_file], blueprint, folder)
        result = json.loads(result_file.read_bytes())
        return result["output_tokens"] / result["generation_seconds"], gpus, result

    def _trtllm_bench(self, requests: Requests, folder: Path) -> tuple[float, int, Figures]:
        engine, model = self._setup.engine, self._setup.model
        lines = (
            json.dumps({"task_id": number, "input_ids": ids, "output_tokens": length}) + "\n"
            for number, (ids, length) in enumerate(_one_per_answer(requests))
        )
        (folder / "dataset.jsonl").write_text("".join(lines))
        checkpoint = model.tokenizer_folder if model.is_tensorrt else model.folder
        argv = [self._program, "--model", checkpoint, "--model_path", checkpoint, "--workspace", folder, "throughput"]
        argv += ["--dataset", folder / "dataset.jsonl", "--report_json", folder / "report.json"]
        if model.is_tensorrt:
            argv += ["--backend", "tensorrt", "--engine_dir", model.folder]
        else:
            argv += ["--backend", "pytorch", "--tp", str(engine.tensor_parallel), "--pp", str(engine.pipeline_parallel)]
        argv += ["--streaming"] if self._workload.streaming else []
        gpus, _ = self._run(argv, self._on_open_mpi(mode="orchestrator"), folder)  # it spawns its own workers
        performance = json.loads((folder / "report.json").read_bytes())["performance"]
        return performance["system_output_throughput_tok_s"], gpus, {}

    def _manager(self, requests: Requests, folder: Path) -> tuple[float, int, Figures]:
        samples = [
            {"input_len": len(ids), "input_ids": ids, "output_len": length, "task_id": -1}
            for ids, length in _one_per_answer(requests)
        ]
        (folder / "dataset.json").write_text(json.dumps({"metadata": {}, "samples": samples}))
        argv = [self._program, "--engine_dir", self._setup.model.folder, "--dataset", folder / "dataset.json"]
        argv += ["--max_num_samples", str(len(samples)), *(["--streaming"] if self._workload.streaming else [])]
        gpus, printed = self._run(argv, self._on_open_mpi(mode="leader"), folder)
        if not (rate := re.search(r"\[BENCHMARK\] token_throughput\(token/sec\) ([\d.]+)", printed)):
            raise JobFailed(f"gptManagerBenchmark printed no token_throughput:\n{printed[-2000:]}")
        return float(rate[1]), gpus, {}

    def _on_open_mpi(self, mode: Any) -> Blueprint:
        return dataclasses.replace(
            self._blueprint, mode=mode, wrapper=(), environment={LIBRARY_VARIABLE: OPEN_MPI_LIBRARY}
        )

    def _run(self, argv: Sequence[object], blueprint: Blueprint, folder: Path) -> tuple[int, str]:
        """Start it as an engine would be started. Returns its number of GPUs, and what it printed."""
        (place,) = place_replicas([RankHost.here(self._setup.engine.device)], blueprint.world_size, 1).places
        assert place
        scratch = make_scratch()
        command = engine_command(place, blueprint, list(map(str, argv)), scratch)
        with (folder / "log").open("wb") as output:
            process = ReapedProcess(command.argv, command.environment, scratch, output)
        try:
            while (status := process.wait(1)) is None:
                pass
        finally:
            process.end()
        printed = (folder / "log").read_text(errors="replace")
        if status:
            raise JobFailed(f"{self._name} exited with status {status}:\n{printed[-2000:]}")
        return place.num_gpus, printed


def _resolve_on_vllm(job: Job, ours: Setup) -> Resolved:
    """A job that is tuned for another backend is compared with vLLM's defaults for what vLLM does not take."""
    if not vllm.is_installed():
        raise InvalidJob("--against vllm: it is not installed here")
    unset = [f"engine.{name}" for name in _tuning_that_vllm_refuses(ours) if job.engine.uses(name)]
    try:
        resolved = resolve(change(job, {"engine.backend": "vllm", **dict.fromkeys(unset)}))
    except InvalidJob as error:
        raise InvalidJob(f"--against vllm: {error}") from None
    if unset:
        log.info("vLLM will run without %s", ", ".join(unset))
    return resolved


def _tuning_that_vllm_refuses(ours: Setup) -> list[str]:
    """A setting that bears on the results, such as an adapter, is not among them: vLLM would do other work."""
    engine = ours.engine
    setup = ours.model_copy(update={"engine": engine.model_copy(update={"backend": "vllm"})})
    refused = other_backends_settings(setup) | engine_faults(setup)
    tuning = [name for name in type(engine).model_fields if engine.effect_of(name) in (Effect.NONE, Effect.CACHE)]
    another_librarys = ["options"] if engine.backend != "vllm" else []
    return [name for name in tuning if f"engine.{name}" in refused] + another_librarys


def _one_per_answer(requests: Requests) -> list[tuple[list[int], int]]:
    return [(ids, length) for ids, lengths in requests for length in lengths]
