"""Where a model's parameters come from. Only the part that is asked for is read, and it goes straight to the device."""

import math
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tokenmill.checkpoint.files import read_json
from tokenmill.errors import InvalidJob
from tokenmill.executors.builtin.kernels.operands import FP8, FP8_MAX, to_fp8
from tokenmill.executors.builtin.models.adapter import Adapter
from tokenmill.executors.builtin.models.families import common_name

ALL = slice(None)
Shape = tuple[int, ...]
EMBEDDINGS, HEAD = "model.embed_tokens.weight", "lm_head.weight"
# What would change the answers, unlike a calibration's scales, old RoPE buffers or another tower.
_PARAMETER = re.compile(r"(?:model\.layers\.(\d+)|model\.norm|lm_head)\..*(weight|bias|pre_quant_scale)")
_EXPERT = re.compile(r"(?<=\.experts\.)\d+")


@dataclass(frozen=True)
class Weight:
    """A vector, a matrix [output, input], or a stack of matrices."""

    values: Tensor
    scales: Tensor | None = None
    """Where `values` is in FP8: the float32 [..., output, block of inputs] that it is to be multiplied by."""
    block: int = 0
    """The inputs in a block; 0 for all."""
    bias: Tensor | None = None

    def to_float(self) -> Tensor:
        if self.scales is None:
            return self.values.float()
        return self.values.float() * self.scales.repeat_interleave(self.block or 1, -1)[..., : self.values.shape[-1]]

    def to(self, dtype: torch.dtype) -> Tensor:
        """Only FP8 goes through float32, in which a large vocabulary's embeddings take gigabytes."""
        return (self.values if self.scales is None else self.to_float()).to(dtype)

    def take(self, outputs: Tensor) -> "Weight":
        outputs = outputs.to(self.values.device)
        values = self.values.view(torch.uint8)[..., outputs, :].view(self.values.dtype)
        scales, bias = self.scales, self.bias
        return Weight(
            values,
            scales if scales is None else scales[..., outputs, :],
            self.block,
            bias if bias is None else bias[..., outputs],
        )

    def stacked(self) -> "Weight":
        """A stack of one."""
        scales, bias = (part if part is None else part[None] for part in (self.scales, self.bias))
        return Weight(self.values[None], scales, self.block, bias)

    def rounded(self, block: tuple[int, int]) -> "Weight":
        """In FP8, with a scale for each block of this many outputs and inputs; 0 stands for all."""
        values = self.to_float()
        (height, width), (rows, columns) = values.shape[-2:], block
        rows, columns = rows or height, columns or width
        blocks = F.pad(values.abs(), (0, -width % columns, 0, -height % rows)).unflatten(-1, (-1, columns))
        peaks = blocks.amax(-1).unflatten(-2, (-1, rows)).amax(-2).repeat_interleave(rows, -2)[..., :height, :]
        scales = peaks.clamp_(min=1e-12) / FP8_MAX
        each = scales.repeat_interleave(block[1] or 1, -1)[..., :width]
        return Weight(to_fp8(values, each), scales, block[1], self.bias)


def concatenate(weights: Sequence[Weight], dim: int = -2) -> Weight:
    """Along the outputs, or with -3 the stack. FP8 stays so only if all are rounded alike."""
    biases = [weight.bias for weight in weights if weight.bias is not None]
    bias = torch.cat(biases, dim + 1) if biases else None
    scales = [weight.scales for weight in weights if weight.scales is not None]
    if len(scales) == len(weights) and len({weight.block for weight in weights}) == 1:
        return Weight(
            torch.cat([weight.values for weight in weights], dim), torch.cat(scales, dim), weights[0].block, bias
        )
    return Weight(torch.cat([weight.to_float() if scales else weight.values for weight in weights], dim), bias=bias)


class Weights(Protocol):
    def shape_of(self, name: str) -> Shape | None:
        """None for a tensor that is not there, or that could be made up."""

    def read(self, name: str, shape: Shape, part: tuple[slice, ...] = ()) -> Weight: ...


