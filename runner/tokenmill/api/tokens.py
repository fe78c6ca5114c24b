"""Turns an executor's raw stream into pieces that add up to the final answer."""

from collections import deque
from dataclasses import dataclass

from tokenmill.checkpoint.tokenizer import BROKEN_CHARACTER, Tokenizer
from tokenmill.executors.stops import find_stop_string
from tokenmill.job.sampling import Sampling
from tokenmill.store.results import Result


@dataclass(frozen=True)
class Tokens:
    """The next piece of one answer. Its pieces add up to the `output_ids` and `output_text` of its `Result`."""

    row: int
    sample: int
    ids: list[int]
    text: str
    """Empty if the model has no tokenizer."""


class TokenStream:
    """Holds back whatever may yet turn out to be a stop, or part of one."""

    def __init__(
        self, row: int, sample: int, sampling: Sampling, eos_ids: tuple[int, ...], tokenizer: Tokenizer | None
    ) -> None:
        self._row, self._sample, self._tokenizer = row, sample, tokenizer
        self._sampling = sampling
        self._stop_ids = set(sampling.ending_ids(eos_ids))
        self._ids_in_doubt = max(map(len, sampling.stop_sequences), default=0)
        self._chars_in_doubt = max(map(len, sampling.stop), default=0)
        self._unread: list[int] = []
        self._held: deque[tuple[int, str]] = deque()
        self._num_ids = self._num_chars = 0

    def advance(self, new_ids: list[int]) -> Tokens | None:
        for token in new_ids:
            self._held.append((token, self._text_of(token)))
        held_text = "".join(text for _, text in self._held)
        if find_stop_string(held_text, self._sampling):
            return None
        ids, num_chars = [], 0
        while len(self._held) > self._ids_in_doubt:
            token, text = self._held[0]
            is_last_and_stops = len(self._held) == 1 and token in self._stop_ids
            if is_last_and_stops or len(held_text) - num_chars - len(text) < self._chars_in_doubt:
                break
            ids.append(self._held.popleft()[0])
            num_chars += len(text)
        return self._piece(ids, held_text[:num_chars])

    def finish(self, result: Result) -> Tokens | None:
        return self._piece((result.output_ids or [])[self._num_ids :], (result.output_text or "")[self._num_chars :])

    def _text_of(self, token: int) -> str:
        """A character of several tokens comes with the last of them."""
        if self._tokenizer is None:
            return ""
        self._unread.append(token)
        (text,) = self._tokenizer.decode_answers([self._unread])
        if text.endswith(BROKEN_CHARACTER):
            return ""
        self._unread.clear()
        return text

    def _piece(self, ids: list[int], text: str) -> Tokens | None:
        self._num_ids += len(ids)
        self._num_chars += len(text)
        return Tokens(self._row, self._sample, ids, text) if ids or text else None
