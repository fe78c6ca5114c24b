"""What a folder of Medusa heads holds. Their weights tell, since published configs miscount the heads."""

import re
from pathlib import Path
from typing import NamedTuple

from tokenmill.errors import InvalidJob

_BLOCK = re.compile(r"(?P<prefix>(medusa_heads?\.)?)(?P<head>\d+)\.(?P<block>\d+)\.linear\.weight")


class MedusaShape(NamedTuple):
    prefix: str
    num_heads: int
    num_blocks: int
    width: int
    vocab_size: int | None
    """None where the heads share the model's product with the vocabulary."""


def read_medusa_shape(folder: Path) -> MedusaShape:
    from safetensors import SafetensorError, safe_open

    shapes: dict[str, list[int]] = {}
    for path in sorted(folder.glob("*.safetensors")):
        try:
            with safe_open(path, "np") as file:
                shapes |= {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118 (no mapping)
        except (OSError, SafetensorError) as error:
            raise InvalidJob(f"engine.medusa_heads: {path} cannot be read: {error}") from None
    if not shapes:
        raise InvalidJob(
            f"engine.medusa_heads: {folder} has no .safetensors weights. A pickle such as medusa_lm_head.pt can run "
            "code and is never loaded: convert it with safetensors.torch.save_file"
        )
    if not (blocks := [match for name in shapes if (match := _BLOCK.fullmatch(name))]):
        raise InvalidJob(f"engine.medusa_heads: {folder} has no Medusa weights, which are named like 0.0.linear.weight")
    prefix, width = blocks[0]["prefix"], shapes[blocks[0].string][0]
    num_heads, num_blocks = (1 + max(int(match[part]) for match in blocks) for part in ("head", "block"))
    product = shapes.get(f"{prefix}0.{num_blocks}.weight")
    return MedusaShape(prefix, num_heads, num_blocks, width, product[0] if product else None)
