"""Throughput and memory over the job's running time, in a fixed number of intervals."""

from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from tokenmill.stats.history import AttemptHistory
from tokenmill.stats.schema import (
    Timeline,
)

_NUM_INTERVALS = 60
Series = NDArray[np.float64]


def timeline(history: list[AttemptHistory]) -> Timeline | None:
    """Attempts follow one another with no gap. Memory is the peak of the replica that used most."""
    starts = np.cumsum([0, *(attempt.wall_seconds or 0 for attempt in history)])
    if not starts[-1]:
        return None
    edges = np.linspace(0, starts[-1], _NUM_INTERVALS + 1)
    unmeasured = np.full(_NUM_INTERVALS, np.nan)
    rates: dict[int, Series] = defaultdict(lambda: np.zeros(_NUM_INTERVALS))
    host, gpu = unmeasured, unmeasured
    for start, attempt in zip(starts, history, strict=False):
        for replica in attempt.replicas:
            if not attempt.record or not replica.readings:
                continue
            times, tokens, host_bytes, gpu_bytes = np.array(replica.readings, np.float64).T
            times = times - attempt.record.started_at + start
            if tokens[-1]:
                rates[replica.replica] += np.diff(np.interp(edges, times, tokens, left=0)) / edges[1]
            host, gpu = np.fmax(host, _peaks(edges, times, host_bytes)), np.fmax(gpu, _peaks(edges, times, gpu_bytes))
    return {
        "interval_seconds": float(edges[1]),
        "attempt_starts": starts[:-1].round(3).tolist(),
        "generated_tokens_per_second": {
            str(replica): [round(rate) for rate in rates[replica].tolist()] for replica in sorted(rates)
        },
        "host_memory_bytes": _listed(host),
        "gpu_memory_bytes": _listed(gpu),
    }


def _peaks(edges: Series, times: Series, values: Series) -> Series:
    peaks = np.interp((edges[:-1] + edges[1:]) / 2, times, values, left=np.nan, right=np.nan)
    np.fmax.at(peaks, np.clip(np.searchsorted(edges, times) - 1, 0, _NUM_INTERVALS - 1), values)
    return np.asarray(peaks)


def _listed(series: Series) -> list[int | None] | None:
    return None if np.isnan(series).all() else [None if np.isnan(value) else round(value) for value in series.tolist()]
