"""One run on an output folder, from the claim to the last look at the parts."""

import copy
import logging
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Literal

import yaml
from pydantic import BaseModel

from tokenmill.job.document import to_yaml
from tokenmill.job.load import dump_job
from tokenmill.job.spec import Job
from tokenmill.store.atomic import sync_folder
from tokenmill.store.bounds import BoundsChange
from tokenmill.store.changes import changed_settings, check_output
from tokenmill.store.claim import OWNER_FILE, Claim
from tokenmill.store.files import pair_up
from tokenmill.store.fingerprint import Fingerprint
from tokenmill.store.folder import OutputFolder
from tokenmill.store.manifest import Manifest, find_manifest
from tokenmill.store.mends import MENDS
from tokenmill.store.part import stamp_part
from tokenmill.store.progress import Progress, progress_file
from tokenmill.store.redact import redact, redact_job
from tokenmill.store.redo import drop_rows, rows_to_redo
from tokenmill.store.rows import RowSet
from tokenmill.store.scan import PartScan
from tokenmill.store.staging import Staging, fence
from tokenmill.store.watch import FileWatch

log = logging.getLogger(__name__)

RECORD_FILE = "attempt.json"
_LAST_DIGESTS_SECONDS = 5.0
Ending = Literal["complete", "stopped", "failed"]


class AttemptRecord(BaseModel):
    """An attempt that was killed has no end, and one that found nothing to do has no record."""

    started_at: float
    ended_at: float | None = None
    outcome: Ending | None = None
    failure: str | None = None


class Attempt:
    """Made by `begin_attempt`. `committed` and `error_rows` are as of the last scan."""

    committed: RowSet
    error_rows: int

    def __init__(
        self, out: OutputFolder, manifest: Manifest, fingerprint: Fingerprint, number: int, num_ranks: int
    ) -> None:
        self.out, self.manifest, self.number = out, manifest, number
        self.files = FileWatch(fingerprint.files, self._save_manifest)
        self._fingerprint, self._num_ranks = fingerprint, num_ranks
        self._record: AttemptRecord | None = None
        self._inherited = manifest.scan([])

    def staging(self, rank: int | None = None) -> Staging:
        return Staging(self.out, self.manifest.job_id, self.number, rank)

    def publish(self, progress: Progress) -> None:
        self.staging().write(progress_file(self.out, self.number), progress.model_dump_json(), durable=False)

    def fence(self, rank: int) -> None:
        """From now on the rank commits nothing, so a scan finds all that it ever will."""
        fence(self.staging(rank).folder)

    def scan(self) -> PartScan:
        """Bring `committed` and `error_rows` up to date. Only the parts of this attempt are read, as a rule."""
        scan = copy.deepcopy(self._inherited) if self._inherited.is_current() else self.manifest.scan([])
        scan.read([part for part in self.out.parts() if part not in scan.sound])
        self._set_aside(scan.faults)
        self.committed, self.error_rows = scan.committed, scan.counts.error_rows
        return scan

    def end(self, failure: str | None = None) -> PartScan:
        """Fence every rank, and see what the parts hold now."""
        for rank in range(self._num_ranks):
            self.fence(rank)
        scan = self.scan()
        self.files.close(_LAST_DIGESTS_SECONDS if scan.is_complete else 0)
        if self._record:
            outcome = "complete" if scan.is_complete and not self.files.change else "failed" if failure else "stopped"
            ending = {"ended_at": time.time(), "outcome": outcome, "failure": redact(failure)}
            self._save(self._record.model_copy(update=ending))
        return scan

    def _clear(self) -> None:
        """The old manifest stays to the last, so a crash on the way leaves the old job with fewer rows."""
        self._withdraw_conclusions()
        records = [path for path in self.out.attempts.glob("*/*.json") if path.name != OWNER_FILE]
        for path in (*self.out.parts(), *self.out.damaged.glob("part-*.parquet.damaged"), *records):
            self.staging().remove(path)

    def _resume(self, started_at: float, change: BoundsChange, retry_errors: bool) -> None:
        """Rows are taken out while the old manifest stands, so a crash on the way leaves the old job with fewer."""
        scan = self.manifest.scan(self.out.parts())
        redone = rows_to_redo(scan, change, retry_errors)
        if redone or not scan.is_complete:
            self._withdraw_conclusions()
            self._set_aside(scan.faults)
            self._save(AttemptRecord(started_at=started_at))
        for part, stamp in scan.touched.items():
            stamp_part(part, stamp)
        self._set_aside(drop_rows(self.staging(), redone, change))
        if redone or scan.touched:
            scan = self.manifest.scan(self.out.parts(), check_bytes=0)
        self._inherited = scan
        self.committed, self.error_rows = copy.deepcopy(scan.committed), scan.counts.error_rows

    def _describe(self, job: Job) -> None:
        with self.staging().explaining_failure():
            self.out.data.mkdir(exist_ok=True)
        self._save_manifest()
        self.staging().write(self.out.job_file, to_yaml(redact_job(yaml.safe_load(dump_job(job)))))

    def _save_manifest(self) -> None:
        self.manifest.model_files = [file.record() for file in self._fingerprint.model_files]
        self.manifest.input_files = [file.record() for file in self._fingerprint.input_files]
        self.staging().write(self.out.manifest, self.manifest.model_dump_json(indent=2) + "\n")

    def _save(self, record: AttemptRecord) -> None:
        self._record = record
        self.staging().write(self.out.attempt(self.number) / RECORD_FILE, record.model_dump_json())

    def _withdraw_conclusions(self) -> None:
        """They go before the parts change, so that they are true whenever they are there."""
        for path in (self.out.success, self.out.stats, self.out.report, *[self.out.card] * self.out.owns_card()):
            self.staging().remove(path)
        with self.staging().explaining_failure():
            sync_folder(self.out.path)

    def _set_aside(self, faults: dict[Path, str]) -> None:
        if faults:
            self._withdraw_conclusions()
        while faults:
            part, fault = faults.popitem()
            log.warning("%s is damaged: %s. It moves to %s, and its rows run again", part.name, fault, self.out.damaged)
            self.staging().remove(part, keep_as=self.out.damaged / f"{part.name}.damaged")


