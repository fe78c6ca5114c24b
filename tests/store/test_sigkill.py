"""SIGKILL before every step of a commit, a retry, a change and an overwrite, and then the same command again."""

import json
import subprocess
import sys

import pyarrow.parquet as pq
import pytest

from support import store
from support.crashes import NUM_ROWS, NUM_SAMPLES, OTHER_JOB
from support.jobs import environment
from tokenmill.errors import InvalidJob
from tokenmill.store.folder import OutputFolder, author_of
from tokenmill.store.manifest import read_manifest
from tokenmill.store.verify import verify_output

EVERY_LINE = store.result_lines(range(NUM_ROWS), NUM_SAMPLES)


def crash_sites(folder, scenario):
    subprocess.run([sys.executable, "-m", "support.crashes", folder, scenario], env=environment(), check=True)
    sites = sorted(folder.glob("[0-9]*"), key=lambda site: int(site.name))
    assert len(sites) > 25
    for site in sites:
        assert_truthful(site)
        yield site


def assert_truthful(out):
    """As the crash left it, with no repair."""
    lines = store.stored_lines(out)
    rows = sorted({line["row"] for line in lines})
    assert [(line["row"], line["sample"]) for line in lines] == [(r, s) for r in rows for s in range(NUM_SAMPLES)]
    if (out / "safe-rows").exists():
        assert set(map(int, (out / "safe-rows").read_text().split())) <= set(rows)
    if (out / "_SUCCESS").exists():
        assert len(rows) == NUM_ROWS
    if (out / "stats.json").exists():
        assert json.loads((out / "stats.json").read_text())["samples"] == len(lines)


def finish(out, **options):
    rows, stats = store.run(out, NUM_ROWS, n=NUM_SAMPLES, **options)
    assert store.stored_lines(out) == EVERY_LINE
    assert stats["output_tokens"] == sum(line["num_output_tokens"] for line in EVERY_LINE)
    assert (stats["rows"], stats["error_rows"]) == (NUM_ROWS, 0)
    assert sum(attempt["rows"] for attempt in stats["attempts"]) == NUM_ROWS
    assert verify_output(OutputFolder(out))[1] == []
    assert not list(OutputFolder(out).attempts.glob("[0-9]*/staging*"))
    return rows


def test_commit(tmp_path):
    (tmp_path / "start").mkdir()
    assert {len(finish(site)) for site in crash_sites(tmp_path, "commit")} == {12, 8, 4, 0}


def test_retry(tmp_path):
    store.run(tmp_path / "start", NUM_ROWS, n=NUM_SAMPLES, errors=range(NUM_ROWS), stop_after=1)
    store.run(tmp_path / "start", NUM_ROWS, n=NUM_SAMPLES, errors={0, 3, 4, 7, 8})
    errors = {line["row"] for line in store.stored_lines(tmp_path / "start") if line["error"]}
    reruns = [set(finish(site, retry_errors=True)) for site in crash_sites(tmp_path, "retry")]
    assert (reruns[0], reruns[-1]) == (errors, set())
    assert all(rerun <= errors for rerun in reruns)


def test_a_higher_max_tokens_leaves_no_answer_that_the_lower_one_cut_off(tmp_path):
    store.run(tmp_path / "start", NUM_ROWS, n=NUM_SAMPLES)
    cut_off = {line["row"] for line in EVERY_LINE if line["finish_reason"] == "length"}
    for site in crash_sites(tmp_path, "longer"):
        assert set(finish(site, max_tokens=5)) <= cut_off
        first_attempts = [part for part in OutputFolder(site).parts() if author_of(part)[0] == 1]
        assert {row for part in first_attempts for row in pq.read_table(part)["row"].to_pylist()} == set(
            range(NUM_ROWS)
        ) - cut_off


def test_overwrite_never_mixes_two_jobs(tmp_path):
    store.run(tmp_path / "start", NUM_ROWS, n=NUM_SAMPLES, errors=range(NUM_ROWS))
    for site in crash_sites(tmp_path, "overwrite"):
        out = OutputFolder(site)
        if out.parts() and read_manifest(out).settings != OTHER_JOB:
            with pytest.raises(InvalidJob, match="a different job"):
                finish(site, fingerprint=OTHER_JOB)
            finish(site, fingerprint=OTHER_JOB, overwrite=True)
        else:
            finish(site, fingerprint=OTHER_JOB)
