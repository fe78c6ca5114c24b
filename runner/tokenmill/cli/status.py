from typing import Annotated

import typer

from tokenmill.cli.arguments import OutFolder


def status(out: OutFolder, as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """Show a job's rows, rate, ETA, errors, replicas and Slurm state."""
    from tokenmill.report.status import format_status, read_status
    from tokenmill.store.folder import OutputFolder

    found = read_status(OutputFolder(out))
    print(found.model_dump_json(indent=2) if as_json else format_status(found))
