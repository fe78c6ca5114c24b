"""Takes the padding off token ids."""

import numpy as np
import pyarrow as pa

from tokenmill.inputs.arrays import Flags, Ragged, list_lengths, to_flags


def unpad(ids: pa.ListArray, masks: pa.ListArray | None, pad_id: int | None) -> tuple[Ragged, Flags]:
    """The ids that count, and which rows have a mask that does not fit them. A null mask keeps all of its row."""
    if pa.types.is_null(ids.type.value_type):
        ids = ids.cast(pa.list_(pa.int32()))
    rows, misfit = Ragged.of(ids), np.zeros(len(ids), np.bool_)
    if masks is not None:
        has_mask = to_flags(masks.is_valid())
        usable = has_mask & (list_lengths(masks) == rows.lengths)
        mask = Ragged.of(masks if usable.all() else masks.filter(usable))
        is_token = mask.values == 1
        misfit = has_mask & ~usable
        misfit[usable] = mask.count(~is_token & (mask.values != 0)) > 0
        if not usable.all():
            is_token, masked = np.ones(len(rows.values), np.bool_), is_token
            is_token[np.repeat(usable, rows.lengths)] = masked
        if not is_token.all():
            rows = rows.keep(is_token)
    if pad_id is not None:
        tokens = np.append(np.flatnonzero(rows.values != pad_id), 0)
        bounds = np.searchsorted(tokens[:-1], rows.offsets)
        first, last = tokens[bounds[:-1]], tokens[bounds[1:] - 1]
        rows = rows.cut(first - rows.offsets[:-1], np.where(np.diff(bounds) > 0, last - first + 1, 0))
    return rows, misfit
