import signal
from typing import Annotated

import typer

from tokenmill.cli.arguments import OutFolder


def export(
    out: OutFolder,
    file: Annotated[
        str,
        typer.Argument(
            metavar="FILE", help="A path or URL: .parquet or .jsonl, or .csv or .npy for token ids.", show_default=False
        ),
    ],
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
    results = export_results(out, file, pad_id=pad_id, partial=partial, dropped=dropped, overwrite=overwrite)
    target = Destination(file)
    content = f"{counted(results.num_rows - results.left_out, 'row')} ({counted(len(results), 'sample')})"
    print(f"Wrote {content} to {target.shown}, {size(target.size())}.")
    if target.suffix == ".npy":
        print(f"The array is int32 [rows, samples, length], padded on the right with {pad_id}.")
    if results.left_out:
        print(f"It leaves out {counted(results.left_out, 'dropped row')}; --dropped keeps them.")
    if results.error_rows:
        shown_as = {".csv": "empty lines", ".npy": "nothing but padding"}.get(target.suffix, "finish_reason error")
        print(f"It includes {counted(results.error_rows, 'error row')}, with {shown_as}.")
