"""The name of everything in an output folder."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

_PART_NAME = re.compile(r"part-(\d{4,})-(\d{5,})-\d{5,}\.parquet")

CARD_MARK = "<!-- tokenmill rewrites this file for as long as it holds this line. -->"


@dataclass(frozen=True)
class OutputFolder:
    path: Path

    @property
    def data(self) -> Path:
        return self.path / "data"

    @property
    def damaged(self) -> Path:
        return self.path / "damaged"

    @property
    def manifest(self) -> Path:
        return self.path / "manifest.json"

    @property
    def job_file(self) -> Path:
        return self.path / "job.yaml"

    @property
    def stats(self) -> Path:
        return self.path / "stats.json"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def card(self) -> Path:
        return self.path / "README.md"

    @property
    def success(self) -> Path:
        return self.path / "_SUCCESS"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def slurm(self) -> Path:
        return self.path / "slurm"

    @property
    def state(self) -> Path:
        return self.path / ".tokenmill"

    @property
    def attempts(self) -> Path:
        return self.state / "attempts"

    def attempt(self, number: int) -> Path:
        return self.attempts / f"{number:04d}"

    def attempt_numbers(self) -> list[int]:
        return sorted(int(name) for name in _names_in(self.attempts) if name.isdecimal())

    def part(self, attempt: int, rank: int, index: int) -> Path:
        return self.data / f"part-{attempt:04d}-{rank:05d}-{index:05d}.parquet"

    def parts(self) -> list[Path]:
        """Oldest attempt first."""
        return [self.data / name for name in _names_in(self.data) if _PART_NAME.fullmatch(name)]

    def strangers(self) -> list[Path]:
        """What is in data/ without being a part, and would be read as results by other tools."""
        visible = (name for name in _names_in(self.data) if not name.startswith((".", "_")))
        return [self.data / name for name in visible if not _PART_NAME.fullmatch(name)]

    def owns_card(self) -> bool:
        """False where README.md is the user's own, which is left alone."""
        try:
            return CARD_MARK.encode() in self.card.read_bytes()
        except OSError as error:
            return isinstance(error, FileNotFoundError)

    def create(self) -> None:
        for folder in (self.state, self.logs):
            folder.mkdir(parents=True, exist_ok=True)


def author_of(part: Path) -> tuple[int, int]:
    """The attempt and the rank that committed a part."""
    _, attempt, rank, _ = part.name.split("-")
    return int(attempt), int(rank)


def _names_in(folder: Path) -> list[str]:
    return sorted(os.listdir(folder)) if folder.is_dir() else []
