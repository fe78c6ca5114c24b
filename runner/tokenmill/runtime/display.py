"""What the user sees while a job runs: a bar on a terminal, and otherwise a plain line now and then."""

import contextlib
import logging
import os
import sys
import time
from itertools import takewhile

import psutil

from tokenmill.report.format import counted, duration, number
from tokenmill.store.progress import Progress

_LAUNCHERS = ("mpiexec", "mpirun", "orterun", "prterun", "hydra_pmi_proxy")
_FIRST_LINE_SECONDS, _LONGEST_PAUSE_SECONDS = 2.0, 60.0
_MOST_CELLS, _FEWEST_CELLS = 30, 5
_ERASE_LINE = "\r\x1b[K"


class Display(logging.Handler):
    """Also shows the log, above the bar. It never hides the cursor, which a killed job could not bring back."""

    def __init__(self, *, quiet: bool) -> None:
        super().__init__(logging.WARNING if quiet else logging.INFO)
        self._quiet = quiet
        self._terminal = _find_terminal()
        self._bar = ""
        self._pause = _FIRST_LINE_SECONDS
        self._next_line_at = time.monotonic() + self._pause

    def emit(self, record: logging.LogRecord) -> None:
        text = "".join(char if char.isprintable() or char == "\n" else " " for char in self.format(record))
        self._print(f"tokenmill: {text}")

    def show(self, progress: Progress, total_rows: int) -> None:
        if self._quiet:
            return
        if self._terminal is not None:
            self._draw(_bar(progress, total_rows, self._columns()))
        elif time.monotonic() >= self._next_line_at:
            self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
            self._next_line_at = time.monotonic() + self._pause
            self._print(describe(progress, total_rows))

    def erase_bar(self) -> None:
        self._draw("")

    def _columns(self) -> int:
        assert self._terminal is not None
        with contextlib.suppress(OSError):
            return os.get_terminal_size(self._terminal).columns or 80
        return 80

    def _draw(self, bar: str) -> None:
        if bar != self._bar:
            self._bar = bar
            _write(_ERASE_LINE + bar)

    def _print(self, line: str) -> None:
        stamp = time.strftime("%F %T ") if self._terminal is None else ""
        _write(f"{_ERASE_LINE if self._bar else ''}{stamp}{line}\n{self._bar}")


def describe(progress: Progress, total_rows: int) -> str:
    starting = sum(replica.state in ("loading", "restarting") for replica in progress.replicas)
    prefill = progress.prompt_tokens_per_second and f"{number(progress.prompt_tokens_per_second)} prompt tokens/s"
    eta = "ETA" if any(replica.rows for replica in progress.replicas) else "ETA up to"
    facts = (
        f"{100 * progress.rows // total_rows}%",
        f"{progress.rows:,}/{total_rows:,} rows",
        f"{number(progress.output_tokens_per_second)} tokens/s" if progress.output_tokens_per_second else prefill,
        progress.eta_seconds and f"{eta} {duration(max(1, round(progress.eta_seconds)))}",
        progress.error_rows and counted(progress.error_rows, "error"),
        starting and f"loading {counted(starting, 'engine')}",
    )
    return "  ".join(str(fact) for fact in facts if fact)


def _bar(progress: Progress, total_rows: int, columns: int) -> str:
    cells = max(_FEWEST_CELLS, min(_MOST_CELLS, columns - 72))
    filled = cells * progress.rows // total_rows
    full, empty = "█░" if sys.stderr.encoding.lower().startswith("utf") else "#-"
    return f"{full * filled}{empty * (cells - filled)} {describe(progress, total_rows)}"[: columns - 1]


def _write(text: str) -> None:
    with contextlib.suppress(OSError):  # a closed terminal or a full log must not end a job
        sys.stderr.write(text)
        sys.stderr.flush()


def _find_terminal() -> int | None:
    """A descriptor of the terminal on which our standard error ends up, also by way of an MPI launcher's pipes."""
    if os.environ.get("TERM") == "dumb":
        return None
    with contextlib.suppress(OSError, psutil.Error):
        launchers = list(takewhile(lambda parent: parent.name().startswith(_LAUNCHERS), psutil.Process().parents()))
        if launchers and (path := os.readlink(f"/proc/{launchers[-1].pid}/fd/2")).startswith(("/dev/pts/", "/dev/tty")):
            return os.open(path, os.O_WRONLY | os.O_NOCTTY)
    return 2 if os.isatty(2) else None
