"""The one way to change an output folder: a rename out of, or into, a staging folder.

Staging folders are made when an attempt claims the output and never again. Deleting one therefore fences its owner,
whether it is dead, frozen or on a node that cannot be reached, and needs nothing of the file system but `rename`.
"""

import errno
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tokenmill.errors import JobFailed
from tokenmill.store.atomic import write_atomically
from tokenmill.store.folder import OutputFolder

STAGING = "staging"
COORDINATOR = "coordinator"
_REMOVAL_PASSES = 10


class Fenced(JobFailed):
    """This process was given up, or its attempt superseded. It can change the output no more."""


class DiskFull(JobFailed):
    """The output's file system has no room left."""


@dataclass(frozen=True)
class Staging:
    """The right of one rank, or with no rank of the coordinator, to write during one attempt."""

    out: OutputFolder
    job_id: str
    attempt: int
    rank: int | None = None
    clock_lead: float = 0
    """How far this host's clock is ahead of the coordinator's, in seconds."""

    def now(self) -> float:
        """By the coordinator's clock, so that the times of different hosts can be compared."""
        return time.time() - self.clock_lead

    @property
    def folder(self) -> Path:
        return self.out.attempt(self.attempt) / STAGING / (COORDINATOR if self.rank is None else str(self.rank))

    def write(self, target: Path, text: str, *, durable: bool = True) -> None:
        """Create or replace a small file, whole or not at all."""
        with self.explaining_failure():
            write_atomically(target, text, self.folder / target.name, durable=durable)

    def remove(self, target: Path, keep_as: Path | None = None) -> None:
        staged = self.folder / target.name
        with self.explaining_failure():
            if not os.path.lexists(target):
                return
            target.replace(staged)
            if keep_as:
                keep_as.parent.mkdir(exist_ok=True)
                staged.replace(keep_as)
            else:
                staged.unlink()

    @contextmanager
    def explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if self.folder.is_dir():
                raise explain_write_error(error, self.out.path) from error
            who = f"attempt {self.attempt}" + ("" if self.rank is None else f", rank {self.rank},")
            raise Fenced(f"{who} may no longer write to {self.out.path}: its rows have passed to others") from error


def explain_write_error(error: OSError, where: Path) -> JobFailed:
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return DiskFull(
            f"the disk is full at {where} ({os.strerror(error.errno)}). "
            "Nothing committed is lost: make room, then run the same command again"
        )
    return JobFailed(f"cannot write to {where}: {error}")


def fence(staging_folder: Path) -> None:
    """Once this returns, nothing more is renamed out of the folder or those below it."""
    condemned = staging_folder.with_suffix(".fenced")
    with suppress(FileNotFoundError):
        staging_folder.rename(condemned)
    # The rename stops new work. Only deletion also stops a call under way, or an NFS client that has the path cached.
    for _ in range(_REMOVAL_PASSES):
        shutil.rmtree(condemned, ignore_errors=True)
        if not condemned.exists():
            return
    # NFS keeps a deleted file under such a name for as long as a process on this host holds it open.
    if any(not name.startswith(".nfs") for _, _, names in os.walk(condemned) for name in names):
        raise JobFailed(f"cannot delete {condemned}, so its owner might still commit rows. Check its permissions")
