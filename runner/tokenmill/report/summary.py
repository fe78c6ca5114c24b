"""The text that ends a run."""

from tokenmill.report.examples import pick_examples
from tokenmill.report.findings import about_results
from tokenmill.report.format import counted, duration, number, printable, size
from tokenmill.stats.schema import Stats
from tokenmill.store.folder import OutputFolder
from tokenmill.store.manifest import read_manifest

_NUM_EXAMPLES = 3
_WIDTH = 200


def summarize(out: OutputFolder, stats: Stats) -> str:
    """Plain text, not markup."""
    lines = []
    for example in [] if stats["random_weights"] else pick_examples(out, read_manifest(out), _NUM_EXAMPLES):
        lines.append(f"Row {example.row}" + (f": {_one_line(example.prompt)}" if example.prompt else ""))
        lines += [f"  -> {_one_line(example.answer)}", ""]
    reused = f" ({number(stats['reused_tokens'])} reused)" if stats["reused_tokens"] else ""
    rate = stats["prompt_tokens_per_second"] if stats["scoring"] else stats["output_tokens_per_second"]
    made = "scored" if stats["scoring"] and stats["output_tokens"] else "out"
    figures = {
        "Rows": f"{number(stats['rows'])} of {number(stats['total_rows'])}, {counted(stats['error_rows'], 'error')}",
        "Tokens": f"{number(stats['prompt_tokens'])} in{reused}, {number(stats['output_tokens'])} {made}",
        "Speed": rate and f"{number(rate)} {'prompt' if stats['scoring'] else 'output'} tokens/s",
        "Time": _time_taken(stats),
        "Results": f"{out.data} ({counted(stats['parts'], 'part')}, {size(stats['data_bytes'])})",
        "Report": out.report,
    }
    lines += [f"{name:<8} {text}" for name, text in figures.items() if text]
    if notes := list(about_results(stats)):
        lines += ["", *(printable(note, 2 * _WIDTH) for note in notes)]
    return "\n".join(lines)


def _one_line(text: str) -> str:
    return printable(" ".join(text.split()), _WIDTH)


def _time_taken(stats: Stats) -> str:
    details = (
        f"{duration(stats['startup_seconds'])} of it start-up" if stats["startup_seconds"] else None,
        counted(len(stats["attempts"]), "attempt") if len(stats["attempts"]) > 1 else None,
        counted(stats["gpu_hours"], "GPU-hour") if stats["gpu_hours"] else None,
    )
    return ", ".join(filter(None, (duration(stats["wall_seconds"]), *details)))
