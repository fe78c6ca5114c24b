"""MXFP4 weights, with their bits arranged so that a GPU without FP4 widens them in few instructions.

A 4-bit code is a sign, two bits of exponent and one of mantissa. At bits 15, 8, 7 and 6 of a bfloat16 it reads as its
value times 2**-126. Of each 128 inputs, word `i` holds those numbered `i`, `32 + i`, `64 + i` and `96 + i`, so that
each place in the word is one block of 32 with one scale. The first three come to those bits by a single shift.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenmill.executors.builtin.kernels.operands import Matrices

BLOCK = 32
GROUP = 4 * BLOCK
_BITS = ((15, 8, 7, 6), (12, 5, 4, 3), (9, 2, 1, 0), (14, 13, 11, 10))  # of each code, from its sign down
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def pack(pairs: Tensor, exponents: Tensor) -> Matrices:
    """From a checkpoint's bytes: [expert, output, input // 2] with the low half first, and [expert, output, block]."""
    spread = [[sum((code >> 3 - i & 1) << bit for i, bit in enumerate(bits)) for code in range(16)] for bits in _BITS]
    table, places = torch.tensor(spread, device=pairs.device).short(), torch.arange(4, device=pairs.device)[:, None]
    words = []
    for matrix in F.pad(pairs, (0, -pairs.shape[2] % (GROUP // 2))):
        codes = torch.stack([matrix & 15, matrix >> 4], 2).view(len(matrix), -1, 4, BLOCK)
        words.append(table[places, codes.int()].sum(2, dtype=torch.int16).flatten(1))
    # A byte is the exponent of a bfloat16 that also undoes the 2**-126. The largest is made the largest that fits.
    largest = int(exponents.max())
    raised = F.pad((exponents.int() + 254 - largest).clamp_(min=0).byte(), (0, -exponents.shape[2] % 4))
    return Matrices(torch.stack(words), raised.view(torch.int32).mT.contiguous(), factor=2.0 ** (largest - 128))


def unpack(words: Tensor, scales: Tensor) -> Tensor:
    """One packed matrix in float32, without its factor."""
    words = words.view(len(words), -1, BLOCK).int()
    codes = torch.stack([sum((words >> bit & 1) << 3 - i for i, bit in enumerate(bits)) for bits in _BITS], 2)  # type: ignore[misc]
    values = torch.tensor([*_MAGNITUDES, *(-magnitude for magnitude in _MAGNITUDES)], device=words.device)[codes]
    exponents = scales.T.flatten().clone().view(torch.uint8).view(len(words), -1, 4, 1)
    return (values * torch.exp2(exponents - 253.0)).flatten(1)
