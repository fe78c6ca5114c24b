"""Any other architecture: transformers' own model code, with our paged attention in place of its own.

A step's tokens go in as one long sequence with their own positions. Only attention lets tokens meet, so only it needs
to know which sequence each belongs to.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from torch import Tensor

from tokenmill.errors import InvalidJob
from tokenmill.executors.builtin import kernels
from tokenmill.executors.builtin.kernels.operands import Batch, DeltaCache, HeadNorms, KvCache, Scoring
from tokenmill.executors.builtin.models.adapter import Adapter
from tokenmill.executors.builtin.models.families import common_name
from tokenmill.executors.builtin.scheduling.layout import KvNeed, StateNeed

_ATTENTION = "tokenmill"
_POSITIONS = ("position_ids", "cache_position")

Attend = Callable[[Tensor, Tensor, Tensor, Scoring], Tensor]
"""From a layer's queries, keys and values, each [token, head, dim], to what it attends to."""


class TransformersModel:
    free_tokens = 0
    expert_usage: Tensor | None = None

    def __init__(self, network: Any) -> None:
        body_name = "model" if hasattr(network, "model") else network.base_model_prefix
        self._body, self._head = getattr(network, body_name), network
        self.vocab_size: int = network.get_output_embeddings().out_features
        self.dtype: torch.dtype = network.dtype
        self.cache_needs = self._measure()
        # What is left of the network is its head, with whatever scaling or capping it does to logits.
        setattr(network, body_name, _Bypass())

    def forward(self, batch: Batch, caches: Sequence[KvCache | DeltaCache], kept: Tensor) -> Tensor:
        remaining = (cache for cache in caches if isinstance(cache, KvCache))

        def attend(queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
            cache = next(remaining)
            queries, keys, values = (heads.to(self.dtype).contiguous() for heads in (queries, keys, values))
            kernels.rotate_and_cache(queries, keys, values, batch, cache, None, HeadNorms())
            return kernels.attend(queries, batch, cache, scoring)

        hidden = self._run_body(batch.input_ids, batch.positions, attend)
        return hidden[kept]

    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self._head(inputs_embeds=hidden[None]).logits[0]
        return logits.contiguous()

    def _run_body(self, ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        output = self._body(
            input_ids=ids[None].long(), position_ids=positions[None].long(), use_cache=False, paged_attention=attend
        )
        hidden: Tensor = output.last_hidden_state[0]
        return hidden

    def _measure(self) -> list[KvNeed | StateNeed]:
        """Configs name the heads in many ways, so one token is passed through to see them."""
        needs: list[KvNeed | StateNeed] = []

        def note(queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
            _, kv_heads, dim = keys.shape
            if keys.shape != values.shape or dim % 2:
                raise _cannot_run(self._head, "its attention does not fit the KV cache")
            needs.append(KvNeed(queries.shape[1], kv_heads, dim, dim, self.dtype.itemsize, scoring.window))
            return torch.zeros_like(queries)

        zero = torch.zeros(1, device=self._head.device)
        self._run_body(zero, zero, note)
        return needs


def load_network(config: Any, folder: Path | None, dtype: torch.dtype, device: torch.device) -> Any:
    """With no folder, the weights are random."""
    transformers.AttentionInterface.register(_ATTENTION, _attention)
    transformers.logging.disable_progress_bar()
    settings = {"dtype": dtype, "attn_implementation": _ATTENTION, "trust_remote_code": False}
    if folder is None:
        torch.manual_seed(0)
        with device:
            return transformers.AutoModelForCausalLM.from_config(config, **settings).eval()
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
    return network.to(device)


def merge_adapter(network: Any, adapter: Adapter) -> None:
    weights = {common_name(name): weight for name, weight in network.named_parameters()}
    adapter.check({name: tuple(weight.shape) for name, weight in weights.items()}.get)
    for name in adapter.names:
        weights[name].copy_(adapter.merged(name, weights[name].float()))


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
        f"{transformers.__version__} has it, since {reason}. Upgrade transformers"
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
