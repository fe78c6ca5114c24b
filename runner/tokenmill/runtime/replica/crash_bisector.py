"""Finds the rows that kill an engine, among the thousands that were in flight when it died."""

from collections import Counter, deque
from collections.abc import Iterable

_GROUPS_PER_SPLIT = 4
LONE_CRASHES = 2


class CrashBisector:
    """Decides which rows to submit. Most crashes are no row's fault, so after one, all rows simply run again.

    Rows that were in flight for two crashes run in groups, one group at a time, and a group that crashes is split. A
    row that keeps crashing the engine on its own is a poison row.
    """

    def __init__(self) -> None:
        self.in_flight: dict[int, None] = {}  # an ordered set
        self._waiting: list[int] = []
        self._saw_a_crash: set[int] = set()
        self._groups: deque[list[int]] = deque()
        self._running_group: list[int] = []
        self._lone_crashes: Counter[int] = Counter()

    @property
    def num_waiting(self) -> int:
        return len(self._waiting) + sum(map(len, self._groups))

    def waiting_rows(self) -> list[int]:
        return [row for group in (*self._groups, self._waiting) for row in group]

    def add(self, rows: Iterable[int]) -> None:
        self._waiting += rows

    def next_rows(self) -> list[int]:
        """The rows to submit now, which are then in flight."""
        if self._running_group and self.in_flight:
            return []
        if self._groups:
            rows = self._running_group = self._groups.popleft()
        else:
            rows, self._waiting, self._running_group = self._waiting, [], []
        self.in_flight.update(dict.fromkeys(rows))
        return rows

    def note_finished(self, rows: Iterable[int]) -> None:
        for row in rows:
            self.in_flight.pop(row, None)

    def note_crash(self) -> int | None:
        """All rows in flight wait again, except one that has proved to be poison, which is returned."""
        rows, group = list(self.in_flight), self._running_group
        self.in_flight, self._running_group = {}, []
        if not rows:
            return None
        if len(group) == 1:
            self._lone_crashes[rows[0]] += 1
            if self._lone_crashes[rows[0]] == LONE_CRASHES:
                return rows[0]
        if not group:
            others = [row for row in rows if row not in self._saw_a_crash]
            rows = [row for row in rows if row in self._saw_a_crash]
            self._waiting, self._saw_a_crash = others + self._waiting, set(others)
        size = -(-len(rows) // _GROUPS_PER_SPLIT) or 1
        self._groups.extendleft(rows[start : start + size] for start in reversed(range(0, len(rows), size)))
        return None
