"""Writes stats.json, report.html and the dataset card, at the end of an attempt or on request."""

import json

from tokenmill.report.card import render_card
from tokenmill.report.page import render_report
from tokenmill.stats.compile import compile_stats
from tokenmill.stats.schema import Stats
from tokenmill.store.atomic import write_atomically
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
    if out.owns_card():
        staging.write(out.card, render_card(attempt.manifest, stats))
    if stats["complete"] and not attempt.files.change:
        staging.write(out.success, "")
    return stats


def report_now(out: OutputFolder) -> Stats:
    """Of a job in any state. A running one gets no stats.json, which would be untrue at its next commit."""
    manifest = read_manifest(out)
    stats = compile_stats(out, manifest, manifest.scan(out.parts(), check_bytes=0))
    page, is_running = render_report(out, manifest, stats), live_owner(out)
    try:
        write_atomically(out.report, page)
        if not is_running:
            write_atomically(out.stats, _as_json(stats))
        if out.owns_card():
            write_atomically(out.card, render_card(manifest, stats))
    except OSError as error:
        raise explain_write_error(error, out.path) from error
    return stats


def _as_json(stats: Stats) -> str:
    return json.dumps(stats, indent=2) + "\n"
