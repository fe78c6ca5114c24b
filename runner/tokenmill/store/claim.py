"""Who holds an output folder, and when the next attempt may take it over.

A wrong verdict here costs work but no rows, because an attempt fences all those before it.
"""

import errno
import logging
import os
import shutil
import socket
import tempfile
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
from pydantic import BaseModel, ValidationError

from tokenmill.errors import InvalidJob
from tokenmill.store.folder import OutputFolder, author_of
from tokenmill.store.staging import COORDINATOR, STAGING, explain_write_error, fence

log = logging.getLogger(__name__)

LEASE_SECONDS = 60.0
SUBMISSION_VARIABLE = "TOKENMILL_SUBMISSION"
OWNER_FILE = "owner.json"
_RENEWAL_SECONDS = 1.0
_DYING_SECONDS = 0.5
_LEASE = Path(STAGING, "lease")


class OutputBusy(InvalidJob):
    """Another run is writing to the output folder."""


class Owner(BaseModel):
    """The coordinator of an attempt."""

    host: str
    pid_namespace: int | None
    pid: int
    born_at: float
    slurm_job_id: str | None
    slurm_restarts: int
    submission: str | None

    @classmethod
    def this_process(cls) -> "Owner":
        namespace = Path("/proc/self/ns/pid")
        return cls(
            host=socket.gethostname(),
            pid_namespace=namespace.stat().st_ino if namespace.exists() else None,
            pid=os.getpid(),
            born_at=psutil.Process().create_time(),
            slurm_job_id=os.environ.get("SLURM_JOB_ID"),
            slurm_restarts=int(os.environ.get("SLURM_RESTART_COUNT", 0)),
            submission=os.environ.get(SUBMISSION_VARIABLE),
        )

    def is_alive(self) -> bool | None:
        """None if its processes cannot be seen from here."""
        here = Owner.this_process()
        if (self.host, self.pid_namespace) != (here.host, here.pid_namespace):
            return None
        try:
            process = psutil.Process(self.pid)
            # Setting the clock moves a process's birth a little. A reused pid moves it far.
            return process.status() != psutil.STATUS_ZOMBIE and abs(process.create_time() - self.born_at) < 5
        except psutil.Error:
            return False

    def succeeds(self, earlier: "Owner") -> bool:
        same_submission = self.submission is not None and self.submission == earlier.submission
        same_slurm_job = self.slurm_job_id is not None and self.slurm_job_id == earlier.slurm_job_id
        if same_slurm_job and self.slurm_restarts != earlier.slurm_restarts:
            return self.slurm_restarts > earlier.slurm_restarts
        return same_submission

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host}" + (f", Slurm job {self.slurm_job_id}" if self.slurm_job_id else "")


class Claim:
    """The hold on an output folder, from construction to `release`. Earlier attempts are fenced."""

    def __init__(self, out: OutputFolder, num_ranks: int) -> None:
        self._out = out
        # The attempt's folder appears by one rename, complete with its owner and all its staging folders.
        draft = out.attempts / f"draft-{uuid.uuid4().hex}"
        try:
            for name in (COORDINATOR, *range(num_ranks)):
                (draft / STAGING / str(name)).mkdir(parents=True)
            (draft / OWNER_FILE).write_text(Owner.this_process().model_dump_json())
            self.number = _take_next_number(out, draft)
        except OSError as error:
            raise explain_write_error(error, out.path) from error
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        self._released = threading.Event()
        threading.Thread(target=self._renew, name="lease", daemon=True).start()
        for earlier in out.attempt_numbers():
            if earlier < self.number:
                fence(out.attempt(earlier) / STAGING)
        for abandoned in out.attempts.glob("draft-*"):
            with suppress(OSError):
                if folder_time(out) - abandoned.stat().st_mtime > 2 * LEASE_SECONDS:
                    shutil.rmtree(abandoned)

    def release(self) -> None:
        self._released.set()
        fence(self._out.attempt(self.number) / STAGING)

    def _renew(self) -> None:
        while not self._released.wait(_RENEWAL_SECONDS):
            with suppress(OSError):
                os.utime(self._out.attempt(self.number) / _LEASE)


def read_owner(out: OutputFolder, attempt: int) -> Owner | None:
    """None where a crash of the machine lost the file."""
    try:
        return Owner.model_validate_json((out.attempt(attempt) / OWNER_FILE).read_bytes())
    except (FileNotFoundError, ValidationError):
        return None


def folder_time(out: OutputFolder) -> float:
    """Now, by the file system's clock. It dates the leases, and this host's own may be far from it."""
    with suppress(OSError), tempfile.TemporaryFile(dir=out.attempts) as probe:
        return os.fstat(probe.fileno()).st_mtime
    # Who may not write here can still read the time from a lease that is being renewed.
    newest = out.attempt(max(out.attempt_numbers(), default=0))
    first, deadline = _renewed_at(newest), time.monotonic() + 3 * _RENEWAL_SECONDS
    while first and abs(time.time() - first) > 3 * _RENEWAL_SECONDS and time.monotonic() < deadline:
        time.sleep(0.1)
        if (latest := _renewed_at(newest)) and latest != first:
            return latest
    return time.time()


def live_owner(out: OutputFolder) -> Owner | None:
    """The owner of the newest attempt, unless it has ended, has died or has let its lease expire."""
    newest = max(out.attempt_numbers(), default=0)
    owner, renewed_at = read_owner(out, newest), _renewed_at(out.attempt(newest))
    if owner is None or renewed_at is None or owner.is_alive() is False:
        return None
    return owner if folder_time(out) - renewed_at <= LEASE_SECONDS else None


def _take_next_number(out: OutputFolder, draft: Path) -> int:
    while True:
        # Parts count too, as they may have been copied here without the record of their attempts.
        newest = max([0, *out.attempt_numbers(), *(author_of(part)[0] for part in out.parts()[-1:])])
        _outwait_owner(out, newest, draft)
        try:
            draft.rename(out.attempt(newest + 1))
            return newest + 1
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise


def _outwait_owner(out: OutputFolder, attempt: int, draft: Path) -> None:
    began, first_renewal = time.monotonic(), _renewed_at(out.attempt(attempt))
    announced = False
    while True:
        (draft / _LEASE).touch()
        owner = live_owner(out)
        if owner is None or Owner.this_process().succeeds(owner):
            return
        shows_life = owner.is_alive() or _renewed_at(out.attempt(attempt)) not in (first_renewal, None)
        waited = time.monotonic() - began
        if shows_life and waited > _DYING_SECONDS:
            raise OutputBusy(
                f"{out.path} is in use: another run ({owner}) is writing to it. "
                "Wait for it, stop it, or choose another output.path"
            )
        if waited > 3 * _RENEWAL_SECONDS and not announced:
            log.warning("%s is held by %s, which is silent: waiting up to %.0f s", out.path, owner, LEASE_SECONDS)
            announced = True
        time.sleep(0.1)


def _renewed_at(attempt_folder: Path) -> float | None:
    try:
        # Opening the file makes an NFS client ask the server, where `stat` would trust its cache.
        with (attempt_folder / _LEASE).open("rb") as lease:
            return os.fstat(lease.fileno()).st_mtime
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ESTALE):  # it is never replaced, only deleted
            return None
        raise
