"""A distribution that adds up, in a size that does not depend on how much it has seen."""

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel

_GROWTH = 1.02
_SMALLEST = 1e-7


class Histogram(BaseModel):
    """Bucket `b` counts the values nearest to 1.02 ** b, so quantiles are right within 2%. The rest is exact."""

    count: int = 0
    total: float = 0
    least: float = 0
    most: float = 0
    first_bucket: int = 0
    buckets: list[int] = []

    @classmethod
    def of(cls, values: ArrayLike) -> "Histogram":
        """NaN stands for a value that was not measured."""
        known = np.asarray(values, np.float64)
        known = known[np.isfinite(known)]
        if not len(known):
            return cls()
        numbers = np.rint(np.log(np.maximum(known, _SMALLEST)) / np.log(_GROWTH)).astype(np.int64)
        return cls(
            count=len(known),
            total=known.sum(),
            least=known.min(),
            most=known.max(),
            first_bucket=numbers.min(),
            buckets=np.bincount(numbers - numbers.min()).tolist(),
        )

    def __add__(self, other: "Histogram") -> "Histogram":
        if not self.count or not other.count:
            return self if self.count else other
        first = min(self.first_bucket, other.first_bucket)
        buckets = np.zeros(max(each.first_bucket + len(each.buckets) for each in (self, other)) - first, np.int64)
        for each in (self, other):
            buckets[each.first_bucket - first :][: len(each.buckets)] += each.buckets
        return Histogram(
            count=self.count + other.count,
            total=self.total + other.total,
            least=min(self.least, other.least),
            most=max(self.most, other.most),
            first_bucket=first,
            buckets=buckets.tolist(),
        )

    def quantile(self, share: float) -> float:
        index = int(np.searchsorted(np.cumsum(self.buckets), share * self.count))
        if index == len(self.buckets) - 1:
            return self.most  # values pile up at a limit such as max_tokens
        return _GROWTH ** (self.first_bucket + index) if index else self.least

    def bins(self, width: int, count: int) -> list[int]:
        """Equal bins from 0, for whole numbers. Those in one bucket are taken to be equally common."""
        starts = np.ceil(_GROWTH ** (self.first_bucket - 0.5 + np.arange(1, len(self.buckets))))
        bounds, totals = [self.least, *starts, self.most + 1], np.cumsum([0, *self.buckets])
        return [int(each) for each in np.diff(np.rint(np.interp(np.arange(count + 1) * width, bounds, totals)))]
