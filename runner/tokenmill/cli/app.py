"""The `tokenmill` command."""

import importlib
import importlib.util
import sys

import typer

from tokenmill.errors import TokenmillError

app = typer.Typer(
    help="Turn a dataset of prompts into a dataset of completions, on as many GPUs as there are.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.callback()(lambda: None)
for name in ("run", "submit", "check", "status", "verify", "export", "report", "bench", "tune", "doctor"):
    if importlib.util.find_spec(f"tokenmill.cli.{name}"):
        app.command()(getattr(importlib.import_module(f"tokenmill.cli.{name}"), name))


def main() -> None:
    try:
        app(prog_name="tokenmill")
    except TokenmillError as error:
        print(f"tokenmill: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
