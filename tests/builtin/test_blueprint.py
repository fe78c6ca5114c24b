"""What cannot run right is refused from the config alone."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.builtin import make_setup
from support.jobs import environment
from tokenmill.errors import InvalidJob
from tokenmill.executors import builtin
from tokenmill.executors.builtin.models.architectures import DECODER_TYPES, OTHER_TYPES

LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 500,
    "max_position_embeddings": 4096,
    "num_attention_heads": 12,
    "num_key_value_heads": 3,
    "eos_token_id": 2,
}
OTHER = {"model_type": "cohere", "architectures": None}
LONGROPE = {
    "model_type": "phi3",
    "original_max_position_embeddings": 1024,
    "rope_scaling": {"type": "su", "short_factor": [1.0], "long_factor": [2.0]},
}
YARN = {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}}
REMOTE = {"auto_map": {"AutoModelForCausalLM": "modeling.Mine"}}


@pytest.fixture
def inspect(tmp_path):
    def inspect(config=None, sampling=None, **engine):
        (tmp_path / "config.json").write_text(json.dumps(LLAMA | (config or {})))
        return builtin.inspect(make_setup(tmp_path, sampling, **{"weights": "random", **engine}))

    return inspect


@pytest.mark.parametrize(
    ("model_type", "cause"),
    [
        ("gemma4", "embeddings for each layer"),
        ("mamba", "recurrent"),
        ("jamba", "recurrent"),
        ("bloom", "ALiBi"),
        ("t5", "an encoder"),
        ("llama4", "chunked attention"),
        ("bert", "not a type that the builtin backend runs: .*gpt2"),
    ],
)
def test_architectures_are_refused_by_name(tmp_path, model_type, cause):
    import transformers

    transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    with pytest.raises(InvalidJob, match=f"{model_type} .*{cause}"):
        builtin.inspect(make_setup(tmp_path, weights="random"))


@pytest.mark.parametrize(
    ("config", "engine", "cause"),
    [
        ({"model_type": None}, {}, "no model_type"),
        ({"architectures": ["LlamaForSequenceClassification"]}, {}, "no head for tokens"),
        ({**OTHER, "use_bidirectional_attention": True}, {}, "looks ahead"),
        ({"rope_scaling": {"type": "mrope"}}, {}, "RoPE of the kind mrope"),
        ({"model_type": "qwen3_next", "output_gate_type": "sigmoid"}, {}, "has output_gate_type: sigmoid"),
        ({"model_type": "deepseek_v2", "scoring_func": "sigmoid"}, {}, "has scoring_func: sigmoid"),
        ({"model_type": "gemma3", "text_config": {"hidden_size": 2560}}, {"tensor_parallel": 16}, "8 heads and 4 KV"),
        ({}, {"max_sequence_tokens": 4097}, "model's 4096 tokens"),
        (YARN, {"max_sequence_tokens": 16385}, "model's 16384 tokens"),
        (LONGROPE, {"max_sequence_tokens": 1025}, "1024 tokens.*longrope RoPE changes with the length"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, {"max_sequence_tokens": 8192}, "dynamic RoPE"),
        ({}, {"tensor_parallel": 4}, "12 heads and 3 KV heads.*one of 1, 3, 6, 12"),
        ({}, {"tensor_parallel": 9}, "one of 1, 3, 6, 12"),
        ({"linear_num_key_heads": 3}, {"tensor_parallel": 6}, "3 heads of linear attention.*one of 1, 3$"),
        ({}, {"tensor_parallel": 3, "expert_parallel": 3}, "experts .it has none"),
        ({"num_experts": 6}, {"tensor_parallel": 3, "expert_parallel": 2}, "must divide both tensor_parallel"),
        (OTHER, {"tensor_parallel": 3}, "engine.tensor_parallel.*cohere"),
        (OTHER, {"quantization": "fp8"}, "engine.quantization.*cohere"),
        (OTHER, {"kv_dtype": "fp8"}, "engine.kv_dtype.*cohere"),
        (OTHER, {"cuda_graphs": True}, "engine.cuda_graphs.*cohere"),
        ({**OTHER, "quantization_config": {"quant_method": "fp8"}}, {}, "is quantised.*unquantised"),
        (REMOTE, {"trust_remote_code": True}, "never runs a checkpoint's model code"),
        ({}, {"weights": "checkpoint"}, "no .safetensors weights"),
    ],
)
def test_settings_that_the_model_rules_out(inspect, config, engine, cause):
    with pytest.raises(InvalidJob, match=cause):
        inspect(config, **engine)


@pytest.mark.parametrize(
    ("sampling", "cause"),
    [
        ({"top_logprobs": 501}, "only 500 tokens"),
        ({"beam_width": 9}, "sampling.beam_width"),
        ({"regex": "(?=a)b"}, "sampling.regex cannot be enforced"),
        ({"json_schema": {"type": "list"}}, "sampling.json_schema cannot be enforced.*list"),
        ({"json_schema": {"$ref": "#/$defs/missing"}}, "sampling.json_schema cannot be enforced"),
        ({"choices": ["a"], "ignore_eos": True}, "sampling.ignore_eos: remove it"),
        ({"regex": {"column": "pattern"}, "stop": "\n"}, "sampling.stop: remove it"),
    ],
)
def test_decoding_that_cannot_be_honoured(inspect, sampling, cause):
    with pytest.raises(InvalidJob, match=cause):
        inspect(sampling=sampling, max_batch_size=8)


@pytest.mark.parametrize(
    ("config", "engine", "context"),
    [
        ({}, {"max_sequence_tokens": 100}, 100),
        (REMOTE, {}, 4096),
        (OTHER, {"cuda_graphs": False}, 4096),
        (LONGROPE, {}, 1024),
        (YARN, {}, 4096),
        (YARN, {"max_sequence_tokens": 16384}, 16384),
        ({"model_type": "gemma3", "text_config": {"model_type": "gemma3_text"}}, {}, 131072),
    ],
)
def test_the_context(inspect, config, engine, context):
    limits = inspect(config, **engine).limits
    assert (limits.max_prompt_tokens, limits.max_sequence_tokens) == (context - 1, context)


def test_a_sharded_engine_runs_in_leader_mode(inspect):
    blueprint = inspect(tensor_parallel=6)
    assert (blueprint.world_size, blueprint.mode, inspect().mode) == (6, "leader", "single")


@pytest.mark.parametrize(
    ("call", "unwanted"),
    [
        ("inspect(make_setup(sys.argv[1], {'regex': 'a+'}))", "torch|transformers"),
        (
            "load(make_setup(sys.argv[1]))",
            r"llguidance|transformers\.models\..*\.modeling_llama|.*\.transformers_model",
        ),
    ],
    ids=["inspect", "load"],
)
def test_nothing_slow_is_imported_without_need(tiny_model, call, unwanted):
    program = f"""
import re, sys
from support.builtin import builtin, make_setup
builtin.{call}
print([name for name in sys.modules if re.fullmatch({unwanted!r}, name)])
"""
    assert subprocess.check_output([sys.executable, "-c", program, tiny_model], env=environment(), text=True) == "[]\n"


def test_the_manual_lists_the_types_that_run():
    page = (Path(__file__).parents[2] / "docs" / "builtin.md").read_text()
    (line,) = (line for line in page.splitlines() if line.startswith("| `model_type`"))
    assert [tuple(re.findall(r"`(\w+)`", cell)) for cell in line.split("|")[2:4]] == [DECODER_TYPES, OTHER_TYPES]
