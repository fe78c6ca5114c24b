"""report.html: one page with no scripts, and nothing to fetch."""

import functools
from pathlib import Path
from typing import Literal

import jinja2

from tokenmill.report import format
from tokenmill.report.charts import Chart, length_chart, time_chart
from tokenmill.report.examples import pick_examples
from tokenmill.report.findings import findings
from tokenmill.stats.schema import (
    Stats,
    Timeline,
)
from tokenmill.store.folder import OutputFolder
from tokenmill.store.manifest import Manifest

_NUM_EXAMPLES = 5
_WIDE, _NARROW = (1000, 250), (480, 190)
_MOST_LINES = 64


def render_report(out: OutputFolder, manifest: Manifest, stats: Stats) -> str:
    return _template().render(
        name=out.path.resolve().name,
        stats=stats,
        findings=findings(stats),
        examples=pick_examples(out, manifest, _NUM_EXAMPLES),
        lengths={
            title: length_chart(lengths["bins"], lengths["bin_width"], _NARROW)
            for title, lengths in (
                ("Prompt lengths", stats["prompt_length"]),
                ("Answer lengths", stats["output_length"]),
            )
            if lengths
        },
        throughput=_throughput_chart(stats["timeline"]),
        memory=_memory_charts(stats["timeline"]),
    )


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    for function in (format.number, format.counted, format.percent, format.duration, format.size):
        environment.filters[function.__name__] = function
    return environment.get_template("page.html.jinja")


def _throughput_chart(timeline: Timeline | None) -> Chart | None:
    """Of very many replicas, an even spread from the slowest to the fastest is drawn."""
    if not timeline or not (rates := timeline["generated_tokens_per_second"]):
        return None
    by_speed = sorted(rates, key=lambda replica: sum(rates[replica]))
    drawn = {by_speed[step * (len(rates) - 1) // (_MOST_LINES - 1)] for step in range(_MOST_LINES)}
    series = {f"replica {replica}": values for replica, values in rates.items() if replica in drawn}
    return time_chart(series, timeline["interval_seconds"], timeline["attempt_starts"][1:], _WIDE)


def _memory_charts(timeline: Timeline | None) -> dict[str, Chart | None]:
    def chart(name: Literal["gpu_memory_bytes", "host_memory_bytes"]) -> Chart | None:
        if not timeline or not (peaks := timeline[name]):
            return None
        interval, marks = timeline["interval_seconds"], timeline["attempt_starts"][1:]
        return time_chart({"peak": peaks}, interval, marks, _NARROW, 2**30, lambda tick: f"{tick:g} GiB")

    return {"GPU memory": chart("gpu_memory_bytes"), "Host memory": chart("host_memory_bytes")}