class CheckpointWeights:
    """A folder of safetensors, in a float type, in FP8 with its scales, or in MXFP4's bytes."""

    def __init__(
        self, folder: Path, device: torch.device, block: tuple[int, int] | None = None, adapter: Adapter | None = None
    ) -> None:
        self._folder, self._device, self._block, self._adapter = folder, device, block, adapter
        self._places = {common_name(name): (file, name) for name, file in _open_tensors(folder).items()}
        self._used = {HEAD}  # which a tied model may store too
        if adapter:
            adapter.check(self.shape_of)

    def has_own_head(self) -> bool:
        """Some fine-tunes train the head apart, and leave the config saying that it is tied."""
        if HEAD not in self._places:
            return False
        head, embeddings = self._stored(HEAD)[:], self._stored(EMBEDDINGS)[:]
        return head.dtype != embeddings.dtype or not torch.equal(head, embeddings)

    def refuse_unused(self, num_layers: int) -> None:
        """Call it once the model is built. Any one expert stands for all, as a rank may read only its own."""
        used = {_EXPERT.sub("", name) for name in self._used}
        for name, (_, own_name) in self._places.items():
            found = _PARAMETER.fullmatch(name)
            if found and int(found[1] or 0) < num_layers and _EXPERT.sub("", name) not in used:
                raise InvalidJob(
                    f"{self._folder} has {own_name}, which the model in its config.json has no place for. "
                    "The answers would be wrong without it: correct the config, or remove the tensor"
                )

    def shape_of(self, name: str) -> Shape | None:
        return tuple(self._stored(name).get_shape()) if name in self._places else None

    def read(self, name: str, shape: Shape, part: tuple[slice, ...] = ()) -> Weight:
        stored, part = self._stored(name), (*part, *[ALL] * (len(shape) - len(part)))
        if tuple(stored.get_shape()) != shape:
            raise InvalidJob(f"{self._folder}: {name} is {stored.get_shape()}, but config.json implies {list(shape)}")
        readable = ("U8",) if name.endswith(("_blocks", "_scales")) else ("F64", "F32", "F16", "BF16", "F8_E4M3")
        if stored.get_dtype() not in readable:
            raise InvalidJob(f"{self._folder}: {name} is in {stored.get_dtype()}, which builtin cannot read")
        self._used.add(name)
        values = stored[part].to(self._device, copy=True)  # a view would keep the whole file mapped
        weight = Weight(values, *self._scales(name, shape, part)) if values.dtype == FP8 else Weight(values)
        if not self._adapter or name not in self._adapter.names:
            return weight
        merged = Weight(self._adapter.merged(name, weight.to_float(), part))
        return merged if weight.scales is None else merged.rounded((1, weight.block))

    def _scales(self, name: str, shape: Shape, part: tuple[slice, ...]) -> tuple[Tensor, int]:
        """For each of the part's outputs. A part that cuts blocks of inputs gets smaller blocks."""
        name += "_scale_inv" if f"{name}_scale_inv" in self._places else "_scale"
        if (kind := self._stored(name).get_dtype()).startswith(("U", "I")):  # MXFP8's exponents
            raise InvalidJob(f"{self._folder}: {name} is in {kind}, which builtin cannot read")
        file, own_name = self._places[name]
        scales, (*stack, height, width) = file.get_tensor(own_name).float(), shape
        rows, columns = self._block or (1, width)
        if self._block and scales.shape == (*stack, -(-height // rows), -(-width // columns)):
            start, stop, _ = part[-1].indices(width)
            block = math.gcd(columns, start)
            scales = scales.repeat_interleave(columns // block, -1)[..., start // block : -(-stop // block)]
            return scales[part[:-2]].to(self._device).repeat_interleave(rows, -2)[..., :height, :][
                ..., part[-2], :
            ], block
        if scales.numel() not in (math.prod(stack), math.prod(stack) * height):
            raise InvalidJob(f"{self._folder}: {name} has neither one value nor one for each output channel or block")
        return scales.reshape(*stack, -1, 1).expand(*stack, height, 1)[part[:-1]].to(self._device), 0

    def _stored(self, name: str) -> Any:
        if name not in self._places:
            raise InvalidJob(f"{self._folder} has no weight {name}, which its config.json calls for")
        file, own_name = self._places[name]
        return file.get_slice(own_name)


def _open_tensors(folder: Path) -> dict[str, Any]:
    """The open file of each tensor. Where several hold one, the index decides."""
    index = read_json(folder / "model.safetensors.index.json").get("weight_map", {})
    homes: dict[str, str] = {}
    files: dict[str, Any] = {}
    for shard in sorted({*index.values()} or {path.name for path in folder.glob("*.safetensors")}):
        try:
            files[shard] = safe_open(folder / shard, "pt")
        except (OSError, SafetensorError) as error:
            raise InvalidJob(f"{folder / shard} cannot be read: {error}") from None
        for name in files[shard].keys():  # noqa: SIM118 (no mapping)
            if index.get(name, shard) == shard and homes.setdefault(name, shard) != shard:
                raise InvalidJob(f"{folder} has {name} in both {homes[name]} and {shard}: move one of them away")
    return {name: files[shard] for name, shard in homes.items()}


@dataclass(frozen=True)
class RandomWeights:
    """Much as transformers initialises them, and the same however they are sharded."""

    device: torch.device
    norm_offset: float = 0.0
    embedding_spread: float = 0.02

    def shape_of(self, name: str) -> Shape | None:
        return None

    def read(self, name: str, shape: Shape, part: tuple[slice, ...] = ()) -> Weight:
        if len(shape) > 2 and ".experts." in name:
            experts = range(*(part or (ALL,))[0].indices(shape[0]))
            return Weight(
                torch.stack(
                    [
                        self.read(f"{expert}{name.replace('.experts.', '')}", shape[1:], part[1:]).values
                        for expert in experts
                    ]
                )
            )
        generator = torch.Generator(self.device).manual_seed(zlib.crc32(name.encode()))
        values = torch.empty(
            shape, device=self.device, dtype=torch.uint8 if name.endswith(("_blocks", "_scales")) else None
        )
        if name.endswith("_blocks"):
            values.random_(generator=generator)
        elif name.endswith("_scales"):
            values.fill_(120)  # 2**-7 gives the codes a spread of about 0.02
        elif "norm" in name or name.endswith(("scale", "scalar")):
            values.fill_(1 if "linear_attn" in name else 1 - self.norm_offset)
        else:
            values.normal_(std=self.embedding_spread if "embed" in name else 0.02, generator=generator)
        return Weight(values[part])
