"""Looking at a job that is running: while its parts are replaced, over NFS, and from a host with another clock."""

import errno
import io
import json
import os
import tempfile
import time
from pathlib import Path

import pytest

from support import store
from support.jobs import finish, start_tokenmill, write_job
from tokenmill import export_results, read_results
from tokenmill.errors import JobFailed
from tokenmill.report.finish import report_now
from tokenmill.report.status import read_status
from tokenmill.store.progress import Progress
from tokenmill.store.verify import verify_output

SKEWED_RANKS = """
import os, time
real, lead = time.time, {"1": 3600}.get(os.environ.get("PMI_RANK") or os.environ.get("PMIX_RANK"), 0)
time.time = lambda: real() + lead
"""


class GrowingPart:
    """Commits one more row during every other read of the part, which then fails as it would on NFS, if asked to."""

    def __init__(self, attempt, monkeypatch, is_nfs):
        self.writer, self.num_rows, self.num_opened, self.is_writing = store.writer_for(attempt), 0, 0, False
        self.grow()
        part, plain_open = self, Path.open

        class File(io.FileIO):
            def read(self, size=-1):
                if self.is_doomed:
                    self.is_doomed = False
                    part.grow()
                if is_nfs and not os.fstat(self.fileno()).st_nlink:
                    raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
                return super().read(size)

        def open_file(path, *arguments, **options):
            if path.parent != attempt.out.data or self.is_writing:
                return plain_open(path, *arguments, **options)
            file, self.num_opened = File(path), self.num_opened + 1
            file.is_doomed = self.num_opened % 2 == 1
            return file

        monkeypatch.setattr(Path, "open", open_file)

    def grow(self):
        self.is_writing = True
        store.commit(self.writer, store.results([self.num_rows]))
        self.num_rows, self.is_writing = self.num_rows + 1, False


@pytest.mark.parametrize("is_nfs", [False, True])
def test_readers_work_while_a_part_is_replaced(tmp_path, monkeypatch, is_nfs):
    with store.attempt_on(tmp_path / "out", 100) as attempt:
        part, out = GrowingPart(attempt, monkeypatch, is_nfs), attempt.out
        results = read_results(out.path, partial=True)
        assert results.table().to_pylist() == store.result_lines(range(results.num_rows))
        assert results.num_rows < part.num_rows

        exported = export_results(out.path, tmp_path / "some.jsonl", partial=True)
        lines = list(map(json.loads, (tmp_path / "some.jsonl").read_text().splitlines()))
        assert lines == store.result_lines(range(exported.num_rows))

        (problem,) = verify_output(out)[1]
        assert "rows are missing" in problem
        assert report_now(out)["rows"] > exported.num_rows
        assert "What is 1?" in out.report.read_text()


def test_a_reader_notices_rows_that_a_new_run_takes_out(tmp_path):
    store.run(tmp_path, 20, errors={3})
    results = read_results(tmp_path)
    store.run(tmp_path, 20, retry_errors=True)
    with pytest.raises(JobFailed, match="taken out"):
        results.table()


@pytest.mark.parametrize(("lead", "may_write"), [(90, True), (-3600, True), (90, False)])
def test_status_does_not_go_by_this_hosts_clock(tmp_path, monkeypatch, lead, may_write):
    def read_only(**options):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    with store.attempt_on(tmp_path, 10) as attempt:
        attempt.publish(Progress(rows=1, error_rows=0))
        owner, real = attempt.out.attempt(1) / "owner.json", time.time
        owner.write_text(json.dumps(json.loads(owner.read_text()) | {"host": "elsewhere"}))
        monkeypatch.setattr(time, "time", lambda: real() + lead)
        if not may_write:
            monkeypatch.setattr(tempfile, "TemporaryFile", read_only)
        status = read_status(attempt.out)
        assert status.state == "running" and status.age_seconds < 30

    lease = attempt.out.attempt(1) / "staging/lease"
    lease.parent.mkdir()
    lease.touch()
    os.utime(lease, (real() - 100,) * 2)
    if may_write:
        assert read_status(attempt.out).state == "killed"


def test_times_are_right_on_hosts_whose_clocks_are_hours_apart(tmp_path):
    """Python runs a module of this name at its start, so only the second rank has another clock than the first."""
    (tmp_path / "sitecustomize.py").write_text(SKEWED_RANKS)
    job = write_job(tmp_path, 40, echo={"rows_per_step": 2, "step_seconds": 0.05}, replicas=2)
    began = time.monotonic()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(tmp_path))
        finish(start_tokenmill("run", job))
    stats, took = json.loads((tmp_path / "out/stats.json").read_text()), time.monotonic() - began
    (attempt,) = stats["attempts"]
    assert all(replica["rows"] for replica in attempt["replicas"])
    assert 0 < stats["startup_seconds"] + stats["generation_seconds"] <= stats["wall_seconds"] < took