@contextmanager
def begin_attempt(
    job: Job,
    fingerprint: Fingerprint,
    num_rows: int,
    num_ranks: int,
    *,
    overwrite: bool = False,
    retry_errors: bool = False,
    started_at: float | None = None,
    tokenizer_folder: Path | None = None,
) -> Iterator[Attempt]:
    """Claim the job's output folder, fence earlier attempts, and find the rows that are done."""
    started_at = started_at or time.time()
    out = OutputFolder(job.output.path)
    check_output(job, fingerprint, num_rows, overwrite=overwrite)  # a refused job must not fence anyone
    claim = Claim(out, num_ranks)
    try:
        check_output(job, fingerprint, num_rows, overwrite=overwrite)  # only now does the folder hold still
        earlier = find_manifest(out)
        if earlier:
            _adopt_digests(fingerprint, earlier)
        if overwrite or (earlier and not (out.parts() or _is_same_job(earlier, fingerprint, num_rows))):
            earlier = None
        manifest = Manifest(
            job_id=earlier.job_id if earlier else uuid.uuid4().hex,
            began_at=earlier.began_at if earlier else datetime.fromtimestamp(started_at).astimezone(),
            num_rows=num_rows,
            job=redact_job(job.model_dump(mode="json")),
            tokenizer_folder=tokenizer_folder,
            settings=fingerprint.settings,
            mends=list(MENDS | fingerprint.mends),  # all, as a file that is added later may need one
            bounds=fingerprint.bounds,
            model_files=[],
            input_files=[],
        )
        attempt = Attempt(out, manifest, fingerprint, claim.number, num_ranks)
        if earlier:
            _announce_new_files(fingerprint, earlier)
        else:
            attempt._clear()
        attempt._resume(started_at, fingerprint.bounds_since((earlier or manifest).bounds, job), retry_errors)
        attempt._describe(job)
        with attempt.files:
            yield attempt
    finally:
        claim.release()


def _adopt_digests(fingerprint: Fingerprint, earlier: Manifest) -> None:
    """Even a job that starts again need not read the same files again."""
    records = {record.path: record for record in earlier.model_files + earlier.input_files}
    for file in fingerprint.files:
        if file.path in records:
            file.adopt_digest(records[file.path])


def _is_same_job(earlier: Manifest, fingerprint: Fingerprint, num_rows: int) -> bool:
    """Whether attempts that committed nothing are still part of the job's history."""
    return (earlier.num_rows, earlier.bounds) == (num_rows, fingerprint.bounds) and not changed_settings(
        earlier, fingerprint
    )


def _announce_new_files(fingerprint: Fingerprint, earlier: Manifest) -> None:
    known = {file.path for file in pair_up(earlier.input_files, fingerprint.input_files) if file}
    if new := [file for file in fingerprint.input_files if file.rows and file.path not in known]:
        names = new[0].name + (f" and {len(new) - 1:,} more" if len(new) > 1 else "")
        log.info(
            "rows to append: %s, from the new input in %s", f"{sum(len(file.rows or ()) for file in new):,}", names
        )
