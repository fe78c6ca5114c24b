"""Writes stats.json and report.html, at the end of an attempt or on request."""

import json
import uuid
from pathlib import Path

from tokenmill.report.page import render_report
from tokenmill.stats.compile import compile_stats
from tokenmill.stats.schema import Stats
from tokenmill.store.attempt import Attempt
from tokenmill.store.claim import live_owner
from tokenmill.store.folder import OutputFolder
from tokenmill.store.manifest import read_manifest
from tokenmill.store.staging import explain_write_error


def finish_attempt(attempt: Attempt, failure: str | None = None) -> Stats:
    """`_SUCCESS` comes last, and only if the parts hold every row of the input as it is now."""
    out, staging = attempt.out, attempt.staging()
    stats = compile_stats(out, attempt.manifest, attempt.end(failure))
    staging.write(out.stats, _as_json(stats))
    staging.write(out.report, render_report(out, attempt.manifest, stats))
    if stats["complete"] and not attempt.files.change:
        staging.write(out.success, "")
    return stats


def report_now(out: OutputFolder) -> Stats:
    """Of a job in any state. A running one gets no stats.json, which would be untrue at its next commit."""
    manifest = read_manifest(out)
    stats = compile_stats(out, manifest, manifest.scan(out.parts(), check_bytes=0))
    _replace(out.report, render_report(out, manifest, stats))
    if not live_owner(out):
        _replace(out.stats, _as_json(stats))
    return stats


def _as_json(stats: Stats) -> str:
    return json.dumps(stats, indent=2) + "\n"


def _replace(target: Path, text: str) -> None:
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex}")
    try:
        draft.write_text(text, encoding="utf-8")
        draft.replace(target)
    except OSError as error:
        raise explain_write_error(error, target) from error
    finally:
        draft.unlink(missing_ok=True)
