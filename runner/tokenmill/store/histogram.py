"""A distribution that adds up, in a size that does not depend on how much it has seen."""

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import BaseModel

_GROWTH = 1.02
_SMALLEST = 1e-7


class Histogram(BaseModel):
    """Bucket `b` counts the values nearest to 1.02 ** b, so quantiles are right within 1%. The rest is exact."""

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

    def bucket_values(self) -> NDArray[np.float64]:
        return np.clip(_GROWTH ** (self.first_bucket + np.arange(len(self.buckets))), self.least, self.most)

    def quantile(self, share: float) -> float:
        return float(self.bucket_values()[np.searchsorted(np.cumsum(self.buckets), share * self.count)])
