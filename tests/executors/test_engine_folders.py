"""What the tensorrt backend makes of an engine folder and a job, before anything loads."""

import json
import re
from pathlib import Path

import pytest
import yaml
from pydantic import ValidationError

from support.jobs import tokenmill
from support.requests import inspect, setup_for
from support.tensorrt import EAGLE, LOOKAHEAD, MEDUSA, MIDDLE_1_3, write_engine
from tokenmill.errors import InvalidJob
from tokenmill.job.engine import Engine
from tokenmill.job.load import load_job

ROOT = Path(__file__).parents[2]
DOCS = (ROOT / "docs/backends.md").read_text()
UNPAGED = {"plugins": {"use_paged_context_fmha": False}}
FP8 = {"network": {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}}


@pytest.fixture
def blueprint(tmp_path, tiny_model):
    def make(build=(), sampling=(), **engine):
        folder = write_engine(tmp_path / "engine", **dict(build))
        return inspect(setup_for(folder, sampling, tokenizer=str(tiny_model), **engine))

    return make


@pytest.mark.parametrize(
    ("build", "engine", "prompt", "context"),
    [
        ({}, {}, 255, 256),
        ({}, {"max_sequence_tokens": 100}, 99, 100),
        ({}, {"chunked_prefill": False}, 128, 256),
        ({}, {"chunked_prefill": False, "max_batch_tokens": 64}, 64, 256),
        (UNPAGED, {}, 128, 256),
        (UNPAGED | {"max_num_tokens": 8192}, {}, 255, 256),
        ({"plugins": {"use_paged_context_fmha": False, "context_fmha": False}}, {}, 24, 256),
        (MEDUSA, {"medusa_choices": [[0]]}, 248, 249),
    ],
)
def test_the_prompt_limit_is_the_real_one(blueprint, build, engine, prompt, context):
    limits = blueprint(build, **engine).limits
    assert (limits.vocab_size, limits.max_prompt_tokens, limits.max_sequence_tokens) == (384, prompt, context)


@pytest.mark.parametrize(
    ("build", "engine", "world_size", "mode"),
    [
        ({}, {}, 1, "leader"),
        ({}, {"mode": "orchestrator"}, 1, "orchestrator"),
        ({"tp": 2, "pp": 2}, {}, 4, "orchestrator"),
        ({"tp": 2}, {"mode": "leader"}, 2, "leader"),
        ({"tp": 8, "pp": 2}, {"num_nodes": 2}, 16, "leader"),
    ],
)
def test_the_engine_states_its_size_and_the_mode_follows(blueprint, build, engine, world_size, mode):
    made = blueprint(build, **engine)
    assert (made.world_size, made.mode) == (world_size, mode)


def test_settings_that_agree_with_the_engine_are_accepted(blueprint):
    settings = {"quantization": "fp8", "kv_dtype": "fp8", "dtype": "float32", "tensor_parallel": 2, "max_batch_size": 8}
    assert blueprint(FP8 | {"tp": 2}, **settings).limits.max_batch_size == 8


