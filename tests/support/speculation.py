"""A random model accepts few honest drafts, so this drafter knows the answers, and errs now and then."""

import contextlib
from unittest import mock

import numpy as np
import pytest

from support.models import TINY_VOCAB_SIZE
from tokenmill.executors.builtin.scheduling.drafts import Drafting, Drafts
from tokenmill.executors.builtin.speculation.speculator import Speculator

OPTIONS = [
    None,
    {"temperature": 0.8, "n": 12},
    {"top_k": 20, "top_p": 0.8, "min_p": 0.05, "n": 3},
    {"repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.2},
    {"beam_width": 3, "max_tokens": 12},
    {"regex": "[a-z]{3}( [0-9]{2}[a-z]{4}){3}", "temperature": 1.0, "n": 2},
    {"max_tokens": 5},
]
COLUMNS = {name: name for own in OPTIONS for name in own or () if name != "max_tokens"}


@contextlib.contextmanager
def drafting_from(lines, by_halves=False):
    """For executors that load meanwhile, in place of n-grams. Every fifth step is a plain one."""
    known, random = {(line["row"], line["sample"]): line["output_ids"] for line in lines}, np.random.default_rng(0)

    class Knowing(Speculator):
        def drafting(self):
            return Drafting(self.propose, by_halves) if random.random() < 0.8 else None

        def propose(self, slots):
            state = self._slots
            tokens = random.integers(TINY_VOCAB_SIZE, size=(len(slots), state.layout.max_drafts), dtype=np.int32)
            for drafts, slot in zip(tokens, slots, strict=True):
                sequence = state.sequences[slot]
                answer = known.get((sequence.row.request.row, sequence.sample), [])
                right = answer[state.num_generated[slot] :][: len(drafts)]
                drafts[: len(right)] = np.where(random.random(len(right)) < 0.85, right, drafts[: len(right)])
            return Drafts(tokens, (0.9 * (random.random(tokens.shape) < 0.9)).cumprod(1))

    with mock.patch("tokenmill.executors.builtin.executor.Speculator", Knowing):
        yield


def assert_same_results(lines, expected_lines, tolerance=1e-4):
    for line, expected in zip(lines, expected_lines, strict=True):
        assert line["error"] is None
        for name in ("row", "sample", "output_ids", "finish_reason", "top_ids"):
            assert line.get(name) == expected.get(name), name
        assert line["logprobs"] == pytest.approx(expected["logprobs"], abs=tolerance)
