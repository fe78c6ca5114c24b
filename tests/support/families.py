"""A small random model of any type, with each of its family's features in use."""

import json
import shutil

from support.models import save_tiny_model

# Each is given to the types whose configs have it.
SETTINGS = {
    "sliding_window": 20,
    "use_sliding_window": True,
    "attn_logit_softcapping": 1.5,
    "final_logit_softcapping": 4.0,
    "query_pre_attn_scalar": 9,
    "scale_attn_by_inverse_layer_idx": True,
    "logits_scaling": 2.0,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.5,
    "attention_multiplier": 0.2,
    "no_rope_layer_interval": 2,
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 8),
    **dict.fromkeys(("num_experts_per_tok", "top_k_experts"), 3),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 64),
    "norm_topk_prob": True,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
    "first_k_dense_replace": 1,
    "swiglu_limit": 1.5,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16,
    "v_head_dim": 8,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "enable_moe_block": True,
}


def save_model(folder, model_type, with_tokenizer=False, **settings):
    import transformers

    known = transformers.AutoConfig.for_model(model_type).to_dict()
    fitting = {name: value for name, value in SETTINGS.items() if name in known}
    if known.get("layer_types"):
        first = "linear_attention" if "linear_key_head_dim" in known else "sliding_attention"
        fitting |= {"layer_types": [first, first, "full_attention"], "num_hidden_layers": 3}
    if "kv_lora_rank" in known:
        fitting["num_key_value_heads"] = 4
    if model_type == "gemma4_text":
        fitting |= {"global_head_dim": 32, "num_global_key_value_heads": 1}
    return save_tiny_model(folder, model_type, with_tokenizer=with_tokenizer, **fitting | settings)


def rewrite(model, folder, edit):
    """A copy of the checkpoint, in one file, with its tensors edited in place by `edit`."""
    from safetensors.torch import load_file, save_file

    tensors = {name: tensor for path in model.glob("*.safetensors") for name, tensor in load_file(path).items()}
    edit(tensors)
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns("model*"))
    save_file(
        {name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors", {"format": "pt"}
    )
    return folder


def edit_config(model, **changes):
    path = model / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
