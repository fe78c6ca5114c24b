"""Rotary positions. Every layout of a head's pairs becomes the kernel's, by reordering the rows that make the head."""

import functools

import torch
import transformers
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tokenmill.executors.builtin.description import Rope
from tokenmill.executors.builtin.kernels.operands import Batch


class Rotations:
    def __init__(self, rope: Rope, device: torch.device) -> None:
        frequencies, self.amplitude = _frequencies(rope)
        self._rope, self._frequencies = rope, frequencies.to(device)

    def of(self, batch: Batch) -> Tensor:
        """[token, cosines then sines]"""
        if self._rope not in batch.memo:
            angles = torch.outer(batch.positions, self._frequencies)
            batch.memo[self._rope] = torch.cat([angles.cos(), angles.sin()], 1) * self.amplitude
        rotations: Tensor = batch.memo[self._rope]
        return rotations


def kernel_order(rope: Rope | None, dim: int) -> Tensor:
    """A head's dims, such that those which turn together are at the same place near the start of each half."""
    dims = torch.arange(dim)
    if rope is None:
        return dims
    turning, others = dims[: rope.dim], dims[rope.dim :].view(2, -1)
    return torch.cat([turning.view(-1, 2).T if rope.by_neighbours else turning.view(2, -1), others], 1).flatten()


@functools.lru_cache(8)
def _frequencies(rope: Rope) -> tuple[Tensor, float]:
    parameters = dict(rope.parameters)
    if parameters["rope_type"] in ("default", "proportional"):
        frequencies = 1 / parameters["rope_theta"] ** (torch.arange(0, rope.dim, 2).float() / rope.dim)
        if parameters["rope_type"] == "default":
            return frequencies, 1.0
        count = int(parameters.get("partial_rotary_factor", 1) * rope.dim // 2)
        return frequencies[:count] / parameters.get("factor", 1), 1.0
    config = transformers.PretrainedConfig()
    config.head_dim, config.hidden_size, config.num_attention_heads = rope.dim, rope.dim, 1
    config.max_position_embeddings, config.rope_theta = (
        parameters.pop("max_position_embeddings"),
        parameters["rope_theta"],
    )
    if "original_max_position_embeddings" in parameters:
        config.original_max_position_embeddings = parameters["original_max_position_embeddings"]
    setattr(config, "rope_scaling" if transformers.__version__.startswith("4.") else "rope_parameters", parameters)
    frequencies, amplitude = ROPE_INIT_FUNCTIONS[parameters["rope_type"]](config, torch.device("cpu"))
    return frequencies, amplitude
