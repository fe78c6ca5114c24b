"""The commands that read an output folder."""

import signal
from typing import Annotated

import typer

from tokenmill.cli.common import OutFolder
from tokenmill.errors import JobFailed

_PROBLEMS_SHOWN = 20


def status(out: OutFolder, as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """Show a job's rows, rate, ETA, errors, replicas and Slurm state."""
    from tokenmill.report.status import format_status, read_status
    from tokenmill.store.folder import OutputFolder

    found = read_status(OutputFolder(out))
    print(found.model_dump_json(indent=2) if as_json else format_status(found))


def verify(out: OutFolder) -> None:
    """Prove that every row and sample is there once, and that every part is whole."""
    from tokenmill.report.format import counted
    from tokenmill.store.folder import OutputFolder
    from tokenmill.store.verify import verify_output

    scan, problems = verify_output(OutputFolder(out))
    if problems:
        lines = [f"{out} has {counted(len(problems), 'problem')}:"]
        lines += [f"  {problem}" for problem in problems[-_PROBLEMS_SHOWN:]]
        if scan.faults:
            lines.append("Run the job again to replace the rows of the damaged parts.")
        elif not scan.is_complete:
            lines.append("Run the job again to get the rest.")
        raise JobFailed("\n".join(lines))
    counts = scan.counts
    dropped = f" and {count:,} dropped" if (count := counts.finish_reasons.get("dropped")) else ""
    print(
        f"Verified: {counted(counts.rows, 'row')} and {counted(counts.samples, 'sample')}, each once, "
        f"in {counted(len(scan.sound), 'part')}; {counted(counts.error_rows, 'error row')}{dropped}."
    )


def export(
    out: OutFolder,
    file: Annotated[
        str,
        typer.Argument(
            metavar="FILE", help="A path or URL: .parquet or .jsonl, or .csv or .npy for token ids.", show_default=False
        ),
    ],
    style: Annotated[
        str | None,
        typer.Option(
            "--as",
            metavar="STYLE",
            help="openai-batch for a batch's output file, or sft for the whole chats and nothing else.",
            show_default=False,
        ),
    ] = None,
    pad_id: Annotated[int, typer.Option(help="What fills a .npy after the end of an answer.")] = -1,
    partial: Annotated[bool, typer.Option("--partial", help="Export what an unfinished job has so far.")] = False,
    dropped: Annotated[bool, typer.Option("--dropped", help="Keep the rows that a rollout dropped.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace FILE if it exists.")] = False,
) -> None:
    """Write the results as one file, in input order."""
    from tokenmill.report.format import counted, size
    from tokenmill.store.destination import Destination
    from tokenmill.store.export import export_results

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the temporary files go
    results = export_results(
        out, file, style=style, pad_id=pad_id, partial=partial, dropped=dropped, overwrite=overwrite
    )
    target = Destination(file)
    if style == "sft":
        left_out = f"{counted(results.cut_off, 'answer')} cut off and {counted(results.error_rows, 'error row')}"
        print(f"Wrote the whole chats to {target.shown}, {size(target.size())}. It leaves out {left_out}.")
        return
    content = f"{counted(results.num_rows - results.left_out, 'row')} ({counted(len(results), 'sample')})"
    print(f"Wrote {content} to {target.shown}, {size(target.size())}.")
    if target.suffix == ".npy":
        print(f"The array is int32 [rows, samples, length], padded on the right with {pad_id}.")
    if results.left_out:
        print(f"It leaves out {counted(results.left_out, 'dropped row')}; --dropped keeps them.")
    if results.error_rows:
        shown_as = {".csv": "empty lines", ".npy": "nothing but padding"}.get(target.suffix, "finish_reason error")
        shown_as = "an error in place of the response" if style else shown_as
        print(f"It includes {counted(results.error_rows, 'error row')}, with {shown_as}.")


def report(out: OutFolder) -> None:
    """Write OUT/report.html from what is committed now."""
    from tokenmill.report.findings import findings
    from tokenmill.report.finish import report_now
    from tokenmill.store.folder import OutputFolder

    folder = OutputFolder(out)
    print(*findings(report_now(folder)), f"Wrote {folder.report}", sep="\n")
