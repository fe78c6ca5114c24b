"""The `tokenmill` command."""

import io
import sys
from typing import Annotated

import typer

from tokenmill import __version__
from tokenmill.cli.jobs import build, check, run, submit
from tokenmill.cli.results import export, report, status, verify
from tokenmill.cli.tools import bench, doctor, tune
from tokenmill.errors import TokenmillError

app = typer.Typer(
    help="Turn a dataset of prompts into a dataset of completions, on as many GPUs as there are.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (run, submit, check, status, verify, export, report, bench, tune, build, doctor):
    app.command()(command)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"tokenmill {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_show_version)] = False,
) -> None:
    pass


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # prompts hold characters that a locale may lack
    try:
        app(prog_name="tokenmill")
    except TokenmillError as error:
        print(f"tokenmill: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
