"""An attempt's progress, rates and time left, from the replicas' reports."""

import logging
import time
from collections import Counter, deque

from tokenmill.job.sampling import Sampling
from tokenmill.runtime.coordinator.rank_table import RankTable
from tokenmill.runtime.messages import Budget, Report
from tokenmill.store.attempt import Attempt
from tokenmill.store.progress import Progress

log = logging.getLogger(__name__)

_RATE_SECONDS = 20.0
_PUBLISH_SECONDS = 1.0
_ANSWERS_BEFORE_WARNING = 16
_PREFILL_BOUND = 100  # prompt tokens for each output token


class Meter:
    def __init__(self, attempt: Attempt, rank_table: RankTable) -> None:
        self.total_rows = attempt.manifest.num_rows
        self._attempt, self._rank_table = attempt, rank_table
        self._rows_before, self._error_rows_before = len(attempt.committed), attempt.error_rows
        self._began_at: float | None = None
        self._output_rate, self._prompt_rate = _Rate(), _Rate()
        self._published_at = 0.0
        sampling = Sampling.model_validate(attempt.manifest.job["sampling"])
        self._may_warn = sampling.max_tokens > 1 and not sampling.ignore_eos  # else answers are meant to be cut off

    def committed_rows(self) -> int:
        return self._rows_before + sum(report.committed_rows for report in self._rank_table.reports())

    def measure(self) -> Progress:
        """Also publishes it now and then, for `tokenmill status`."""
        now, reports, replicas = time.monotonic(), self._rank_table.reports(), self._rank_table.statuses()
        progress = Progress(
            rows=min(self.total_rows, self._rows_before + sum(replica.rows for replica in replicas)),
            error_rows=self._error_rows_before + sum(report.error_rows for report in reports),
            replicas=replicas,
        )
        if self._began_at or any(report.state == "running" for report in reports):
            self._began_at = self._began_at or now
            self._estimate(progress, reports, now, now - self._began_at)
        if now - self._published_at >= _PUBLISH_SECONDS:
            self._published_at = now
            self._attempt.publish(progress)
            if self._may_warn and progress.rows < self.total_rows:
                self._warn_of_cut_answers(reports)
        return progress

    def _estimate(self, progress: Progress, reports: list[Report], now: float, elapsed: float) -> None:
        """The time left is the lesser of two: at the pace of the finished rows, and if every row took its budget.

        Only the second is known before a row ends, and the first is far too long while the first batch is ending.
        """
        generated, prefilled = sum(r.generated_tokens for r in reports), sum(r.prefill_tokens for r in reports)
        output_rate, prompt_rate = self._output_rate.update(now, generated), self._prompt_rate.update(now, prefilled)
        new_rows, estimates = progress.rows - self._rows_before, []
        if not new_rows and (prompt_rate or 0) > _PREFILL_BOUND * (output_rate or 0):
            output_rate = None  # the few tokens beside the first prefills say nothing of the pace to come
        progress.output_tokens_per_second, progress.prompt_tokens_per_second = output_rate, prompt_rate
        if new_rows and elapsed:
            estimates.append((self.total_rows - progress.rows) * elapsed / new_rows)
        budget = sum((report.budget for report in reports), Budget())
        if budget.output_tokens:
            most, done, rate = budget.output_tokens, generated, output_rate
        else:
            most, done, rate = budget.prompt_tokens, prefilled, prompt_rate
        if most and rate and (left := most / budget.rows * (self.total_rows - self._rows_before) - done) > 0:
            estimates.append(left / rate)
        progress.eta_seconds = min(estimates, default=None)

    def _warn_of_cut_answers(self, reports: list[Report]) -> None:
        reasons = sum((Counter(report.finish_reasons) for report in reports), Counter[str]())
        cut_off, answers = reasons["length"], reasons["length"] + reasons["stop"]
        if answers >= _ANSWERS_BEFORE_WARNING and 2 * cut_off > answers:
            self._may_warn = False
            log.warning(
                "%s of the first %s answers were cut off by max_tokens or the end of the context. "
                "If that is not meant, stop the job, raise max_tokens and run it again",
                f"{cut_off:,}",
                f"{answers:,}",
            )


class _Rate:
    """Of a running total, over the last `_RATE_SECONDS` or so."""

    def __init__(self) -> None:
        self._counts: deque[tuple[float, int]] = deque()

    def update(self, now: float, total: int) -> float | None:
        counts = self._counts
        if not counts or total != counts[-1][1] or now - counts[-1][0] > _RATE_SECONDS:
            counts.append((now, total))
        while len(counts) > 2 and counts[1][0] < now - _RATE_SECONDS:
            counts.popleft()
        (first_at, first), (last_at, last) = counts[0], counts[-1]
        return (last - first) / (last_at - first_at) if last_at > first_at else None
