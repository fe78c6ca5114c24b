"""When an answer ends of itself."""

from functools import cached_property

import numpy as np

from tokenmill.executors.builtin.scheduling.pages import Ints
from tokenmill.job.sampling import Sampling
from tokenmill.model.files import ModelFiles
from tokenmill.model.tokenizer import load_tokenizer

_BROKEN_CHARACTER = "\N{REPLACEMENT CHARACTER}"


class Stops:
    """`may_stop` marks each token that could complete any row's stop, so that only those few cost a closer look."""

    def __init__(self, model: ModelFiles, vocab_size: int) -> None:
        self.may_stop = np.zeros(vocab_size, np.bool_)
        self._model = model
        self._last_characters: set[str] = set()

    def expect(self, sampling: Sampling) -> None:
        last_ids = [*self.stop_ids(sampling), *(sequence[-1] for sequence in sampling.stop_sequences)]
        self.may_stop[[token for token in last_ids if token < len(self.may_stop)]] = True
        for character in {string[-1] for string in sampling.stop} - self._last_characters:
            self._last_characters.add(character)
            may_span_tokens = not character.isascii()
            self.may_stop |= [
                character in text or (may_span_tokens and _BROKEN_CHARACTER in text) for text in self._token_texts
            ]

    def stop_ids(self, sampling: Sampling) -> list[int]:
        ignores_eos = sampling.ignore_eos and not sampling.is_constrained  # a grammar can end in no other way
        ids = sampling.stop_ids if ignores_eos else self._model.eos_ids + sampling.stop_ids
        return [token for token in ids if token < len(self.may_stop)]

    def ends(self, sampling: Sampling, tokens: Ints) -> bool:
        """Whether the last of an answer's tokens completes a stop."""
        if tokens[-1] in self.stop_ids(sampling):
            return True
        if any(tuple(tokens[-len(sequence) :].tolist()) == sequence for sequence in sampling.stop_sequences):
            return True
        if not sampling.stop:
            return False
        # A token has at least one byte, and decoding may drop the first one's leading space.
        recent = tokens[-max(len(string.encode()) for string in sampling.stop) - 1 :]
        text = load_tokenizer(self._model).backend.decode(recent.tolist(), skip_special_tokens=False)
        return any(string in text for string in sampling.stop)

    @cached_property
    def _token_texts(self) -> list[str]:
        # Each twice over, to keep a leading space.
        return load_tokenizer(self._model).decode([[token, token] for token in range(len(self.may_stop))])
