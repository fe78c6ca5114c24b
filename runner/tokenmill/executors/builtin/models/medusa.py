"""Medusa's heads: from the hidden state that gave a token, each guesses one of the tokens after it."""

from pathlib import Path

import torch.nn.functional as F
from torch import Tensor

from tokenmill.checkpoint.medusa import read_medusa_shape
from tokenmill.executors.builtin.kernels.operands import Scaled
from tokenmill.executors.builtin.models.linear import Linear, make_linear
from tokenmill.executors.builtin.models.network import Network
from tokenmill.executors.builtin.models.shard import Shard
from tokenmill.executors.builtin.models.weights import CheckpointWeights, Weight
from tokenmill.executors.builtin.speculation.tree import HeadTree


class MedusaHeads:
    """A head is residual blocks and then a product with the vocabulary: its own, or the model's if it has none."""

    def __init__(self, folder: Path, tree: HeadTree, model: Network, shard: Shard) -> None:
        self.tree, self._model, self._shard = tree, model, shard
        shape, weights = read_medusa_shape(folder), CheckpointWeights(folder, shard.device)

        def block(name: str) -> Linear:
            bias = weights.read(f"{name}.bias", (shape.width,)).values if weights.shape_of(f"{name}.bias") else None
            return make_linear(
                Weight(weights.read(f"{name}.weight", (shape.width,) * 2).values, bias=bias), model.dtype
            )

        def product(name: str) -> Linear:
            own = shard.part(model.vocab_size)
            return make_linear(weights.read(name, (model.vocab_size, shape.width), (own,)), model.dtype)

        heads = [f"{shape.prefix}{head}" for head in range(tree.depth)]
        self._blocks = [[block(f"{head}.{nth}.linear") for nth in range(shape.num_blocks)] for head in heads]
        self._products = [product(f"{head}.{shape.num_blocks}.weight") for head in heads if shape.vocab_size]

    def logits(self, hidden: Tensor, nth: int) -> Tensor:
        for block in self._blocks[nth]:
            hidden = hidden + F.silu(block(Scaled(hidden)).values)
        if not self._products:
            return self._model.logits(hidden)
        return self._shard.join(self._products[nth](Scaled(hidden)).values, self._model.vocab_size)
