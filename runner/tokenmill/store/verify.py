"""Proof that an output folder holds every row and sample once."""

import numpy as np

from tokenmill.store.folder import OutputFolder
from tokenmill.store.manifest import Manifest, read_manifest
from tokenmill.store.part import DamagedPart, Part, read_part
from tokenmill.store.scan import EVERY_BYTE, PartScan

_RANGES_NAMED = 5
_ROWS_AT_ONCE = 1 << 24


def verify_output(out: OutputFolder) -> tuple[PartScan, list[str]]:
    """Checksum and decode every part, and list the problems."""
    manifest = read_manifest(out)
    scan = manifest.scan(out.parts(), EVERY_BYTE)
    for path in scan.sound:
        try:
            read_part(path, lambda part: _check_samples(part, _samples_per_row(manifest)))
        except DamagedPart as fault:
            scan.faults[path] = f"{fault}. Its checksum is right, so a run would keep it: delete it first"
        except FileNotFoundError:
            scan.faults[path] = "it was removed meanwhile"
    problems = [f"{path} is damaged: {fault}" for path, fault in sorted(scan.faults.items())]
    problems += [f"{path} is not one of the job's parts, but would be read as results" for path in out.strangers()]
    if missing := manifest.num_rows - len(scan.committed):
        problems.append(f"{missing:,} of {manifest.num_rows:,} rows are missing: {_first_gaps(scan)}")
    return scan, problems


def _samples_per_row(manifest: Manifest) -> int | None:
    """None where it varies by row."""
    job, sampling = manifest.job, manifest.job["sampling"]
    if job.get("rollout") or job["input"].get("answer") or not {"n", "beam_width"}.isdisjoint(sampling["columns"]):
        return None
    return int(sampling["n"] or sampling["beam_width"])


def _check_samples(part: Part, samples_per_row: int | None) -> None:
    """Each row's samples must count up from 0, with nothing in between."""
    numbers = np.concatenate([[table["row"].to_numpy(), table["sample"].to_numpy()] for table in part.tables()], axis=1)
    rows, samples = numbers
    starts = np.flatnonzero(np.diff(rows, prepend=-1))
    counts = np.diff(starts, append=len(rows))
    wrong = samples != np.arange(len(rows)) - np.repeat(starts, counts)
    if samples_per_row:
        wrong[starts] |= counts != samples_per_row
    if wrong.any():
        raise DamagedPart(f"row {rows[wrong.argmax()]} does not have each of its samples once")
    if not np.diff(np.sort(rows[starts])).all():
        raise DamagedPart("it holds a row twice")


def _first_gaps(scan: PartScan) -> str:
    committed = scan.committed
    edges: list[int] = []
    for start in range(0, committed.capacity, _ROWS_AT_ONCE):
        missing = committed.missing(start, min(start + _ROWS_AT_ONCE, committed.capacity))
        edges += (start + np.flatnonzero(np.diff(missing, prepend=len(edges) % 2 == 1)))[: 4 * _RANGES_NAMED].tolist()
        if len(edges) > 2 * _RANGES_NAMED:
            break
    gaps = list(zip(edges[::2], [*edges[1::2], committed.capacity], strict=False))
    named = [str(first) if stop == first + 1 else f"{first}-{stop - 1}" for first, stop in gaps[:_RANGES_NAMED]]
    return ", ".join(named) + (" and more" if len(gaps) > _RANGES_NAMED else "")
