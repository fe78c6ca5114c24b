"""When an answer ends of itself."""

from functools import cached_property

import numpy as np

from tokenmill.checkpoint.files import ModelFiles
from tokenmill.checkpoint.tokenizer import BROKEN_CHARACTER, load_tokenizer
from tokenmill.executors.builtin.scheduling.pages import Ints
from tokenmill.executors.stops import find_stop
from tokenmill.job.sampling import Sampling


class Stops:
    """`may_stop` marks each token that could complete any row's stop, so that only those few cost a closer look."""

    def __init__(self, model: ModelFiles, vocab_size: int) -> None:
        self.may_stop = np.zeros(vocab_size, np.bool_)
        self._model = model
        self._endings: set[str] = set()

    def expect(self, sampling: Sampling) -> None:
        last_ids = [*self.stop_ids(sampling), *(sequence[-1] for sequence in sampling.stop_sequences)]
        self.may_stop[[token for token in last_ids if token < len(self.may_stop)]] = True
        # Two characters rule out most tokens, and rows with strings of their own still have few different pairs.
        for ending in {string[-2:] for string in sampling.stop} - self._endings:
            self._endings.add(ending)
            last, may_be_broken = ending[-1], not ending.isascii()
            self.may_stop |= [
                ending in text or text[:1] == last or (may_be_broken and BROKEN_CHARACTER in text)
                for text in self._token_texts
            ]

    def stop_ids(self, sampling: Sampling) -> list[int]:
        return [token for token in sampling.ending_ids(self._model.eos_ids) if token < len(self.may_stop)]

    def ends(self, sampling: Sampling, tokens: Ints) -> bool:
        """Whether the last of an answer's tokens completes a stop."""
        return find_stop(tokens, len(tokens) - 1, sampling, self._model, self.stop_ids(sampling)) is not None

    @cached_property
    def _token_texts(self) -> list[str]:
        return load_tokenizer(self._model).decode_answers([[token] for token in range(len(self.may_stop))])
