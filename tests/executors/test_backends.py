import subprocess
import sys

import pytest

from support.data import make_job
from support.jobs import environment, write_bare_model
from support.models import with_config
from support.requests import inspect, setup_for
from support.tensorrt import EARLY_1_3, LATE_1_3, MIDDLE_1_3, RELEASE_1_2, RELEASE_1_4, RELEASES, write_engine
from tokenmill.checkpoint.locate import locate_model
from tokenmill.errors import InvalidJob
from tokenmill.executors.backends import choose_backend, get_backend
from tokenmill.executors.protocol import Limits, Setup
from tokenmill.executors.tensorrt_llm.installation import find_installation
from tokenmill.executors.unsupported import refuse
from tokenmill.job.engine import Engine
from tokenmill.job.sampling import Sampling
from tokenmill.runtime.resolve import resolve


def choice(model, has_gpu, sampling=(), **settings):
    engine = Engine(model=str(model), **settings)
    capability = (9, 0) if has_gpu else None
    return choose_backend(
        Setup(engine=engine, sampling=Sampling(**dict(sampling)), model=locate_model(engine), gpu_capability=capability)
    )


def chosen(*arguments, **settings):
    return choice(*arguments, **settings)[0]


def test_auto_takes_tensorrt_llm_only_where_it_can_run(standin, tiny_model, tiny_engine):
    if find_installation() is None:
        assert chosen(tiny_model, has_gpu=True) == "builtin"
    standin()
    assert chosen(tiny_engine, has_gpu=False) == "tensorrt"
    assert chosen(tiny_model, has_gpu=True) == "trtllm"
    assert chosen(tiny_model, has_gpu=False) == "builtin"
    assert chosen(tiny_model, has_gpu=True, backend="builtin") == "builtin"


def test_auto_falls_back_to_builtin_for_a_job_that_only_it_can_run(standin, tiny_model):
    standin()
    scoring = {"prompt_logprobs": True}
    assert choice(tiny_model, True, quantization="fp8") == ("builtin", "trtllm cannot honour engine.quantization")
    assert choice(tiny_model, True, scoring) == ("builtin", "trtllm cannot honour sampling.prompt_logprobs")
    assert chosen(tiny_model, True, gpu_memory_gb=20) == "builtin"
    assert chosen(tiny_model, True, scoring, pipeline_parallel=2) == "trtllm"  # neither can, and trtllm will say why


def test_auto_passes_over_a_tensorrt_llm_that_does_not_know_the_model(standin, tiny_model, tmp_path):
    standin()
    model = with_config(tiny_model, tmp_path, model_type="mistral", architectures=["MistralForCausalLM"])
    assert choice(model, True) == ("builtin", "TensorRT-LLM 1.2.1 does not know the model's architecture")
    assert chosen(model, True, pipeline_parallel=2) == "trtllm"  # nothing else here has pipelines


@pytest.mark.parametrize(
    ("release", "abilities"),
    [
        (RELEASE_1_2, (True, True, False)),
        (EARLY_1_3, (True, True, False)),
        (MIDDLE_1_3, (False, True, False)),
        (LATE_1_3, (False, False, False)),
        (RELEASE_1_4, (False, False, True)),
    ],
)
def test_an_installation_is_told_by_its_files_and_not_by_its_number(standin, release, abilities):
    (standin(release, editable=True) / "tensorrt_llm" / "version.py").write_text('__version__ = "1.3.0"')
    installation = find_installation()
    assert (installation.has_engines, installation.has_cpp_sampler, installation.has_row_seeds) == abilities


@pytest.mark.parametrize(
    ("sampling", "releases"),
    [
        ({"temperature": 1, "presence_penalty": 1}, {LATE_1_3, RELEASE_1_4}),
        ({"repetition_penalty": {"column": "penalty"}}, {LATE_1_3, RELEASE_1_4}),
        ({"temperature": 0.7, "logprobs": True}, {LATE_1_3, RELEASE_1_4}),
        ({"top_k": 2000}, {LATE_1_3, RELEASE_1_4}),
        ({"temperature": 1, "seed": 7}, {RELEASE_1_2, EARLY_1_3, RELEASE_1_4}),
        ({"seed": 7}, RELEASES),
        ({"beam_width": 2, "repetition_penalty": 1.2}, ()),
    ],
)
def test_auto_takes_trtllm_on_just_the_releases_that_honour_the_job(standin, tiny_model, sampling, releases):
    for release in RELEASES:
        standin(release)
        assert chosen(tiny_model, True, sampling) == ("trtllm" if release in releases else "builtin"), release


