"""How many answers are identical to another, which is the first sign of a collapsed dataset."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from tokenmill.stats.schema import Repeats
from tokenmill.store.part import DamagedPart, open_part

_MOST_ANSWERS, _MOST_BYTES = 100_000, 2**25  # so that the stats of a job of any size take a moment


def count_repeats(parts: Iterable[Path]) -> Repeats | None:
    """Among all answers, or those at the start of the first parts."""
    seen: set[int] = set()
    num_answers = num_bytes = 0
    for answer in _answers(parts):
        seen.add(hash(answer))
        num_answers, num_bytes = num_answers + 1, num_bytes + len(answer)
        if num_answers == _MOST_ANSWERS or num_bytes >= _MOST_BYTES:
            break
    return Repeats(answers=num_answers, repeats=num_answers - len(seen)) if num_answers else None


def _answers(parts: Iterable[Path]) -> Iterator[bytes]:
    for path in parts:
        with suppress(DamagedPart, OSError), open_part(path) as part:  # a figure is not worth failing a job for
            for table in part.tables(["output_ids", "num_output_tokens"]):
                for lines in table.drop_null().to_batches():
                    ids, ends = lines["output_ids"].values.to_numpy(), lines["output_ids"].offsets.to_pylist()[1:]
                    for end, length in zip(ends, lines["num_output_tokens"].to_pylist(), strict=True):
                        yield ids[end - length : end].tobytes()  # the prompt may come first