@pytest.mark.parametrize(
    ("build", "engine", "message"),
    [
        ({"tp": 4}, {"tensor_parallel": 2}, "engine.tensor_parallel: .* built for 4"),
        ({}, {"pipeline_parallel": 2}, "engine.pipeline_parallel: .* built for 1"),
        ({}, {"dtype": "bfloat16"}, "engine.dtype: .* built for float32"),
        ({}, {"quantization": "fp8", "kv_dtype": "fp8"}, "engine.quantization: .*\nengine.kv_dtype: "),
        ({}, {"max_batch_size": 17}, "engine.max_batch_size: .* at most 16"),
        ({}, {"max_batch_tokens": 129}, "engine.max_batch_tokens: .* at most 128"),
        ({}, {"max_batch_tokens": 31}, "engine.max_batch_tokens: .* one block of 32"),
        ({}, {"max_sequence_tokens": 257}, "engine.max_sequence_tokens: .* at most 256"),
        ({}, {"device": "cpu"}, "only on GPUs"),
        ({"tp": 2}, {"mode": "orchestrator", "num_nodes": 2}, "engine.mode: .* spans 2 nodes"),
        (UNPAGED, {"prefix_reuse": True}, "engine.prefix_reuse: .* --use_paged_context_fmha"),
        (UNPAGED, {"chunked_prefill": True}, "engine.chunked_prefill: .* --use_paged_context_fmha"),
        ({"gather_context_logits": True}, {"prefix_reuse": True}, "--gather_context_logits"),
        (UNPAGED, {"scheduler_policy": "max_utilization", "streaming": True}, "cannot stream"),
        ({"plugins": {"paged_kv_cache": False}}, {}, "cannot batch in flight"),
        ({"max_seq_len": None}, {}, "not as trtllm-build writes it"),
        ({}, {"medusa_choices": [[0]]}, "engine.medusa_choices: .* not built .* Medusa"),
        (MEDUSA, {}, "engine.medusa_choices is needed"),
        (MEDUSA, {"medusa_choices": [[index] for index in range(8)]}, "8 paths, but the engine drafts 7"),
        (MEDUSA, {"medusa_choices": [[0] * depth for depth in range(1, 5)]}, "deeper than the engine's 3"),
        (MEDUSA, {"medusa_choices": [[16]]}, "beyond a head's best 16"),
        (EAGLE, {"eagle": {"choices": [[0] * depth for depth in range(1, 5)]}}, "engine.eagle.choices: .* deeper"),
        (EAGLE, {"eagle": {"choices": [[0]]}}, "engine.eagle.choices: .* depth of 1, .* exactly 2"),
        (EAGLE, {"eagle": {"choices": [[0], [1], [2], [0, 0], [1, 0], [2, 0]]}}, "3 nodes .* allows 2"),
        (EAGLE, {"eagle": {"dynamic_top_k": 3}}, "engine.eagle.dynamic_top_k: .* at most 2"),
        (EAGLE, {}, "engine.eagle is needed"),
        (LOOKAHEAD, {}, "engine.lookahead is needed"),
        (LOOKAHEAD, {"lookahead": {"window_size": 3, "ngram_size": 3, "verification_set_size": 2}}, "drafts 9 tokens"),
    ],
)
def test_settings_that_the_engine_cannot_meet_are_refused(blueprint, build, engine, message):
    with pytest.raises(InvalidJob, match=message):
        blueprint(build, **engine)


@pytest.mark.parametrize(
    ("sampling", "option"),
    [
        ({"top_k": 1025}, "top_k"),
        ({"top_p": 0.9, "min_p": {"column": "p"}}, "min_p"),
        ({"beam_width": 5}, "beam_width"),
        ({"beam_width": {"column": "width"}}, "beam_width"),
        ({"beam_width": 2, "repetition_penalty": 1.2}, "repetition_penalty"),
        ({"beam_width": 2, "length_penalty": -1}, "length_penalty"),
        ({"beam_width": 2, "stop": "x"}, "stop"),
        ({"min_tokens": 2, "logprobs": True}, "min_tokens"),
        ({"min_tokens": 2, "regex": "a+"}, "min_tokens"),
        ({"regex": "a+", "ignore_eos": True}, "ignore_eos"),
        ({"logprobs": True, "temperature": {"column": "t"}}, "logprobs"),
        ({"logprobs": True, "presence_penalty": 1}, "presence_penalty"),
        ({"logprobs": True, "choices": ["a"]}, "choices"),
    ],
)
def test_options_that_would_mean_something_else_are_refused(blueprint, sampling, option):
    with pytest.raises(InvalidJob, match=rf"^sampling\.{option}: the tensorrt backend cannot honour this"):
        blueprint(sampling=sampling)


@pytest.mark.parametrize("filters", [{"top_p": 0.95, "min_p": 0, "logprobs": True}, {"top_p": 1, "min_p": 0.1}])
def test_a_filter_that_keeps_every_token_is_no_obstacle(blueprint, filters):
    assert blueprint(sampling=filters).world_size == 1


