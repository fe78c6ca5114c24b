"""What a search leaves behind: a ranking to read, and a profile to extend."""

import json
import os
from pathlib import Path

from rich.table import Table
from rich.text import Text

from tokenmill.errors import InvalidJob
from tokenmill.job.document import to_yaml
from tokenmill.job.spec import Job
from tokenmill.report.format import UNMEASURED, number, printable
from tokenmill.store.atomic import write_atomically
from tokenmill.tools.bench.workload import Workload, nest
from tokenmill.tools.tune.grid import look_up
from tokenmill.tools.tune.search import Search, Settings

_HEADER = "# Written by `tokenmill tune`"


def describe(settings: Settings) -> str:
    return ", ".join(f"{key}={json.dumps(value)}" for key, value in settings.items()) or "the job's own settings"


def check_replaceable(profile: Path) -> None:
    if os.path.lexists(profile) and not (profile.is_file() and profile.read_bytes().startswith(_HEADER.encode())):
        raise InvalidJob(f"--profile: {profile} exists, and tune did not write it: choose another name")


def write_profile(search: Search, workload: Workload, profile: Path) -> None:
    """It holds every setting that was searched, so it is whole even where the job extends the profile it replaces."""
    winner = search.winner()
    assert winner
    settings = {key: value for key, value in (search.own_values | winner.settings).items() if value is not None}
    header = f"{_HEADER}: {number(winner.rate)} {unit(workload.job)} on {workload.description['requests']:,} rows.\n"
    write_atomically(profile, header + to_yaml(nest(settings)))


def generates(job: Job) -> bool:
    """A job that only scores its prompts has no output tokens to be ranked by."""
    return bool(job.sampling.max_tokens) or "max_tokens" in job.sampling.columns


def unit(job: Job) -> str:
    return "output tokens/s" if generates(job) else "rows/s"


def tabulate(search: Search, job: Job) -> Table:
    table = Table(box=None)
    for heading in (unit(job), "gain", "timings"):
        table.add_column(heading, justify="right")
    table.add_column("settings", overflow="fold")
    for candidate in search.ranking():
        text = describe(candidate.settings)
        if candidate.failure:
            table.add_row("failed", UNMEASURED, UNMEASURED, Text(f"{text}: {printable(candidate.failure, 160)}"))
        else:
            gain = f"{candidate.rate / search.own.rate - 1:+.1%}" if search.own.rate else UNMEASURED
            table.add_row(number(candidate.rate), gain, str(len(candidate.rates)), Text(text))
    return table


def conclusion(search: Search, job: Job, profile: Path) -> str:
    winner = search.winner()
    assert winner
    lines = [
        f"Fastest: {describe(winner.settings)}."
        if winner.settings
        else "Nothing beat the job's own settings by more than noise."
    ]
    if len(winner.rates) < 2:
        lines.append("There was no time to time it again, so this may be noise. The same command goes on from here.")
    lines.append(f"To use the result, put `extends: {profile.resolve()}` in the job.")
    said = job.model_dump(mode="json", exclude_unset=True)
    if overruled := [key for key in winner.settings if look_up(said, key) is not None]:
        lines.append(f"A job's own settings win over what it extends, so remove {', '.join(overruled)} from it.")
    return "\n".join(lines)
