"""A checkpoint's own layer for multi-token prediction, as Qwen3.5, Qwen3-Next, GLM and DeepSeek-V3 have."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tokenmill.errors import InvalidJob
from tokenmill.executors.builtin import kernels
from tokenmill.executors.builtin.description import DeltaNetSpec
from tokenmill.executors.builtin.kernels.operands import Batch, DeltaCache, Join, KvCache, Scaled
from tokenmill.executors.builtin.models.decoder import Decoder, Layer
from tokenmill.executors.builtin.models.linear import make_linear
from tokenmill.executors.builtin.models.loader import Loader
from tokenmill.executors.builtin.speculation.tree import HeadTree


class MtpHead:
    """From a position's hidden state and the token after it, it guesses the token after that.

    It is a decoder layer, so it must see every position, and adds its cache to the decoder's.
    """

    tree = HeadTree.chain(1)

    def __init__(self, decoder: Decoder, loader: Loader) -> None:
        model, self._decoder, self._eps = loader.model, decoder, loader.model.eps
        layer = f"model.layers.{len(model.layers)}"
        if loader.has(f"{layer}.eh_proj.weight"):
            own, names = loader.under(layer), ("enorm", "hnorm", "shared_head.norm", "eh_proj")
        elif loader.has("mtp.fc.weight"):
            own, names = loader.under("mtp"), ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm", "fc")
            layer = "mtp.layers.0"
        else:
            raise InvalidJob("engine.speculation is mtp, but the checkpoint has no weights for it: set auto or ngram")
        *self._input_norms, self._norm = (own.norm(name, model.width) for name in names[:3])
        self._join = make_linear(own.rows(names[3], model.width, width=2 * model.width), loader.dtype)
        specs = [specs for specs in model.layers if not isinstance(specs[0], DeltaNetSpec)][-1]
        self._layer = Layer(*specs, loader.under(layer), torch.zeros(2, dtype=torch.int64, device=loader.shard.device))
        decoder.cache_needs.append(self._layer.mixer.need)

    def forward(self, batch: Batch, caches: Sequence[KvCache | DeltaCache], hidden: Tensor, kept: Tensor) -> Tensor:
        """`hidden` is the decoder's for every token, and the batch's ids are those of the tokens that follow."""
        inputs = zip((self._decoder.embed(batch.input_ids), hidden), self._input_norms, strict=True)
        normed = [kernels.add_norm(values, None, Join(), norm, self._eps).values for values, norm in inputs]
        joined = self._join(Scaled(torch.cat(normed, 1)))
        return self._decoder.run_layers([self._layer], joined, Join(), self._norm, batch, caches[-1:], kept)

    def logits(self, hidden: Tensor, nth: int) -> Tensor:
        return self._decoder.logits(hidden)
