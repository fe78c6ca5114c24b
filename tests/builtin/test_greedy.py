"""In float32, greedy answers are transformers' own."""

import pytest

from support.builtin import answers, assert_greedy_matches, complete, random_prompts
from support.models import SMOLLM, save_tiny_model

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "rope_theta": 10000.0, "factor": 4.0, "original_max_position_embeddings": 128}
FAMILY = {
    "llama2": ("llama", {"num_key_value_heads": 4}),
    "llama3": ("llama", {"rope_scaling": LLAMA3_ROPE, "tie_word_embeddings": True}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "mistral-window": ("mistral", {"sliding_window": 24}),
    "qwen2-window": ("qwen2", {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}),
    "qwen3-yarn": ("qwen3", {"rope_scaling": YARN, "head_dim": 32}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
}


@pytest.mark.parametrize("name", FAMILY)
def test_each_family(name, tmp_path):
    model_type, settings = FAMILY[name]
    model = save_tiny_model(tmp_path, model_type, with_tokenizer=False, **settings)
    prompts = random_prompts(4, longest=150) + random_prompts(24, longest=20, prefix=100)
    lines, counters = complete(model, prompts, {"max_tokens": 16}, max_batch_tokens=128)
    assert counters["shared_prefix_tiles"] > 0
    assert_greedy_matches(model, prompts[:8], answers(lines)[:8], max_new_tokens=16)


@pytest.mark.parametrize(
    "engine",
    [
        {},
        {"prefix_reuse": False},
        {"chunked_prefill": False, "max_batch_tokens": 128},
        {"max_batch_tokens": 7},
        {"max_batch_size": 3},
        {"kv_tokens": 256, "scheduler_policy": "guaranteed_no_evict"},
    ],
    ids=str,
)
def test_engine_settings_change_nothing(tiny_model, engine):
    prompts = random_prompts(8, prefix=40)
    lines, counters = complete(tiny_model, prompts, {"max_tokens": 24}, **engine)
    assert_greedy_matches(tiny_model, prompts, answers(lines), max_new_tokens=24)
    assert [line["num_reused_tokens"] for line in lines] == [0] + [32 * engine.get("prefix_reuse", True)] * 7
    assert counters["preemptions"] == 0


def test_a_pool_so_small_that_it_preempts(tiny_model):
    # Short answers first teach the scheduler to hope for too much.
    prompts = random_prompts(40, longest=20, prefix=20)
    options = [{"stop_ids": list(range(384))}] * 30 + [None] * 10
    lines, counters = complete(tiny_model, prompts, {"max_tokens": 100}, options, kv_tokens=320)
    assert counters["preemptions"] > 0
    assert_greedy_matches(tiny_model, prompts[30:], answers(lines)[30:], max_new_tokens=100)


def test_smollm_on_real_prompts():
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    questions = ["What is the capital of France?", "Write a line about rain.", "What is 12 + 30?"]
    chats = [[{"role": "user", "content": question}] for question in questions]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    lines, _ = complete(SMOLLM, prompts, {"max_tokens": 20})
    assert_greedy_matches(SMOLLM, prompts, answers(lines), max_new_tokens=20)
    assert "Paris" in tokenizer.decode(lines[0]["output_ids"])
    assert lines[0]["finish_reason"] == "stop"
    assert lines[1]["num_reused_tokens"] > 0
