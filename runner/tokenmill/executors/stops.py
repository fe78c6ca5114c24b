"""Where an answer ends. Executors find stops with this as tokens come, and the run loop trims them off with it."""

from bisect import bisect_left
from collections.abc import Container, Sequence

import numpy as np
from numpy.typing import NDArray

from tokenmill.checkpoint.files import ModelFiles
from tokenmill.checkpoint.tokenizer import BROKEN_CHARACTER, Tokenizer, load_tokenizer
from tokenmill.job.sampling import Sampling


def find_stop(
    ids: Sequence[int] | NDArray[np.int32],
    num_seen: int,
    sampling: Sampling,
    model: ModelFiles,
    ending_ids: Container[int] = (),
) -> int | None:
    """If a token after the first `num_seen` completes a stop, the tokens up to it; for a stop string, all."""
    for end in range(num_seen + 1, len(ids) + 1) if ending_ids or sampling.stop_sequences else ():
        tails = (tuple(ids[max(end - len(sequence), 0) : end]) for sequence in sampling.stop_sequences)
        if ids[end - 1] in ending_ids or any(tail in sampling.stop_sequences for tail in tails):
            return end
    if not sampling.stop:
        return None
    # A token has at least one byte, so no stop string reaches further back than this.
    start = max(num_seen - max(len(stop.encode()) for stop in sampling.stop), 0)
    decode = load_tokenizer(model).decode_answers
    (text,) = decode([list(ids[start:])])
    if text.startswith(BROKEN_CHARACTER) and find_stop_string(text, sampling):  # cut inside a character, perhaps
        (text,) = decode([list(ids)])
    return len(ids) if find_stop_string(text, sampling) else None


def find_stop_string(text: str, sampling: Sampling) -> tuple[int, int] | None:
    """The end and the start of the stop that is completed first, however far the text runs past it."""
    return min(((start + len(stop), start) for stop in sampling.stop if (start := text.find(stop)) >= 0), default=None)


def stop_token_counts(
    ids: NDArray[np.int32], ends: NDArray[np.int64], lengths: NDArray[np.int64], sampling: Sampling, model: ModelFiles
) -> NDArray[np.int64]:
    """For answers that end at `ends` in `ids`, how many of their last tokens are an EOS, stop id or stop sequence."""
    counts = np.zeros(len(ends), np.int64)
    counts[lengths > 0] = np.isin(ids[ends[lengths > 0] - 1], sampling.ending_ids(model.eos_ids))
    for sequence in sorted(sampling.stop_sequences, key=len):
        long_enough = np.flatnonzero(lengths >= len(sequence))
        tails = ids[ends[long_enough, None] + np.arange(-len(sequence), 0)]
        counts[long_enough[(tails == sequence).all(axis=1)]] = len(sequence)
    return counts


def cut_at_stop_string(
    ids: Sequence[int], text: str, sampling: Sampling, tokenizer: Tokenizer
) -> tuple[int, int] | None:
    """The tokens and the characters to keep, or None if the text holds no stop string."""
    if not (found := find_stop_string(text, sampling)):
        return None
    end, start = found
    kept = text[: end if sampling.keep_stop else start]

    def decoded(count: int) -> str:
        return tokenizer.decode_answers([ids[:count]])[0]

    def is_past(count: int) -> bool:
        if sampling.keep_stop:
            return decoded(count).startswith(kept)
        whole = decoded(count).rstrip(BROKEN_CHARACTER)  # a character may still lack some of its bytes
        return not kept.startswith(whole)

    reach = 4  # most executors stop within a token or two, so search from the end
    while reach < len(ids) and is_past(len(ids) - reach):
        reach *= 4
    count = bisect_left(range(len(ids)), True, lo=max(0, len(ids) - reach), key=is_past)
    while not sampling.keep_stop and not kept.startswith(decoded(count)):
        count -= 1
    return count, len(kept)
