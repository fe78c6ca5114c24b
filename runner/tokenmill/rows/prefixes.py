"""Finds the rows of a window that begin alike, without tokenising them."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tokenmill.inputs.arrays import Int64s, Ragged, list_lengths, offsets_of, ranges
from tokenmill.inputs.layout import Layout
from tokenmill.rows.padding import unpad

BYTES_PER_TOKEN = 4
"""Exact for ids, and about right for text."""
STRIDE_TOKENS = 16
"""Prefixes are compared in steps of this many tokens; no engine reuses less."""

_STRIDE_BYTES = STRIDE_TOKENS * BYTES_PER_TOKEN
_MULTIPLIERS = np.random.default_rng(0).integers(2**64, size=STRIDE_TOKENS, dtype=np.uint64) | np.uint64(1)
_BATCH_ROWS = 4096


@dataclass(frozen=True)
class Keys:
    """Each prompt as one hash per whole stride, which is a sixteenth of its size. A collision costs only speed."""

    hashes: Ragged
    num_tokens: Int64s

    @classmethod
    def of(cls, window: pa.Table, layout: Layout, pad_id: int | None) -> "Keys":
        return cls._of_bytes(_prompt_bytes(batch, layout, pad_id) for batch in window.to_batches(_BATCH_ROWS))

    @classmethod
    def of_ids(cls, ids: pa.ListArray) -> "Keys":
        return cls._of_bytes([_id_bytes(Ragged.of(ids))])

    @classmethod
    def _of_bytes(cls, batches: Iterable[Ragged]) -> "Keys":
        hashes, lengths = zip(*((_hash_strides(prompts), prompts.lengths) for prompts in batches), strict=True)
        sizes = np.concatenate(lengths)
        return cls(Ragged(np.concatenate(hashes), offsets_of(sizes // _STRIDE_BYTES)), sizes // BYTES_PER_TOKEN)

    def sorted_order(self) -> Int64s:
        """An order in which the rows that share any one prefix are adjacent."""
        keys = _binary_of(Ragged(self.hashes.values.view(np.uint8), self.hashes.offsets * self.hashes.values.itemsize))
        return np.asarray(pc.sort_indices(keys), np.int64)

    def shared_strides(self, order: Int64s) -> Int64s:
        """How many strides each row of the order shares with the one before it."""
        starts, lengths = self.hashes.offsets[order], self.hashes.lengths[order]
        shared, most = np.zeros(len(order), np.int64), np.minimum(lengths, np.append(0, lengths[:-1]))
        alike, depth = np.flatnonzero(most), 0
        while len(alike):
            alike = alike[self.hashes.values[starts[alike] + depth] == self.hashes.values[starts[alike - 1] + depth]]
            shared[alike] = depth = depth + 1
            alike = alike[most[alike] > depth]
        return shared


def _hash_strides(prompts: Ragged) -> NDArray[np.uint32]:
    counts = prompts.lengths // _STRIDE_BYTES
    if not counts.any():
        return np.zeros(0, np.uint32)
    starts = np.repeat(prompts.offsets[:-1], counts) + ranges(np.zeros_like(counts), counts) * _STRIDE_BYTES
    strides = np.lib.stride_tricks.sliding_window_view(prompts.values, _STRIDE_BYTES)[starts].view(np.uint32)
    return np.asarray(np.einsum("ij,j->i", strides, _MULTIPLIERS) >> np.uint64(32), np.uint32)


def _prompt_bytes(batch: pa.RecordBatch, layout: Layout, pad_id: int | None) -> Ragged:
    if layout.kind == "ids":
        ids, _ = unpad(batch[layout.prompt_column], batch[layout.mask_column] if layout.mask_column else None, pad_id)
        return _id_bytes(ids)
    names = [*layout.chat_columns.values(), *layout.prompt_columns.values()]  # templates print the tools first
    parts = [_as_binary(batch[name]) for name in names] or [_as_binary(pa.nulls(len(batch)))]
    # A stride between a template's columns stands for its own text, and makes a short first column count.
    separator = pa.scalar(bytes(_STRIDE_BYTES), pa.large_binary())
    return _bytes_of(parts[0] if len(parts) == 1 else pc.binary_join_element_wise(*parts, separator))


def _id_bytes(ids: Ragged) -> Ragged:
    with np.errstate(invalid="ignore"):  # a null id is NaN
        return Ragged(ids.values.astype(np.int32, copy=False).view(np.uint8), ids.offsets * BYTES_PER_TOKEN)


def _as_binary(array: pa.Array) -> pa.LargeBinaryArray:
    """The text in a value of any type, in reading order. Of a message, that is its content."""
    kind = array.type
    if pa.types.is_list(kind):
        items = _bytes_of(_as_binary(array.flatten()))
        return _binary_of(Ragged(items.values, items.offsets[offsets_of(list_lengths(array))]))
    if pa.types.is_struct(kind):
        members = dict(zip((member.name for member in kind), array.flatten(), strict=True))
        parts = [members["content"]] if "content" in members else members.values()
        return pc.binary_join_element_wise(*map(_as_binary, parts), pa.scalar(b"", pa.large_binary()))
    if pa.types.is_nested(kind):
        array = pa.nulls(len(array))
    elif not pa.types.is_binary(kind) and not pa.types.is_fixed_size_binary(kind):
        array = array.cast(pa.large_string())
    return array.cast(pa.large_binary()).fill_null(b"")


def _binary_of(rows: Ragged) -> pa.LargeBinaryArray:
    buffers = [None, pa.py_buffer(rows.offsets), pa.py_buffer(rows.values)]
    return pa.Array.from_buffers(pa.large_binary(), len(rows.offsets) - 1, buffers)


def _bytes_of(array: pa.LargeBinaryArray) -> Ragged:
    if not len(array):
        return Ragged(np.zeros(0, np.uint8), np.zeros(1, np.int64))
    _, offsets, data = array.buffers()
    bounds = np.frombuffer(offsets, np.int64, len(array) + 1, array.offset * 8)
    return Ragged(np.frombuffer(data or b"", np.uint8)[bounds[0] : bounds[-1]], bounds - bounds[0])