@pytest.mark.parametrize("sampling", [{"temperature": 0.5}, {"top_k": {"column": "k"}}, {"logprobs": True}])
def test_a_speculative_engine_is_only_for_greedy_jobs(blueprint, sampling):
    with pytest.raises(InvalidJob, match="plain greedy"):
        blueprint(EAGLE, sampling)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"medusa_choices": [[0], [1, 0]]}, r"its parent \[1\] is not"),
        ({"medusa_choices": [[0], [0]]}, "listed twice"),
        ({"medusa_choices": [[]]}, "at least 1"),
        ({"eagle": {"choices": [[0]], "dynamic_top_k": 4}}, "not both"),
        ({"lookahead": {"window_size": 2, "ngram_size": 1, "verification_set_size": 0}}, "needs window_size: 1"),
    ],
)
def test_draft_settings_must_make_sense_by_themselves(settings, message):
    with pytest.raises(ValidationError, match=message):
        Engine(model="any", **settings)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"builder_config": {"tensor_parallel": 4}, "plugin_config": {}}, "layout of 2023.*trtllm-build"),
        ({"architecture": "LlamaForCausalLM", "mapping": {"tp_size": 1}}, "converted checkpoint.*--checkpoint_dir"),
    ],
)
def test_a_folder_that_is_no_current_engine_is_named_for_what_it_is(tmp_path, config, message):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InvalidJob, match=message):
        inspect(setup_for(tmp_path))


def test_a_hugging_face_checkpoint_is_no_engine(tiny_model):
    with pytest.raises(InvalidJob, match=r"Hugging Face checkpoint.*tokenmill build"):
        inspect(setup_for(tiny_model, backend="tensorrt"))


def test_a_missing_rank_file_is_named(tmp_path):
    folder = write_engine(tmp_path / "engine", tp=4)
    (folder / "rank2.engine").unlink()
    with pytest.raises(InvalidJob, match=r"for 4 GPU.* lacks rank2\.engine\."):
        inspect(setup_for(folder, eos_ids=2))


def test_a_release_without_engines_is_refused(blueprint, standin):
    standin(MIDDLE_1_3)
    with pytest.raises(InvalidJob, match=r"1\.3\.0rc22 has no engines.*trtllm backend"):
        blueprint()


@pytest.mark.parametrize(
    ("name", "build", "replicas"),
    [
        ("tp8", {"tp": 8}, 2),
        ("two-nodes", {"tp": 8, "pp": 2}, 1),
        ("medusa", MEDUSA | {"network": {"num_medusa_heads": 4, "max_draft_len": 63}}, 1),
    ],
)
def test_the_example_jobs_fit_the_engines_that_the_docs_build(tmp_path, tiny_model, name, build, replicas):
    settings = {"engine.model": write_engine(tmp_path / "engine", **build), "engine.tokenizer": tiny_model}
    overrides = [f"--set={key}={value}" for key, value in settings.items()]
    findings = json.loads(tokenmill("check", ROOT / "jobs/tensorrt" / f"{name}.yaml", "--json", *overrides))
    assert (findings["backend"], findings["error_rows"]) == ("tensorrt", 0)
    assert len(findings["placement"]["replicas"]) == replicas


def test_the_docs_build_the_engines_that_the_example_jobs_name():
    built = re.findall(r"^(?:trtllm-build .* --output_dir|tokenmill build \S+) (\S+)", DOCS, re.M)
    named = [Path(load_job(path).engine.model).resolve() for path in ROOT.glob("jobs/tensorrt/*.yaml")]
    assert sorted(ROOT.resolve() / folder for folder in built) == sorted(named)


@pytest.mark.parametrize("block", re.findall(r"```yaml\n(.*?)```", DOCS, re.S))
def test_the_settings_in_the_docs_are_accepted(block, tiny_model, tiny_engine):
    engine = yaml.safe_load(block)["engine"] | {"tokenizer": str(tiny_model)}
    engine["model"] = tiny_engine if "model" in engine else tiny_model
    assert inspect(setup_for(**engine)).world_size == engine.get("tensor_parallel", 1)


def test_the_fp8_profile_fits_an_fp8_engine(blueprint):
    job = load_job({"extends": [str(ROOT / "jobs/quickstart.yaml"), str(ROOT / "configs/engines/h100-fp8.yaml")]})
    settings = job.engine.model_dump(exclude_defaults=True, exclude={"model"})
    assert settings == {"quantization": "fp8", "kv_dtype": "fp8"}
    assert blueprint(FP8, **settings).world_size == 1
