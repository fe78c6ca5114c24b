"""`tokenmill build`, on the stand-in."""

import os
import shlex
from unittest import mock

import pytest

from support.jobs import random_prompts, write_job
from support.requests import generate, inspect, setup_for
from support.tensorrt import EARLY_1_3, LATE_1_3, RELEASE_1_2
from tokenmill.cli.jobs import build
from tokenmill.errors import InvalidJob, JobFailed
from tokenmill.executors.protocol import Limits
from tokenmill.job.load import load_job
from tokenmill.runtime.resolve import resolve


@pytest.fixture
def run_build(standin, tiny_model, tmp_path):
    def run(*overrides, release=RELEASE_1_2, folder=tmp_path / "my engines" / "tiny"):
        standin(release)
        job = write_job(tmp_path, engine={"model": tiny_model, "backend": "auto"})
        with mock.patch.dict(os.environ):
            build(job, folder, list(overrides))
        return folder

    return run


@pytest.mark.parametrize("release", [RELEASE_1_2, EARLY_1_3])
def test_the_command_that_a_build_prints_runs_the_job_on_the_engine(run_build, tiny_model, capsys, release):
    folder = run_build(release=release)
    _, _, job_file, *settings = shlex.split(capsys.readouterr().out.splitlines()[-1])
    setup = resolve(load_job(job_file, [setting.removeprefix("--set=") for setting in settings])).setup
    assert (setup.engine.backend, setup.model.folder, setup.model.eos_ids) == ("tensorrt", folder, (2,))
    assert [*folder.parent.iterdir()] == [folder]
    checkpoint = setup_for(tiny_model, dict(setup.sampling), backend="trtllm")
    built, plain = ([line["output_ids"] for line in generate(each, random_prompts(2))] for each in (setup, checkpoint))
    assert built == plain


def test_the_engine_has_the_jobs_parallelism_and_limits(run_build):
    engine = {"tensor_parallel": 2, "pipeline_parallel": 3, "dtype": "float16"}
    engine |= {"max_batch_size": 5, "max_batch_tokens": 64, "max_sequence_tokens": 100}
    folder = run_build("sampling.beam_width=3", *(f"engine.{key}={value}" for key, value in engine.items()))
    blueprint = inspect(setup_for(folder, {"beam_width": 3}, eos_ids=2, chunked_prefill=False))
    assert (blueprint.world_size, blueprint.dtype, blueprint.limits) == (6, "float16", Limits(384, 64, 100, 15))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("sampling.presence_penalty=1", "other rows' tokens"),
        ("engine.quantization=fp8", "name an FP8 one"),
        ("engine.medusa_choices=[[0]]", "with trtllm-build"),
        ("engine.weights=random", "builtin or trtllm"),
    ],
)
def test_what_the_engine_could_not_run_is_refused_before_building(run_build, tmp_path, setting, message):
    with pytest.raises(InvalidJob, match=message):
        run_build(setting)
    assert not (tmp_path / "my engines").exists()


def test_a_build_needs_a_checkpoint_a_free_folder_and_a_release_with_engines(run_build, tiny_engine):
    with pytest.raises(InvalidJob, match="Name a Hugging Face checkpoint"):
        run_build(f"engine.model={tiny_engine}")
    for taken in (tiny_engine, tiny_engine / "config.json"):
        with pytest.raises(InvalidJob, match="is there already"):
            run_build(folder=taken)
    with pytest.raises(InvalidJob, match=r"1\.3\.0rc29 has no engines"):
        run_build(release=LATE_1_3)


def test_a_failed_build_gives_its_cause_and_leaves_nothing(run_build, tmp_path):
    with pytest.raises(JobFailed, match="divisible by tp_size"):
        run_build("engine.tensor_parallel=7")
    assert not any((tmp_path / "my engines").iterdir())
