"""A Llama in NumPy, one sequence at a time."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from tensorrt_llm._simulation.world import receive


def read_checkpoint(folder):
    config = json.loads((Path(folder) / "config.json").read_text())
    weights = {name: array for file in Path(folder).glob("*.safetensors") for name, array in load_file(file).items()}
    return config, weights


class Llama:
    def __init__(self, config, weights, comm=None):
        self.config, self.weights, self.comm = config, weights, comm
        self.rank, self.size = (comm.rank, comm.size) if comm else (0, 1)
        self.head = np.array_split(weights["lm_head.weight"], self.size)[self.rank]
        theta = config.get("rope_parameters", config)["rope_theta"]
        self.frequencies = theta ** -(np.arange(0, config["head_dim"], 2) / config["head_dim"])

    def forward(self, ids, cache):
        """The final hidden states of `ids`, and the cache with them in it."""
        start = cache[0][0].shape[1] if cache else 0
        positions = np.arange(start, start + len(ids))
        hidden, grown = self.weights["model.embed_tokens.weight"][ids], []
        for layer in range(self.config["num_hidden_layers"]):
            prefix = f"model.layers.{layer}."
            attended, keys_and_values = self._attend(prefix, hidden, positions, cache[layer] if cache else None)
            hidden = hidden + attended
            normed = self._norm(prefix + "post_attention_layernorm", hidden)
            gate, up = (self._linear(f"{prefix}mlp.{name}_proj", normed) for name in ("gate", "up"))
            hidden = hidden + self._linear(prefix + "mlp.down_proj", gate / (1 + np.exp(-gate)) * up)
            grown.append(keys_and_values)
        return self._norm("model.norm", hidden), grown

    def logits(self, hidden):
        for rank in range(1, self.size):
            self.comm.send(hidden, rank)
        return np.concatenate([hidden @ self.head.T, *(receive(self.comm, rank) for rank in range(1, self.size))], -1)

    def follow(self):
        while (hidden := receive(self.comm, 0)) is not None:
            self.comm.send(hidden @ self.head.T, 0)

    def dismiss_followers(self):
        for rank in range(1, self.size):
            self.comm.send(None, rank)

    def _attend(self, prefix, hidden, positions, cached):
        normed, size = self._norm(prefix + "input_layernorm", hidden), self.config["head_dim"]
        query, key, value = (
            self._linear(f"{prefix}self_attn.{name}_proj", normed).reshape(len(hidden), -1, size).swapaxes(0, 1)
            for name in "qkv"
        )
        query, key = self._rotate(query, positions), self._rotate(key, positions)
        if cached:
            key, value = np.concatenate([cached[0], key], 1), np.concatenate([cached[1], value], 1)
        group = len(query) // len(key)
        scores = query @ key.repeat(group, 0).swapaxes(1, 2) / size**0.5
        scores[:, positions[:, None] < np.arange(key.shape[1])] = -np.inf
        mixed = np.exp(log_softmax(scores)) @ value.repeat(group, 0)
        return self._linear(prefix + "self_attn.o_proj", mixed.swapaxes(0, 1).reshape(len(hidden), -1)), (key, value)

    def _rotate(self, heads, positions):
        angles = positions[:, None] * self.frequencies
        first, second = heads[..., : angles.shape[1]], heads[..., angles.shape[1] :]
        cos, sin = np.cos(angles), np.sin(angles)
        return np.concatenate([first * cos - second * sin, second * cos + first * sin], -1)

    def _linear(self, name, hidden):
        return hidden @ self.weights[name + ".weight"].T

    def _norm(self, name, hidden):
        scale = np.sqrt((hidden**2).mean(-1, keepdims=True) + self.config["rms_norm_eps"])
        return hidden / scale * self.weights[name + ".weight"]


def log_softmax(logits):
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
