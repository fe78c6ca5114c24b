"""An attempt's progress, rate and time left, from the replicas' reports."""

import time
from collections import deque

from tokenmill.runtime.coordinator.rank_table import RankTable
from tokenmill.store.attempt import Attempt
from tokenmill.store.progress import Progress

_RATE_SECONDS = 20.0
_PUBLISH_SECONDS = 1.0


class Meter:
    def __init__(self, attempt: Attempt, rank_table: RankTable) -> None:
        self.total_rows = attempt.manifest.num_rows
        self._attempt, self._rank_table = attempt, rank_table
        self._rows_before, self._error_rows_before = len(attempt.committed), attempt.error_rows
        self._began_at: float | None = None
        self._token_counts: deque[tuple[float, int]] = deque()
        self._published_at = 0.0

    def committed_rows(self) -> int:
        return self._rows_before + sum(report.committed_rows for report in self._rank_table.reports())

    def measure(self) -> Progress:
        """Also publishes it now and then, for `tokenmill status`."""
        now, reports, replicas = time.monotonic(), self._rank_table.reports(), self._rank_table.statuses()
        new_rows = sum(replica.rows for replica in replicas)
        progress = Progress(
            rows=min(self.total_rows, self._rows_before + new_rows),
            error_rows=self._error_rows_before + sum(report.error_rows for report in reports),
            replicas=replicas,
        )
        if self._began_at or any(report.state == "running" for report in reports):
            self._began_at = self._began_at or now
            progress.output_tokens_per_second = self._rate(now, sum(report.generated_tokens for report in reports))
            if new_rows and now > self._began_at:
                progress.eta_seconds = (self.total_rows - progress.rows) * (now - self._began_at) / new_rows
        if now - self._published_at >= _PUBLISH_SECONDS:
            self._published_at = now
            self._attempt.publish(progress)
        return progress

    def _rate(self, now: float, tokens: int) -> float | None:
        counts = self._token_counts
        if not counts or tokens != counts[-1][1] or now - counts[-1][0] > _RATE_SECONDS:
            counts.append((now, tokens))
        while len(counts) > 2 and counts[1][0] < now - _RATE_SECONDS:
            counts.popleft()
        (first_at, first), (last_at, last) = counts[0], counts[-1]
        return (last - first) / (last_at - first_at) if last_at > first_at else None
