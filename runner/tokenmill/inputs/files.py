"""Finds the files that `input.path` names, here or behind a URL."""

import fnmatch
import json
import logging
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import TypeAlias
from urllib.parse import unquote

import pyarrow as pa
from pyarrow import fs

from tokenmill.errors import InvalidJob, StorageUnreachable
from tokenmill.inputs.remote import COMPRESSIONS, RemoteFiles, connect, is_remote
from tokenmill.inputs.stamps import Stamp
from tokenmill.job.diagnostics import did_you_mean
from tokenmill.job.io import Format, is_url
from tokenmill.job.spec import Job

log = logging.getLogger(__name__)

FORMATS: dict[str, Format] = {
    **dict.fromkeys((".parquet", ".parq", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".txt": "txt",
    ".npy": "npy",
}
FIRST_CONTACT_SECONDS = 15.0

Files: TypeAlias = "fs.FileSystem | RemoteFiles"


@dataclass(frozen=True)
class InputFile:
    filesystem: Files
    path: str
    shown: str
    """The path or URL, for messages."""
    name: str
    """The path from the folder that holds the whole input, so a copy of the input has the same names."""
    format: Format
    partitions: dict[str, str | None]
    """What Hive's `key=value` folders say of every row."""

    def stamp(self) -> Stamp:
        return self.filesystem.stamp(self.path) if isinstance(self.filesystem, RemoteFiles) else Stamp.of(self.path)

    def open(self) -> pa.NativeFile:
        return self.filesystem.open_input_file(self.path)

    def open_stream(self) -> pa.NativeFile:
        """From start to end, decompressed as the name says."""
        return self.filesystem.open_input_stream(self.path)


def find_files(job: Job) -> list[InputFile]:
    """Sorted by path. Empty files are left out."""
    found: dict[str, tuple[Files, str, str, Format]] = {}
    for location in job.input.path:
        try:
            filesystem, path, (root, formats) = _look_up(location, job)
        except (OSError, ValueError, ImportError) as error:
            raise InvalidJob(f"input.path: cannot read {location}: {error}") from None
        if not formats:
            raise InvalidJob(f"input.path: {location} holds no data in any of {', '.join(FORMATS)}")
        scheme = f"{location.partition('://')[0]}://" if is_url(location) and not is_url(path) else ""
        found |= {scheme + file: (filesystem, file, root, kind) for file, kind in formats.items()}
    top = posixpath.commonpath([f"/{root}" for _, _, root, _ in found.values()])
    return [
        InputFile(filesystem, path, shown, posixpath.relpath(f"/{path}", top), kind, _partitions(f"/{path}", top))
        for shown, (filesystem, path, _, kind) in sorted(found.items())
    ]


def _look_up(location: str, job: Job) -> tuple[Files, str, tuple[str, dict[str, Format]]]:
    """A job that has begun, or was submitted, waits out an outage. For a new one, the address is more likely wrong."""
    if not is_remote(location):
        filesystem, path = connect(location)
        return filesystem, path, _expand(filesystem, path, job)
    is_new, patience = not job.output.path.exists(), job.engine.stall_seconds
    try:
        remote = RemoteFiles(location, min(patience, FIRST_CONTACT_SECONDS) if is_new else patience)
        expanded = _expand(remote, remote.path, job)
    except StorageUnreachable as error:
        raise InvalidJob(f"input.path: {error}") if is_new else error from None
    remote.patience_seconds = patience
    return remote, remote.path, expanded


def _expand(filesystem: Files, path: str, job: Job) -> tuple[str, dict[str, Format]]:
    """The folder that a path starts from, and the format of each file that it stands for."""
    info = filesystem.get_file_info(path)
    if info.type == fs.FileType.File:
        if info.size == 0:
            return posixpath.dirname(path), {}
        kind = job.input.format or _named_format(path) or ("parquet" if _is_parquet(filesystem, path) else None)
        if kind is None:
            raise ValueError(f"its name ends in none of {', '.join(FORMATS)}. Set input.format")
        return posixpath.dirname(path), {path: kind}
    root = path
    while filesystem.get_file_info(root).type != fs.FileType.Directory and "/" in root.strip("/"):
        root = posixpath.dirname(root)
    pattern = PurePosixPath(path[len(root) :].strip("/")).parts
    if pattern and not re.search(r"[*?[]", "/".join(pattern)):
        nearby = [entry.base_name for entry in filesystem.get_file_info(fs.FileSelector(root, allow_not_found=True))]
        raise FileNotFoundError(f"there is no such file or folder.{did_you_mean(pattern[0], nearby)}")
    formats = {}
    for file in _walk(filesystem, root, pattern, str(job.output.path)):
        kind = (job.input.format if pattern else None) or _named_format(file)
        if kind is None and _is_parquet(filesystem, file):
            if posixpath.splitext(file)[1]:  # Hive and Trino give their files no suffix; this may be a backup
                raise ValueError(f"{file} is Parquet under another name. Move it, or use a glob with input.format")
            kind = "parquet"
        if kind is None or job.input.format not in (None, kind):
            log.warning("skipping %s, which is not %s", file, job.input.format or "a data file")
        else:
            formats[file] = kind
    if set(formats.values()) > {"txt"}:  # beside data, a text file is a README or a licence
        for file in [file for file, kind in formats.items() if kind == "txt"]:
            log.warning("skipping %s, which is not a data file", file)
            del formats[file]
    examples = {kind: file for file, kind in formats.items()}
    if len(examples) > 1:
        raise ValueError(f"it mixes formats, as in {' and '.join(examples.values())}. Set input.format or use a glob")
    return root, formats


def _walk(filesystem: Files, folder: str, pattern: tuple[str, ...], output: str) -> Iterator[str]:
    """The files that match what is left of a glob. Once nothing is left, every file."""
    if folder == output:
        return
    entries = {entry.base_name: entry for entry in filesystem.get_file_info(fs.FileSelector(folder))}
    if not pattern:
        entries = _data_entries(filesystem, folder, entries)
    elif pattern[0] == "**":
        yield from _walk(filesystem, folder, pattern[1:], output)
    for name, entry in entries.items():
        is_hidden = name.startswith(".") or (name.startswith("_") and "=" not in name)
        if pattern[:1] != (name,) and (is_hidden or (pattern and not fnmatch.fnmatchcase(name, pattern[0]))):
            continue
        if entry.type == fs.FileType.Directory:
            yield from _walk(filesystem, entry.path, pattern if pattern[:1] == ("**",) else pattern[1:], output)
        elif entry.type == fs.FileType.NotFound:
            raise FileNotFoundError(f"{entry.path} is a broken link")
        elif entry.size != 0 and len(pattern) <= 1:
            yield entry.path


def _data_entries(filesystem: Files, folder: str, entries: dict[str, fs.FileInfo]) -> dict[str, fs.FileInfo]:
    """Folders that `datasets` or tokenmill wrote hold other things beside their rows."""
    if not entries.keys().isdisjoint({"_delta_log", ".hoodie"}):
        raise ValueError(
            f"{folder} is a Delta or Hudi table, whose files also hold rows that were replaced or deleted. "
            "Write it out as plain Parquet"
        )
    if {"state.json", "dataset_info.json"} <= entries.keys():
        with filesystem.open_input_stream(entries["state.json"].path) as state:
            names = [file["filename"] for file in json.load(state).get("_data_files", [])]
    elif "dataset_dict.json" in entries:
        names = sorted(name for name, entry in entries.items() if entry.type == fs.FileType.Directory)
        if len(names) > 1:
            raise ValueError(f"it holds the splits {', '.join(names)}. Name one, as in {folder}/{names[0]}")
    elif {"data", "job.yaml", "manifest.json"} <= entries.keys():
        if "_SUCCESS" not in entries:
            raise ValueError(f"the job in {folder} is unfinished. Finish it, or take what it has from {folder}/data")
        names = ["data"]
    else:
        return entries
    if missing := [name for name in names if name not in entries]:
        raise FileNotFoundError(f"{folder}/{missing[0]} is missing")
    return {name: entries[name] for name in names}


def _named_format(path: str) -> Format | None:
    stem, suffix = posixpath.splitext(path.lower())
    return FORMATS.get(posixpath.splitext(stem)[1] if suffix in COMPRESSIONS else suffix)


def _is_parquet(filesystem: Files, path: str) -> bool:
    with filesystem.open_input_stream(path, compression=None) as file:
        return bool(file.read(4) == b"PAR1")


def _partitions(path: str, top: str) -> dict[str, str | None]:
    folders = (name.partition("=") for name in posixpath.relpath(path, top).split("/")[:-1])
    return {
        unquote(key): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
        for key, equals, value in folders
        if key and equals
    }
