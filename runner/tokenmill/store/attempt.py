"""One run on an output folder, from the claim to the last look at the parts."""

import copy
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Literal

import pyarrow.compute as pc
import yaml
from pydantic import BaseModel

from tokenmill.job.document import to_yaml
from tokenmill.job.load import dump_job
from tokenmill.job.spec import Job
from tokenmill.store.claim import OWNER_FILE, Claim
from tokenmill.store.fingerprint import Fingerprint
from tokenmill.store.folder import OutputFolder
from tokenmill.store.manifest import Manifest, check_output, find_manifest
from tokenmill.store.part import DamagedPart, Draft, open_part, stamp_part
from tokenmill.store.progress import Progress, progress_file
from tokenmill.store.redact import redact, redact_job
from tokenmill.store.rows import RowSet
from tokenmill.store.scan import PartScan
from tokenmill.store.staging import Staging, fence, sync_folder

log = logging.getLogger(__name__)

RECORD_FILE = "attempt.json"
Outcome = Literal["complete", "stopped", "failed"]


class AttemptRecord(BaseModel):
    """An attempt that was killed has no end, and one that found nothing to do has no record."""

    started_at: float
    ended_at: float | None = None
    outcome: Outcome | None = None
    failure: str | None = None


class Attempt:
    """Made by `begin_attempt`. `committed` and `error_rows` are as of the last scan."""

    committed: RowSet
    error_rows: int

    def __init__(self, out: OutputFolder, manifest: Manifest, number: int, num_ranks: int) -> None:
        self.out, self.manifest, self.number = out, manifest, number
        self._num_ranks = num_ranks
        self._job_digest = manifest.job_digest
        self._record: AttemptRecord | None = None
        self._inherited = manifest.scan([])

    def staging(self, rank: int | None = None) -> Staging:
        return Staging(self.out, self._job_digest, self.number, rank)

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
        self.committed, self.error_rows = scan.committed, scan.tally.error_rows
        return scan

    def end(self, failure: str | None = None) -> PartScan:
        """Fence every rank, and see what the parts hold now."""
        for rank in range(self._num_ranks):
            self.fence(rank)
        scan = self.scan()
        if self._record:
            outcome = "complete" if scan.is_complete else "failed" if failure else "stopped"
            ending = {"ended_at": time.time(), "outcome": outcome, "failure": redact(failure)}
            self._save(self._record.model_copy(update=ending))
        return scan

    def _clear(self) -> None:
        """The old manifest stays to the last, so a crash on the way leaves the old job with fewer rows."""
        self._withdraw_conclusions()
        records = [path for path in self.out.attempts.glob("*/*.json") if path.name != OWNER_FILE]
        for path in (*self.out.parts(), *self.out.damaged.glob("part-*.parquet.damaged"), *records):
            self.staging().remove(path)

    def _resume(self, started_at: float, retry_errors: bool) -> None:
        scan = self.manifest.scan(self.out.parts())
        retried = scan.with_error_rows if retry_errors else []
        if retried or not scan.is_complete:
            self._withdraw_conclusions()
            self._set_aside(scan.faults)
            self._save(AttemptRecord(started_at=started_at))
        for part, stamp in scan.touched.items():
            stamp_part(part, stamp)
        if retried:
            log.info("retrying %s error rows", f"{scan.tally.error_rows:,}")
            for part in retried:
                self._drop_error_rows(part)
        if retried or scan.touched:
            scan = self.manifest.scan(self.out.parts(), check_bytes=0)
        self._inherited = scan
        self.committed, self.error_rows = copy.deepcopy(scan.committed), scan.tally.error_rows

    def _describe(self, job: Job) -> None:
        with self.staging().explaining_failure():
            self.out.data.mkdir(exist_ok=True)
        self.staging().write(self.out.manifest, self.manifest.model_dump_json(indent=2) + "\n")
        self.staging().write(self.out.job_file, to_yaml(redact_job(yaml.safe_load(dump_job(job)))))

    def _save(self, record: AttemptRecord) -> None:
        self._record = record
        self.staging().write(self.out.attempt(self.number) / RECORD_FILE, record.model_dump_json())

    def _withdraw_conclusions(self) -> None:
        """They go before the parts change, so that they are true whenever they are there."""
        for path in (self.out.success, self.out.stats, self.out.report):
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

    def _drop_error_rows(self, path: Path) -> None:
        staging = self.staging()
        try:
            with staging.explaining_failure(), open_part(path) as part:
                part.check()
                if part.footer.tally.error_rows < part.footer.tally.rows:
                    draft = Draft(staging, path, part.schema)
                    for table in part.tables():
                        draft.write(table.filter(pc.not_equal(table["finish_reason"], "error")))
                    draft.commit(part.footer.measures, part.footer.committed_at)
                    return
            staging.remove(path)
        except DamagedPart as fault:
            self._set_aside({path: str(fault)})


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
        if overwrite or (earlier and earlier.fingerprint != fingerprint):
            earlier = None
        manifest = Manifest(
            began_at=earlier.began_at if earlier else datetime.fromtimestamp(started_at).astimezone(),
            num_rows=num_rows,
            job=redact_job(job.model_dump(mode="json")),
            tokenizer_folder=tokenizer_folder,
            fingerprint=fingerprint,
        )
        attempt = Attempt(out, manifest, claim.number, num_ranks)
        if overwrite or not (earlier or out.parts()):
            attempt._clear()
        attempt._resume(started_at, retry_errors)
        attempt._describe(job)
        yield attempt
    finally:
        claim.release()
