"""A random model accepts few honest drafts, so this drafter knows the answers, and errs now and then."""

import contextlib
from unittest import mock

import numpy as np
import pytest

from support.models import TINY_VOCAB_SIZE
from tokenmill.executors.builtin.device.cache import Cache
from tokenmill.executors.builtin.scheduling.drafts import Drafting, Drafts
from tokenmill.executors.builtin.scheduling.layout import MAX_TREE_DRAFTS
from tokenmill.executors.builtin.speculation.speculator import Speculator

OPTIONS = [
    None,
    {"temperature": 0.8, "n": 12},
    {"top_k": 20, "top_p": 0.8, "min_p": 0.05, "n": 3},
    {"repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.2},
    {"frequency_penalty": -2.0, "temperature": 1.0, "n": 4},  # any token that a history wrongly holds comes back
    {"beam_width": 3, "max_tokens": 12},
    {"regex": "[a-z]{3}( [0-9]{2}[a-z]{4}){3}", "temperature": 1.0, "n": 2},
    {"max_tokens": 5},
]
COLUMNS = {name: name for own in OPTIONS for name in own or () if name != "max_tokens"}


def guess(random, answers, num_drafts, can_branch):
    """Drafts of these answers: chains or random trees, in which a wrong token is often one that comes later."""
    shape, is_tree = (len(answers), num_drafts), can_branch and random.random() < 0.7
    gaps = np.where(random.random(shape) < 0.1, num_drafts, random.geometric(0.5, shape)) if is_tree else 1
    parents = np.broadcast_to(np.maximum(np.arange(num_drafts) - gaps, -1), shape)
    counts = np.where(random.random(len(answers)) < 0.1, num_drafts, random.integers(12, size=len(answers)))
    tokens = random.integers(TINY_VOCAB_SIZE, size=shape, dtype=np.int32)
    for drafts, own_parents, answer, count in zip(tokens, parents, answers, counts, strict=True):
        last_right, rest = -1, list(answer)
        for nth, parent in enumerate(own_parents[:count].tolist()):
            if rest and parent == last_right and random.random() < (0.6 if is_tree else 0.85):
                last_right, drafts[nth] = nth, rest.pop(0)
            elif rest and random.random() < 0.5:
                drafts[nth] = rest[random.integers(min(len(rest), 4))]
    chances = (np.arange(num_drafts) < counts[:, None]) * random.uniform(0.5, 1, shape).cumprod(1)
    return Drafts(tokens, chances, parents if is_tree else None)


@contextlib.contextmanager
def drafting_from(lines, by_halves=False):
    """For executors that load meanwhile, in place of n-grams. Every fifth step is a plain one.

    It yields a list of the calls that move accepted branches into place.
    """
    known, random = {(line["row"], line["sample"]): line["output_ids"] for line in lines}, np.random.default_rng(0)

    class Knowing(Speculator):
        def drafting(self):
            return Drafting(self.propose, by_halves) if random.random() < 0.8 else None

        def propose(self, slots):
            state, layout = self._slots, self._slots.layout
            names = [(state.sequences[slot].row.request.row, state.sequences[slot].sample) for slot in slots]
            rests = [known.get(name, [])[done:] for name, done in zip(names, state.num_generated[slots], strict=True)]
            return guess(random, rests, layout.max_drafts, can_branch=not layout.state_pages)

    with (
        mock.patch("tokenmill.executors.builtin.executor.Speculator", Knowing),
        mock.patch("tokenmill.executors.builtin.scheduling.layout.MAX_CHAIN_DRAFTS", MAX_TREE_DRAFTS),
        mock.patch.object(Cache, "move", autospec=True, side_effect=Cache.move) as move,
    ):
        yield move.call_args_list


def assert_same_results(lines, expected_lines, tolerance=1e-4):
    for line, expected in zip(lines, expected_lines, strict=True):
        assert line["error"] is None
        for name in ("row", "sample", "output_ids", "finish_reason", "top_ids"):
            assert line.get(name) == expected.get(name), name
        assert line["logprobs"] == pytest.approx(expected["logprobs"], abs=tolerance)
