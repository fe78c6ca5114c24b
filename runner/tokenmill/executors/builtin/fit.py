"""Whether a model and a useful cache fit on a GPU, estimated from its config alone."""

from typing import TypedDict

from tokenmill.executors.builtin.blueprint import tensor_parallel_sizes
from tokenmill.executors.builtin.description import (
    AttentionSpec,
    DeltaNetSpec,
    Description,
    ExpertsSpec,
    MixerSpec,
)
from tokenmill.executors.builtin.models.architectures import describe, has_description
from tokenmill.executors.builtin.models.precision import Precision, precision_of
from tokenmill.executors.builtin.scheduling.layout import PAGE_TOKENS, lay_out
from tokenmill.executors.protocol import Setup

USEFUL_SEQUENCES = 32  # with fewer, a step is nearly all spent on reading the weights
_WORKING_BYTES = 3 * 2**30  # the driver, activations, logits and graphs


class Fit(TypedDict):
    gpu_bytes: int
    weight_bytes: int
    """On each GPU."""
    sequence_tokens: int
    sequences: int
    """Of that length, that the rest holds."""
    least_tensor_parallel: int | None
    """That would hold USEFUL_SEQUENCES."""


def estimate_fit(setup: Setup, gpu_bytes: int, sequence_tokens: int) -> Fit | None:
    """None for a model that runs on transformers' code."""
    if not has_description(setup.model.config):
        return None
    model, precision = describe(setup.model.folder), precision_of(setup)
    itemsize = 4 if setup.engine.dtype == "float32" else 2

    def sequences(size: int) -> int:
        needs = [
            mixer.need(size, 1 if precision.fp8_kv and not isinstance(mixer, DeltaNetSpec) else itemsize)
            for mixer, _ in model.layers
        ]
        layout = lay_out(needs, sequence_tokens, 1)
        spare_bytes = gpu_bytes - _WORKING_BYTES - weight_bytes(model, precision, itemsize, size)
        return max(0, spare_bytes // layout.page_bytes // layout.own_pages(-(-sequence_tokens // PAGE_TOKENS)))

    useful_sizes = (size for size in tensor_parallel_sizes(setup.model.config) if sequences(size) >= USEFUL_SEQUENCES)
    return {
        "gpu_bytes": gpu_bytes,
        "weight_bytes": weight_bytes(model, precision, itemsize, setup.engine.tensor_parallel),
        "sequence_tokens": sequence_tokens,
        "sequences": sequences(setup.engine.tensor_parallel),
        "least_tensor_parallel": next(useful_sizes, None),
    }


def weight_bytes(model: Description, precision: Precision, itemsize: int, size: int) -> int:
    """Of one of `size` ranks. Norms, biases and scales are too small to count."""
    product_itemsize = 1 if precision.quantizes or precision.fp8_checkpoint else itemsize
    expert_itemsize = 17 / 32 if precision.mxfp4_experts else product_itemsize
    total = (1 if model.is_tied and size == 1 else 2) * model.vocab_size * model.width * itemsize / size
    for mixer, feed_forward in model.layers:
        total += _mixer_weights(mixer, model.width, size) * product_itemsize
        mlp = feed_forward.shared if isinstance(feed_forward, ExpertsSpec) else feed_forward
        total += 3 * model.width * (mlp.width if mlp else 0) * product_itemsize / size
        if isinstance(feed_forward, ExpertsSpec):
            total += (
                feed_forward.count * model.width * (itemsize + 3 * feed_forward.expert.width * expert_itemsize / size)
            )
    return int(total)


def _mixer_weights(mixer: MixerSpec, width: int, size: int) -> float:
    if isinstance(mixer, AttentionSpec):
        return width * mixer.dim * ((2 + mixer.gated) * mixer.heads / size + 2 * max(1, mixer.kv_heads / size))
    if isinstance(mixer, DeltaNetSpec):
        return width * mixer.dim * (2 * mixer.key_heads + 3 * mixer.value_heads) / size
    query = (mixer.query_rank or width) * (mixer.unrotated_dim + mixer.rope.dim)
    each_head = query + mixer.rank * (mixer.unrotated_dim + mixer.value_dim) + mixer.value_dim * width
    return width * ((mixer.query_rank or 0) + mixer.rank + mixer.rope.dim) + each_head * mixer.heads / size
