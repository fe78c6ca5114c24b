"""Whether drafts would make a job faster, and how likely each must be."""

from collections import deque
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tokenmill.executors.builtin.scheduling.layout import PAGE_TOKENS, CacheLayout
from tokenmill.executors.builtin.scheduling.step import Step

LEAST_CHANCES = np.linspace(0.1, 0.9, 9)  # to choose from
_GAIN_TO_START, _GAIN_TO_GO_ON = 1.1, 1.05
_TOKEN_BYTES = 3e6  # a guess at a token's activations and logits, which count in a small model
_LAYER_BYTES = 1.2e8  # a GPU could read as many in the time that a layer's kernels take at the least
_HOST_SECONDS, _HOST_SECONDS_PER_SEQUENCE = 1.5e-3, 5e-6  # that drafting is taken to add to a step, until it is timed
_TIMED_STEPS, _TIMINGS_LAST_STEPS = 5, 512


@dataclass(frozen=True)
class StepCost:
    """A step's time, in units of what one more token adds to a large one."""

    layout: CacheLayout
    free_tokens: int
    """Reading the weights takes as long as the arithmetic of this many tokens."""
    weight_bytes: int
    num_layers: int = 0
    """On a GPU."""

    def of_products(self, num_tokens: NDArray[np.float64] | float) -> NDArray[np.float64]:
        """It fits an H100, from SmolLM2-360M to Llama 8B."""
        return np.asarray(np.hypot(1.5 * self.free_tokens, num_tokens) + self._of_bytes(self.num_layers * _LAYER_BYTES))

    def of_cache(self, step: Step) -> float:
        """What the sequences that decode read of it, which their drafts do not add to."""
        layout, own = self.layout, step.decode_tiles
        positions = (own[:, 4] - own[:, 3]).sum() + step.shared_tiles[:, 4].sum()
        pages = positions / PAGE_TOKENS + layout.window_pages(own[:, 4] // PAGE_TOKENS).sum()
        return self._of_bytes(float(pages + layout.state_pages * len(own)) * layout.page_bytes)

    def _of_bytes(self, num_bytes: float) -> float:
        return num_bytes / (self.weight_bytes / self.free_tokens + _TOKEN_BYTES)


class Payoff:
    """The clock corrects `StepCost`, which knows nothing of the host's work or of the drafter's."""

    def __init__(self, cost: StepCost) -> None:
        self._cost, self._num_steps = cost, 0
        self._cache_cost = 0.0  # for each sequence
        self._drafted, self._accepted = np.zeros((2, len(LEAST_CHANCES)))  # for each sequence, by least chance
        # Of plain steps and of those that draft: the step's number, and its seconds for each unit of cost.
        self._timings: dict[bool, deque[tuple[int, float]]] = {
            is_drafting: deque(maxlen=3 * _TIMED_STEPS) for is_drafting in (False, True)
        }

    def record_step(self, step: Step, is_drafting: bool, seconds: float) -> None:
        self._num_steps += 1
        if len(step.decode_tiles):
            cache_cost = self._cost.of_cache(step)
            self._cache_cost = cache_cost / len(step.decode_tiles)
            cost = float(self._cost.of_products(len(step.input_ids))) + cache_cost
            self._timings[is_drafting].append((self._num_steps, seconds / cost))

    def record_chances(self, chances: NDArray[np.float64]) -> None:
        """[sequence, draft], for a sample of the sequences."""
        is_drafted = chances.ravel() >= LEAST_CHANCES[:, None]
        self._drafted += (is_drafted.sum(1) / len(chances) - self._drafted) / 2
        self._accepted += (is_drafted @ chances.ravel() / len(chances) - self._accepted) / 2

    def least_chance(
        self, num_sequences: int, by_halves: bool = False, is_drafting: bool = False, is_ending: bool = False
    ) -> float | None:
        """Of the drafts worth verifying, or None if plain steps are faster, or have to be timed."""
        if (plain_pace := self._pace(is_drafting=False)) is None:
            return None
        cache_cost, num_steps = num_sequences * self._cache_cost, 1 + by_halves
        plain_seconds = plain_pace * (self._cost.of_products(num_sequences) + cache_cost)
        costs = num_steps * self._cost.of_products(num_sequences * (1 + self._drafted) / num_steps) + cache_cost
        if pace := self._pace(is_drafting=True):
            seconds = max(pace, plain_pace) * costs
        else:
            host_seconds = num_steps * _HOST_SECONDS + _HOST_SECONDS_PER_SEQUENCE * num_sequences
            seconds = np.maximum(plain_pace * costs, host_seconds) if by_halves else plain_pace * costs + host_seconds
        # At a job's end, steps go on until its slowest sequence is done, which gains less from drafts the more
        # sequences there are. The cube root is a rule of thumb. On the CPU little is lost by ignoring this.
        is_on_gpu = self._cost.num_layers > 0
        accepted_by_slowest = self._accepted / np.cbrt(num_sequences if is_ending and is_on_gpu else 1)
        sequences_seconds = plain_pace * (costs - num_steps * self._cost.of_products(0))
        fixed_seconds = seconds - sequences_seconds
        gains = plain_seconds / (sequences_seconds / (1 + self._accepted) + fixed_seconds / (1 + accepted_by_slowest))
        least_gain = _GAIN_TO_GO_ON if is_drafting else _GAIN_TO_START
        return float(LEAST_CHANCES[gains.argmax()]) if gains.max() > least_gain else None

    def _pace(self, is_drafting: bool) -> float | None:
        """The lower quartile, as many steps may wait for a graph's capture or for the caller."""
        paces = [pace for number, pace in self._timings[is_drafting] if number > self._num_steps - _TIMINGS_LAST_STEPS]
        return sorted(paces)[len(paces) // 4] if len(paces) >= _TIMED_STEPS else None