def test_an_engine_with_no_eos_is_refused_unless_the_job_supplies_or_ignores_it(tiny_engine, tiny_model):
    for sampling in ({}, {"ignore_eos": {"column": "endless"}}):
        with pytest.raises(InvalidJob, match=r"no EOS id.*engine\.tokenizer.*engine\.eos_ids.*ignore_eos"):
            setup_for(tiny_engine, sampling)
    assert setup_for(tiny_engine, tokenizer=str(tiny_model)).model.eos_ids == (2,)
    assert setup_for(tiny_engine, eos_ids=[7, 9]).model.eos_ids == (7, 9)
    assert setup_for(tiny_engine, {"ignore_eos": True}).model.eos_ids == ()


@pytest.mark.parametrize("sampling", [{"stop": "x"}, {"regex": {"column": "pattern"}}])
def test_options_about_text_need_a_tokenizer(tiny_engine, sampling):
    with pytest.raises(InvalidJob, match="needs a tokenizer"):
        setup_for(tiny_engine, sampling, eos_ids=2)


@pytest.mark.parametrize(
    ("backend", "setting", "remedy"),
    [
        ("builtin", {"pipeline_parallel": 2}, "tensorrt or trtllm"),
        ("builtin", {"multi_block_mode": False}, "tensorrt"),
        ("builtin", {"mode": "orchestrator"}, "engine folders"),
        ("builtin", {"options": {"stream_interval": 2}}, "trtllm"),
        ("trtllm", {"medusa_choices": [[0]]}, "tensorrt"),
        ("trtllm", {"gpu_memory_gb": 20}, "builtin"),
        ("tensorrt", {"weights": "random"}, "builtin or trtllm"),
    ],
)
def test_another_backends_setting_is_refused(tiny_model, tiny_engine, backend, setting, remedy):
    with pytest.raises(InvalidJob, match=rf"engine\.{next(iter(setting))}: the {backend} backend .*{remedy}"):
        setup_for(tiny_engine if backend == "tensorrt" else tiny_model, backend=backend, eos_ids=2, **setting)


def test_a_refusal_names_every_key_in_use_and_no_other(tiny_model):
    setup = setup_for(tiny_model, {"top_k": {"column": "k"}, "seed": 0}, dtype="float16")
    with pytest.raises(InvalidJob) as caught:
        refuse(setup, dict.fromkeys(("sampling.top_k", "sampling.seed", "engine.dtype", "engine.options"), "no"))
    assert [line.partition(":")[0] for line in str(caught.value).splitlines()] == ["sampling.top_k", "engine.dtype"]


def test_an_engine_folder_is_refused_on_a_backend_for_checkpoints(tiny_engine):
    with pytest.raises(InvalidJob, match=r"Name the checkpoint"):
        setup_for(tiny_engine, backend="builtin")


def test_an_executor_of_ones_own_is_described_by_its_models_config(tmp_path):
    setup = setup_for(write_bare_model(tmp_path, 99, 64), backend="collections:OrderedDict", tensor_parallel=2)
    blueprint = inspect(setup)
    assert (blueprint.limits, blueprint.world_size, blueprint.mode) == (Limits(99, 63, 64, 256), 2, "leader")


@pytest.mark.parametrize("name", ["no_such_module:Executor", "collections:NoSuchClass"])
def test_an_executor_that_cannot_be_imported_is_named(name):
    with pytest.raises(InvalidJob, match=f"cannot import {name}"):
        get_backend(name)


def test_inspecting_imports_neither_tensorrt_llm_nor_torch_nor_mpi(standin, tiny_model, tmp_path):
    standin()
    script = f"""
import sys
from support.requests import inspect, setup_for
inspect(setup_for({str(write_engine(tmp_path / "engine", tp=2))!r}, eos_ids=2))
inspect(setup_for({str(tiny_model)!r}, backend="trtllm", tensor_parallel=2))
print(sorted(sys.modules.keys() & {{"tensorrt_llm", "torch", "mpi4py.MPI"}}))
"""
    assert subprocess.check_output([sys.executable, "-c", script], env=environment(), text=True) == "[]\n"


def test_a_backend_that_cannot_score_refuses_given_answers_by_their_name(standin, tiny_model, tiny_engine):
    standin()
    job = make_job("a.jsonl", tiny_engine, engine={"tokenizer": tiny_model}, input={"answer": "a"})
    with pytest.raises(InvalidJob, match=r"^input\.answer needs .* the tensorrt backend cannot honour"):
        resolve(job)
