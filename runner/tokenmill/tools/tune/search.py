"""Which settings to time next, and which have won. Nothing here runs anything."""

import itertools
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel

Settings = dict[str, Any]
"""Dotted keys with the values that differ from the job's own."""

FINALISTS = 2
REPEATS = 2
NOISE_FLOOR = 0.02  # a few timings that happen to agree do not prove a smaller gain


class Trial(BaseModel):
    """One timing, or the reason why there is none."""

    settings: Settings
    rate: float | None = None
    failure: str | None = None
    error_rows: int = 0
    seconds: float = 0
    refused: bool = False
    """The settings were turned down without a run."""


@dataclass
class Candidate:
    """All the trials of one choice of settings."""

    settings: Settings
    trials: list[Trial] = field(default_factory=list)

    @property
    def rates(self) -> list[float]:
        return [trial.rate for trial in self.trials if trial.rate is not None]

    @property
    def failure(self) -> str | None:
        return next((trial.failure for trial in self.trials if trial.failure), None)

    @property
    def rate(self) -> float:
        """The timing that made it a finalist was picked for being high, so it counts only until there are others."""
        return 0 if self.failure else statistics.mean(self.rates[1:] or self.rates)


class Search:
    """Climbs from the job's own settings one change at a time and, given the trials, goes on to cover the grid."""

    def __init__(self, grid: Mapping[str, Sequence[Any]], own: Settings, trials: Sequence[Trial] = ()) -> None:
        self.own_values = own
        # In this order the grid's first setting is varied first.
        combinations = itertools.product(*reversed(list(grid.values())))
        points = (dict(zip(grid, reversed(values), strict=True)) for values in combinations)
        self._points = [{}, *({key: value for key, value in point.items() if value != own[key]} for point in points)]
        self._candidates: list[Candidate] = []
        for trial in trials:
            if trial.settings in self._points:
                self.record(trial)

    def record(self, trial: Trial) -> Trial:
        """Settings that are fast because they turn rows away count as failed."""
        if trial.settings and not self.own.failure and trial.error_rows > self.own.trials[0].error_rows:
            trial = trial.model_copy(update={"rate": None, "failure": f"{trial.error_rows} rows became errors"})
        if not any(candidate.settings == trial.settings for candidate in self._candidates):
            self._candidates.append(Candidate(trial.settings))
        self._candidate(trial.settings).trials.append(trial)
        return trial

    def _candidate(self, settings: Settings) -> Candidate:
        return next(candidate for candidate in self._candidates if candidate.settings == settings)

    @property
    def num_tried(self) -> int:
        return sum(not candidate.trials[0].refused for candidate in self._candidates)

    @property
    def mean_seconds(self) -> float:
        seconds = [trial.seconds for candidate in self._candidates for trial in candidate.trials if not trial.refused]
        return statistics.mean(seconds) if seconds else 0

    @property
    def hopeless_seconds(self) -> float:
        """A trial that runs this long has lost. The minute is for a start-up with kernels to compile."""
        seconds = [trial.seconds for candidate in self._candidates for trial in candidate.trials if trial.rate]
        return 3 * min(seconds, default=math.inf) + 60

    def ranking(self) -> list[Candidate]:
        return sorted(self._candidates, key=lambda candidate: -candidate.rate)

    def next_new(self) -> Settings | None:
        """The untried point nearest to the best so far, and among those the one with the most untried values."""
        tried = [candidate.settings for candidate in self._candidates]
        if not tried:
            return {}
        best = self.ranking()[0].settings
        seen = {key: [settings.get(key, ...) for settings in tried] for key in self.own_values}

        def priority(point: Settings) -> tuple[int, int]:
            distance = sum(point.get(key, ...) != best.get(key, ...) for key in self.own_values)
            return distance, -sum(point.get(key, ...) not in seen[key] for key in self.own_values)

        return min((point for point in self._points if point not in tried), key=priority, default=None)

    def finalists(self) -> list[Candidate]:
        """The best by their first timing, and the job's own settings, which they have to beat."""
        sound = [candidate for candidate in self._candidates if not candidate.failure]
        best = sorted(sound, key=lambda candidate: -candidate.rates[0])[:FINALISTS]
        return best + [candidate for candidate in sound if not candidate.settings and candidate not in best]

    def next_repeat(self) -> Settings | None:
        """Finalists take turns, so that a drift in the machine's speed falls on them all."""
        due = [candidate for candidate in self.finalists() if len(candidate.rates) <= REPEATS]
        return min(due, key=lambda candidate: len(candidate.rates)).settings if due else None

    @property
    def own(self) -> Candidate:
        return self._candidate({})

    def winner(self) -> Candidate | None:
        """The job's own settings, unless a finalist was clearly faster in every timing. None if nothing ran."""
        best = max(self.finalists(), key=lambda candidate: candidate.rate, default=None)
        if best is None or self.own.failure:
            return best
        is_clear = min(best.rates) > max(self.own.rates) and best.rate > self.own.rate * (1 + NOISE_FLOOR)
        return best if is_clear else self.own
