"""What several commands share. Each command imports its own code, so that `--help` and a rank start quickly."""

import logging
from pathlib import Path
from typing import Annotated

import typer

JobFile = Annotated[Path, typer.Argument(metavar="JOB", help="The job's YAML file.", show_default=False)]
OutFolder = Annotated[Path, typer.Argument(metavar="OUT", help="The job's output folder.", show_default=False)]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a setting, as in sampling.max_tokens=64. Repeatable."),
]


def log_to_stderr() -> None:
    logging.basicConfig(format="tokenmill: %(message)s")
    logging.getLogger("tokenmill").setLevel(logging.INFO)
