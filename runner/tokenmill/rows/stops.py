"""Finds where an answer ends, in the same way for every backend."""

from bisect import bisect_left
from collections.abc import Sequence

import numpy as np

from tokenmill.checkpoint.tokenizer import Tokenizer
from tokenmill.inputs.arrays import Ints, Ragged
from tokenmill.job.sampling import Sampling


def stop_token_counts(ids: Ragged, lines: Ints, sampling: Sampling, eos_ids: tuple[int, ...]) -> Ints:
    """How many tokens at the end of each of these lines are its EOS, stop id or stop sequence."""
    counts = np.zeros(len(lines), np.int64)
    ends = ids.offsets[lines + 1]
    lengths = ends - ids.offsets[lines]
    counts[lengths > 0] = np.isin(ids.values[ends[lengths > 0] - 1], sampling.ending_ids(eos_ids))
    for sequence in sorted(sampling.stop_sequences, key=len):
        long_enough = np.flatnonzero(lengths >= len(sequence))
        tails = ids.values[ends[long_enough, None] + np.arange(-len(sequence), 0)]
        counts[long_enough[(tails == sequence).all(axis=1)]] = len(sequence)
    return counts


def cut_at_stop_string(
    ids: Sequence[int], text: str, sampling: Sampling, tokenizer: Tokenizer
) -> tuple[int, int] | None:
    """The tokens and the characters to keep, or None if the text holds no stop string.

    The stop that counts is the one completed first, so it does not matter how far the executor ran past it.
    """
    found = [(start + len(stop), start) for stop in sampling.stop if (start := text.find(stop)) >= 0]
    if not found:
        return None
    end, start = min(found)
    kept = text[: end if sampling.keep_stop else start]

    def decoded(count: int) -> str:
        return tokenizer.decode([ids[:count]])[0]

    def is_past(count: int) -> bool:
        if sampling.keep_stop:
            return decoded(count).startswith(kept)
        return not kept.startswith(decoded(count).rstrip("\ufffd"))  # a character may still lack some of its bytes

    reach = 4  # most executors stop within a token or two, so search from the end
    while reach < len(ids) and is_past(len(ids) - reach):
        reach *= 4
    count = bisect_left(range(len(ids)), True, lo=max(0, len(ids) - reach), key=is_past)
    while not sampling.keep_stop and not kept.startswith(decoded(count)):
        count -= 1
    return count, len(kept)
