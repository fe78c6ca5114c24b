"""Takes rows out of the parts, so that they run again."""

import logging
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.store.bounds import BoundsChange
from tokenmill.store.part import Cuts, DamagedPart, Draft, Part, open_part
from tokenmill.store.rows import NO_ROWS, Rows, rows_in
from tokenmill.store.scan import PartScan, ahead
from tokenmill.store.staging import Staging

log = logging.getLogger(__name__)


def rows_to_redo(scan: PartScan, change: BoundsChange, retry_errors: bool) -> dict[Path, Rows]:
    """By part. The log says how many and why."""
    with_errors = set(scan.with_error_rows if retry_errors else ())

    def look_at(path: Path) -> tuple[Rows, Rows]:
        try:
            with open_part(path) as part:
                affected = change.affected_rows(part) if change.changes else NO_ROWS
                return affected, _error_rows(part) if path in with_errors else NO_ROWS
        except DamagedPart:
            return NO_ROWS, np.zeros(1, np.int64)  # any row, so that `drop_rows` finds the damage

    redone, num_affected = {}, 0
    for path, look in ahead(look_at, list(scan.sound if change.changes else with_errors)):
        affected, errors = look.result()
        num_affected += len(affected)
        if len(rows := np.union1d(affected, errors)):
            redone[path] = rows
    if with_errors:
        log.info("retrying %s error rows", f"{scan.counts.error_rows:,}")
    if num_affected:
        why = "; ".join(change.changes.values())
        log.info("running %s of the %s finished rows again, as %s", f"{num_affected:,}", f"{scan.counts.rows:,}", why)
    return redone


def drop_rows(staging: Staging, rows: dict[Path, Rows], change: BoundsChange) -> dict[Path, str]:
    """Returns what is wrong with the parts that turn out to be damaged."""

    def drop_from(path: Path) -> None:
        with staging.explaining_failure(), open_part(path) as part:
            part.check()
            if len(rows[path]) < part.footer.counts.rows:
                _rewrite(staging, part, rows[path], np.setdiff1d(change.truncated_rows(part), rows[path]))
                return
        staging.remove(path)

    faults = {}
    for path, dropping in ahead(drop_from, list(rows)):
        try:
            dropping.result()
        except DamagedPart as fault:
            faults[path] = str(fault)
    return faults


def _rewrite(staging: Staging, part: Part, without: Rows, truncated: Rows) -> None:
    draft, footer = Draft(staging, part.path, part.schema), part.footer
    for table in part.tables():
        draft.write(table.filter(~np.isin(table["row"].to_numpy(), without)))
    metrics = footer.metrics.model_copy(update={"truncated_rows": min(footer.metrics.truncated_rows, len(truncated))})
    draft.commit(metrics, Cuts(truncated_rows=truncated.tolist(), loaded=footer.cuts.loaded), footer.committed_at)


def _error_rows(part: Part) -> Rows:
    lines = pa.concat_tables(part.tables(["row", "sample", "finish_reason"]))
    return rows_in(lines.filter(pc.equal(lines["finish_reason"], "error")))
