"""The geometry of the report's charts, in SVG coordinates."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from tokenmill.report.format import number

_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 18, 10, 26
_TIME_UNITS = ((3 * 86400, 86400, "d"), (3 * 3600, 3600, "h"), (180, 60, "min"), (0, 1, "s"))


@dataclass
class Chart:
    width: int
    height: int
    x_end: float
    y_end: float
    x_ticks: list[tuple[float, str]] = field(default_factory=list)
    y_ticks: list[tuple[float, str]] = field(default_factory=list)
    lines: dict[str, str] = field(default_factory=dict)
    """The path of each series."""
    bars: list[tuple[float, float, float, float, str]] = field(default_factory=list)
    """Left, top, width, height and tooltip."""
    marks: list[float] = field(default_factory=list)

    def x(self, value: float) -> float:
        return round(_LEFT + value / self.x_end * (self.width - _LEFT - _RIGHT), 1)

    def y(self, value: float) -> float:
        return round(self.height - _BOTTOM - value / self.y_end * (self.height - _TOP - _BOTTOM), 1)


def time_chart(
    series: Mapping[str, Sequence[float | None]],
    interval_seconds: float,
    marks: Sequence[float],
    size: tuple[int, int],
    y_unit: float = 1,
    y_label: Callable[[float], str] = number,
) -> Chart:
    seconds = interval_seconds * max(map(len, series.values()))
    highest = max(value or 0 for values in series.values() for value in values)
    chart = _axes(size, seconds, highest, y_unit, y_label)
    _, unit, symbol = next(each for each in _TIME_UNITS if seconds >= each[0])
    ticks = _ticks(seconds / unit, size[0] // 110)
    chart.x_ticks = [(chart.x(tick * unit), f"{tick:g} {symbol}") for tick in ticks if tick * unit <= seconds]
    chart.marks = [chart.x(mark) for mark in marks]
    for name, values in series.items():
        chart.lines[name] = "".join(
            f"{'L' if index and values[index - 1] is not None else 'M'}"
            f"{chart.x((index + 0.5) * interval_seconds)} {chart.y(value)}h0"
            for index, value in enumerate(values)
            if value is not None
        )
    return chart


def length_chart(bins: Sequence[int], bin_width: int, size: tuple[int, int]) -> Chart:
    """Bin `i` counts the lengths from `i * bin_width` up to the next bin's."""
    chart = _axes(size, len(bins) * bin_width, max(max(bins), 4), 1, number)
    ticks = _ticks(chart.x_end, 5)
    chart.x_ticks = [(chart.x(tick + 0.5), number(tick)) for tick in ticks if tick < chart.x_end]
    for index, count in enumerate(bins):
        if count:
            first, last = index * bin_width, (index + 1) * bin_width - 1
            left, top = chart.x(first) + 1, min(chart.y(count), chart.y(0) - 1)
            tooltip = f"{first}{f' to {last}' if last > first else ''} tokens: {number(count)}"
            chart.bars.append((left, top, round(chart.x(last + 1) - 1 - left, 1), round(chart.y(0) - top, 1), tooltip))
    return chart


def _axes(size: tuple[int, int], x_end: float, highest: float, unit: float, label: Callable[[float], str]) -> Chart:
    ticks = _ticks((highest or 1) / unit, 4)
    chart = Chart(*size, x_end, ticks[-1] * unit)
    chart.y_ticks = [(chart.y(tick * unit), label(tick)) for tick in ticks]
    return chart


def _ticks(end: float, most_steps: int) -> list[float]:
    """Round values from 0 to the first that reaches `end`."""
    power = 10.0 ** math.floor(math.log10(end / most_steps))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor * most_steps >= end)
    return [step * index for index in range(math.ceil(end / step) + 1)]
