"""The limits of a Hugging Face checkpoint, read from its config."""

from tokenmill.errors import InvalidJob
from tokenmill.executors.protocol import Limits, Setup

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")


def checkpoint_limits(setup: Setup, default_batch_size: int = 256) -> Limits:
    path = setup.model.folder / "config.json"
    config = setup.model.config.get("text_config", setup.model.config)
    context = setup.engine.max_sequence_tokens or next((config[key] for key in _CONTEXT_KEYS if config.get(key)), None)
    if "vocab_size" not in config:
        raise InvalidJob(f"engine.model: {path} states no vocab_size")
    if context is None:
        raise InvalidJob(f"engine.model: {path} states no context length: set engine.max_sequence_tokens")
    return Limits(config["vocab_size"], context - 1, context, setup.engine.max_batch_size or default_batch_size)
