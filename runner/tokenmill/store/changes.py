"""Whether a job may write to an output folder, and if it may not, what has changed."""

import logging
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tokenmill.errors import InvalidJob
from tokenmill.inputs.files import InputFile
from tokenmill.job.spec import Job
from tokenmill.store.files import THREADS, FileRecord, TrackedFile, pair_up
from tokenmill.store.fingerprint import Fingerprint
from tokenmill.store.folder import OutputFolder
from tokenmill.store.manifest import Manifest, UnknownFormat, find_manifest, read_manifest

log = logging.getLogger(__name__)

_WAY_OUT = "Choose another output.path, or pass --overwrite to delete those results and start again"
_MOVED = "has another number of rows before it"
_CHANGES_NAMED = 8
_ANNOUNCED_BYTES = 1 << 30


def in_recorded_order(out: OutputFolder, files: list[InputFile]) -> list[InputFile]:
    """Files that were added since the folder got its first rows come last, so that every row keeps its number."""
    manifest = find_manifest(out) if out.parts() else None
    known = list(filter(None, pair_up(manifest.input_files, files))) if manifest else []
    paths = {file.path for file in known}
    return known + [file for file in files if file.path not in paths]


def check_output_path(job: Job) -> None:
    """Raise `InvalidJob` for what not even --overwrite gets past."""
    out = OutputFolder(job.output.path)
    _refuse_overlap(out, job.input.path)
    _refuse_foreign_files(out)


def check_output(
    job: Job, fingerprint: Fingerprint, num_rows: int, *, overwrite: bool = False, sees_gpus: bool = True
) -> None:
    """Raise `InvalidJob` unless the job can write to its output folder without harm. Changes nothing."""
    out = OutputFolder(job.output.path)
    manifest = None if overwrite else _manifest_of_results(out)
    check_output_path(job)
    if manifest is None:
        return
    if not sees_gpus and job.engine.dtype == "auto" and manifest.settings.get("engine.dtype") == "float16":
        del manifest.settings["engine.dtype"]  # they may be too old for bfloat16, which only the run can tell
    changes = changed_settings(manifest, fingerprint)
    changes += fingerprint.bounds_since(manifest.bounds, job).refusals(out.parts())
    changes = changes or _changed_files(out, manifest, fingerprint, num_rows)  # which may have to read them
    if (unnamed := len(changes) - _CHANGES_NAMED) > 1:
        changes[_CHANGES_NAMED:] = [f"and {unnamed:,} more changes"]
    if changes:
        listed = "".join(f"  {change}\n" for change in changes)
        raise InvalidJob(f"{out.path} holds the results of a different job:\n{listed}{_WAY_OUT}")


def changed_settings(manifest: Manifest, fingerprint: Fingerprint) -> list[str]:
    old, new = manifest.settings, fingerprint.settings
    changes = [sentence for key, sentence in fingerprint.mends.items() if key not in manifest.mends]
    for name in old | new:
        if name not in new:
            changes.append(f"{name} is gone")
        elif name not in old:
            changes += [] if name in fingerprint.optional else [f"{name} is new"]
        elif old[name] != new[name]:
            changes.append(f"{name} was {old[name]} and is now {new[name]}")
    return changes


def _changed_files(out: OutputFolder, manifest: Manifest, fingerprint: Fingerprint, num_rows: int) -> list[str]:
    """An input file may be added, and may change until a row is committed from it or from one after it."""
    model = {file.name: file for file in fingerprint.model_files}
    pairs = [(record, model.pop(record.name, None)) for record in manifest.model_files]
    changes = [f"{record.name} {change}" for record, change in _compare(pairs)] + [f"{name} is new" for name in model]

    inputs = zip(manifest.input_files, pair_up(manifest.input_files, fingerprint.input_files), strict=True)
    changed = _compare([(record, file) for record, file in inputs if (record.first_row or 0) < manifest.num_rows])
    num_fixed = manifest.scan(out.parts(), check_bytes=0).committed.end() if changed else manifest.num_rows
    changes += [f"input file {each.name} {change}" for each, change in changed if (each.first_row or 0) < num_fixed]
    if not changes and num_rows < num_fixed:
        return [f"input.limit now allows {num_rows:,} rows of the earlier {manifest.num_rows:,}; it may only rise"]
    return [change for change in changes if not change.endswith(_MOVED)] or changes  # all move after a file that grew


def _compare(pairs: list[tuple[FileRecord, TrackedFile | None]]) -> list[tuple[FileRecord, str]]:
    def change(record: FileRecord, file: TrackedFile | None) -> str | None:
        if file is None:
            return "is gone"
        if edit := file.change_since(record):
            return edit
        if {record.is_quoted, file.is_quoted} == {True, False}:
            return (
                f"has quotes that further rows show to {'enclose cells' if file.is_quoted else 'be plain characters'}"
            )
        return _MOVED if file.rows and record.first_row not in (None, file.rows.start) else None

    touched = [file for record, file in pairs if file and not file.digest and record.stamp not in (None, file.stamp)]
    if (num_bytes := sum(file.stamp.size for file in touched)) > _ANNOUNCED_BYTES:
        log.info("reading %.1f GB of files that were copied or touched, to see if they are the same", num_bytes / 1e9)
    with ThreadPoolExecutor(THREADS) as pool:
        changes = pool.map(lambda pair: change(*pair), pairs)
        return [(record, text) for (record, _), text in zip(pairs, changes, strict=True) if text]


def _manifest_of_results(out: OutputFolder) -> Manifest | None:
    """None while there are no results to keep."""
    try:
        manifest = read_manifest(out)
    except UnknownFormat:
        raise  # its results may lie where this release does not look
    except InvalidJob as error:
        if out.parts():
            raise InvalidJob(f"the results in {out.data} cannot be resumed: {error}. {_WAY_OUT}") from None
        return None
    return manifest if out.parts() else None


def _refuse_overlap(out: OutputFolder, input_paths: tuple[str, ...]) -> None:
    """Deeper inside an input folder is fine, because the search for input files leaves the output out."""
    for text in input_paths:
        source = Path(text.removeprefix("file://")).resolve()
        if source == out.path.resolve() or source.is_relative_to(out.data.resolve()):
            raise InvalidJob(
                f"output.path ({out.path}) overlaps input.path ({text}), so prompts and results would be mixed. "
                "Give the output a folder of its own"
            )


def _refuse_foreign_files(out: OutputFolder) -> None:
    for folder in (*reversed(out.path.parents), out.path, out.data):
        if os.path.lexists(folder) and not folder.is_dir():
            raise InvalidJob(f"output.path: {folder} is not a folder")
    in_the_way = [path for path in out.strangers() if path.suffix == ".parquet" or path.is_dir()]
    if not (out.attempt_numbers() or find_manifest(out) or out.parts()):
        in_the_way += filter(os.path.lexists, (out.manifest, out.job_file, out.stats, out.report, out.success))
    if in_the_way:
        raise InvalidJob(
            f"output.path: {in_the_way[0]} was not written by tokenmill, and is in the way of the results. "
            "Move it, or choose another folder (--overwrite removes only what tokenmill wrote)"
        )
