"""Any other architecture: transformers' own model code, with our paged attention in place of its own.

A step's tokens go in as one long sequence with their own positions. Only attention lets tokens meet, so only it needs
to know which sequence each belongs to.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from torch import Tensor

from tokenmill.errors import InvalidJob
from tokenmill.executors.builtin.kernels import kernels_for
from tokenmill.executors.builtin.kernels.operands import Batch, LayerCache, Scoring
from tokenmill.executors.builtin.models.model import Shape

_ATTENTION = "tokenmill"
_POSITIONS = ("position_ids", "cache_position")

Attend = Callable[[Tensor, Tensor, Tensor, Scoring], Tensor]
"""From a layer's queries, keys and values, each [token, head, dim], to what it attends to."""


class Adapted:
    def __init__(self, network: Any) -> None:
        body_name = "model" if hasattr(network, "model") else network.base_model_prefix
        self._body, self._head = getattr(network, body_name), network
        self._device, self._kernels = network.device, kernels_for(network.device)
        self.shape = self._measure(network.get_output_embeddings().out_features, network.dtype)
        # What is left of the network is its head, with whatever scaling or capping it does to logits.
        setattr(network, body_name, _Bypass())

    def layer_caches(self, pages: Tensor) -> list[LayerCache]:
        return [LayerCache(keys, values) for keys, values in pages]

    def forward(self, batch: Batch, caches: list[LayerCache], kept: Tensor | None) -> Tensor:
        remaining = iter(caches)

        def attend(queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
            cache, qkv = next(remaining), torch.cat([queries, keys, values], 1).to(self.shape.dtype).contiguous()
            queries = self._kernels.rotate_and_cache(qkv, batch, cache, None)
            attended: Tensor = self._kernels.attend(queries, batch, cache, scoring)
            return attended

        hidden = self._run_body(batch.input_ids, batch.positions, attend)
        return hidden if kept is None else hidden[kept]

    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self._head(inputs_embeds=hidden[None]).logits[0]
        return logits.contiguous()

    def _run_body(self, ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        output = self._body(
            input_ids=ids[None].long(), position_ids=positions[None].long(), use_cache=False, paged_attention=attend
        )
        hidden: Tensor = output.last_hidden_state[0]
        return hidden

    def _measure(self, vocab_size: int, dtype: torch.dtype) -> Shape:
        """Configs name the heads in many ways, so one token is passed through to see them."""
        layers = []

        def note(queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
            layers.append((queries.shape[1:], keys.shape[1:], values.shape[1:]))
            return torch.zeros_like(queries)

        zero = torch.zeros(1, device=self._device)
        self._run_body(zero, zero, note)
        if len(set(layers)) != 1 or layers[0][1] != layers[0][2] or layers[0][1][1] % 2:
            raise _cannot_run(self._head, "its attention does not fit the KV cache")
        (num_heads, head_dim), (num_kv_heads, _), _ = layers[0]
        return Shape(vocab_size, len(layers), num_kv_heads, num_heads // num_kv_heads, head_dim, dtype, dtype)


def load_adapted(config: Any, folder: Path | None, dtype: torch.dtype, device: torch.device) -> Adapted:
    """With no folder, the weights are random."""
    transformers.AttentionInterface.register(_ATTENTION, _attention)
    transformers.logging.disable_progress_bar()
    settings = {"dtype": dtype, "attn_implementation": _ATTENTION, "trust_remote_code": False}
    if folder is None:
        torch.manual_seed(0)
        with device:
            return Adapted(transformers.AutoModelForCausalLM.from_config(config, **settings).eval())
    try:
        network, report = transformers.AutoModelForCausalLM.from_pretrained(
            folder,
            config=config,
            use_safetensors=True,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **settings,
        )
    except (OSError, SafetensorError) as error:
        raise InvalidJob(f"{folder} cannot be read: {error}") from None
    # Transformers would go on with random values in their place.
    unusable = [
        key if isinstance(key, str) else key[0] for key in (*report["missing_keys"], *report["mismatched_keys"])
    ]
    if unusable:
        raise InvalidJob(f"{folder} has no weight {min(unusable)} of the shape that its config.json calls for")
    return Adapted(network.to(device))


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """As `AttentionInterface` calls it, with [1, head, token, dim] tensors."""
    if "paged_attention" not in others:
        raise _cannot_run(module, "its layers do not pass arguments on to their attention")
    extras = [name for name, extra in others.items() if isinstance(extra, Tensor) and name not in _POSITIONS]
    if attention_mask is not None or extras or not getattr(module, "is_causal", True):
        raise _cannot_run(module, f"its attention needs {extras[0] if extras else 'a mask of its own'}")
    if scaling is None:  # GPT-2 leaves it to us before transformers 5
        scaling = query.shape[3] ** -0.5 if getattr(module, "scale_attn_weights", True) else 1.0
        scaling /= module.layer_idx + 1 if getattr(module, "scale_attn_by_inverse_layer_idx", False) else 1
    scoring = Scoring(scaling, sliding_window or 0, softcap or 0.0)
    attended = others["paged_attention"](*(heads[0].transpose(0, 1) for heads in (query, key, value)), scoring)
    return attended.reshape(1, query.shape[2], query.shape[1], -1), None


def _cannot_run(module: Any, reason: str) -> InvalidJob:
    return InvalidJob(
        f"engine.model: the builtin backend cannot run {type(module).__name__} as transformers "
        f"{transformers.__version__} has it, since {reason}. Upgrade transformers, or try engine.backend: trtllm"
    )


class _Bypass(torch.nn.Module):
    """A body whose hidden states are its inputs."""

    def forward(self, *arguments: Any, inputs_embeds: Tensor, **others: Any) -> "_HiddenStates":
        return _HiddenStates(inputs_embeds)


class _HiddenStates:
    """A body's output in which all else, such as a router's logits, is None."""

    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, index: int) -> Tensor:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None
