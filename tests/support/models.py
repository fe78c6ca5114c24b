"""Small random models, saved as real checkpoints."""

import json
import shutil

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY_VOCAB_SIZE = 384
TINY_EOS_ID = 2
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def save_tiny_model(folder, model_type="llama", *, with_tokenizer=True, **settings):
    """Its weights are large enough for context to matter, and lie in several files."""
    import transformers

    defaults = {
        "vocab_size": TINY_VOCAB_SIZE,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 512,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": TINY_EOS_ID,
    }
    config = transformers.AutoConfig.for_model(model_type, **defaults | settings)
    save_random(folder, transformers.AutoModelForCausalLM, config)
    if with_tokenizer:
        save_tiny_tokenizer(folder)
    return folder


def with_config(model, folder, **changes):
    """A copy of the model in `folder`, with these changes to its config."""
    config = shutil.copytree(model, folder / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    return config.parent


def save_random(folder, model_class, config):
    import torch

    torch.manual_seed(0)
    model = model_class.from_config(config, dtype=torch.float32)
    learnt = [buffer for name, buffer in model.named_buffers() if name.endswith(("layer_scalar", "correction_bias"))]
    with torch.no_grad():
        for parameter in [*model.parameters(), *learnt]:
            parameter.add_(torch.randn_like(parameter), alpha=0.15)
    model.save_pretrained(folder, max_shard_size="200KB")
    return folder


def save_tiny_tokenizer(folder):
    """A byte-level BPE that puts BOS in front of a text."""
    import tokenizers
    import transformers

    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=TINY_VOCAB_SIZE,
        special_tokens=["<pad>", "<s>", "</s>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    syllables = [consonant + vowel for consonant in "bdfgklmnprst" for vowel in "aeiou"]
    tokenizer.train_from_iterator([" ".join(a + b for a in syllables for b in syllables)], trainer)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    ).save_pretrained(folder)
