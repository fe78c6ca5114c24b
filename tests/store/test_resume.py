import json
import os
import random
import shutil
from contextlib import suppress

import numpy as np
import pyarrow.parquet as pq
import pytest

from support import store
from tokenmill.errors import InvalidJob, JobFailed
from tokenmill.report.finish import finish_attempt
from tokenmill.store.attempt import begin_attempt
from tokenmill.store.folder import OutputFolder
from tokenmill.store.manifest import Manifest, read_manifest, recorded_backend
from tokenmill.store.results import read_results
from tokenmill.store.rows import RowSet
from tokenmill.store.staging import Fenced
from tokenmill.store.verify import verify_output

CHANGED = store.FINGERPRINT | {"engine.backend": "trtllm"}


def rows_of(part):
    return sorted(set(pq.read_table(part)["row"].to_pylist()))


def flip(path, position, keep_time=False):
    stat, content = path.stat(), bytearray(path.read_bytes())
    content[position] ^= 0x10
    path.write_bytes(content)
    if keep_time:
        os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def test_row_set_agrees_with_a_python_set():
    rng, rows, expected = np.random.default_rng(0), RowSet(203), set()
    for _ in range(30):
        more, (start, stop) = rng.choice(203, 9, replace=False), sorted(rng.integers(0, 204, 2))
        rows.add(more)
        expected |= set(more.tolist())
        assert (len(rows), rows.end()) == (len(expected), max(expected) + 1)
        assert rows.missing(start, stop).tolist() == [row not in expected for row in range(start, stop)]


def test_a_rerun_does_only_what_is_missing_and_a_finished_job_stays_as_it_is(tmp_path):
    first, stats = store.run(tmp_path, 50, stop_after=20)
    assert not stats["complete"] and not (tmp_path / "_SUCCESS").exists()
    second, stats = store.run(tmp_path, 50)
    assert sorted(first + second) == list(range(50))
    parts = store.snapshot(tmp_path / "data")
    assert store.run(tmp_path, 50) == ([], stats)
    assert store.snapshot(tmp_path / "data") == parts


@pytest.mark.parametrize("copy", [shutil.copy2, shutil.copy])
def test_a_copy_resumes_even_without_its_hidden_files(tmp_path, copy):
    store.run(tmp_path / "a", 50, stop_after=20)
    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=copy, ignore=shutil.ignore_patterns(".*"))
    rows, stats = store.run(tmp_path / "b", 50)
    assert len(rows) == 30 and [attempt["rows"] for attempt in stats["attempts"]] == [20, 30]
    assert store.stored_lines(tmp_path / "b") == store.result_lines(range(50))


def test_a_changed_job_is_refused_and_nothing_is_touched(tmp_path):
    store.run(tmp_path, 50, stop_after=20)
    before = store.snapshot(tmp_path)
    with pytest.raises(InvalidJob, match=r"engine\.backend was builtin and is now trtllm"):
        store.run(tmp_path, 50, fingerprint=CHANGED)
    with pytest.raises(InvalidJob, match=r"input\.limit"):
        store.run(tmp_path, 49)
    assert store.snapshot(tmp_path) == before
    assert recorded_backend(OutputFolder(tmp_path)) == "builtin"


def test_a_job_that_committed_nothing_may_change(tmp_path):
    store.run(tmp_path, 50, stop_after=0)
    assert recorded_backend(OutputFolder(tmp_path)) is None
    assert len(store.run(tmp_path, 5, fingerprint=CHANGED)[1]["attempts"]) == 1


def test_a_higher_limit_withdraws_success_until_the_new_rows_are_there(tmp_path):
    store.run(tmp_path, 10)
    with store.attempt_on(tmp_path, 30):
        assert not (tmp_path / "_SUCCESS").exists()
    assert store.run(tmp_path, 30)[0] == list(range(10, 30))
    assert (tmp_path / "_SUCCESS").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "has no manifest"), ("{", "is damaged"), ('{"format_version": 3}', "format version 3")],
)
def test_results_without_a_known_manifest_need_overwrite(tmp_path, content, message):
    store.run(tmp_path, 10)
    assert json.loads((tmp_path / "manifest.json").read_text())["format_version"] == 2
    (tmp_path / "manifest.json").write_text(content) if content else (tmp_path / "manifest.json").unlink()
    with pytest.raises(InvalidJob, match=message):
        store.run(tmp_path, 10)
    assert len(store.run(tmp_path, 10, overwrite=True)[0]) == 10


def test_overwrite_removes_only_what_tokenmill_wrote(tmp_path):
    store.run(tmp_path, 50, errors=range(50))
    mine = [tmp_path / name for name in ("notes.txt", "data/README", "logs/mine.log", "damaged/part-mine", "a/b.json")]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    _, stats = store.run(tmp_path, 20, fingerprint=CHANGED, overwrite=True)
    assert store.stored_lines(tmp_path) == store.result_lines(range(20))
    assert len(stats["attempts"]) == 1
    assert all(path.read_text() == "mine" for path in mine)


@pytest.mark.parametrize("name", ["job.yaml", "manifest.json", "stats.json", "report.html", "data/a.parquet", "data"])
def test_a_foreign_file_in_the_way_is_refused_even_with_overwrite(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("{}")
    with pytest.raises(InvalidJob, match=name):
        store.run(tmp_path, 5, overwrite=True)
    assert store.snapshot(tmp_path) == {tmp_path / name: b"{}"}


@pytest.mark.parametrize("source", ["out", "out/data", "out/data/*.parquet", "link/data"])
def test_an_output_cannot_be_its_own_input(tmp_path, source):
    store.run(tmp_path / "out", 5)
    (tmp_path / "link").symlink_to("out")
    job = store.make_job(tmp_path / "out")
    job = job.model_copy(update={"input": job.input.model_copy(update={"path": (str(tmp_path / source),)})})
    with (
        pytest.raises(InvalidJob, match="overlaps"),
        begin_attempt(job, store.fingerprint_of(job, CHANGED), 5, 1, overwrite=True),
    ):
        pass
    assert len(store.stored_lines(tmp_path / "out")) == 5


@pytest.mark.parametrize(
    "harm",
    [
        lambda part: os.truncate(part, 0),
        lambda part: os.truncate(part, part.stat().st_size // 2),
        lambda part: flip(part, 60),
        lambda part: flip(part, 60, keep_time=True),
        lambda part: pq.write_table(pq.read_table(part)[1:], part),
    ],
    ids=["empty", "torn", "flipped", "rotten", "edited"],
)
def test_a_damaged_part_is_kept_aside_and_generated_again(tmp_path, harm):
    store.run(tmp_path, 50, n=2)
    part = OutputFolder(tmp_path).parts()[0]
    lost = rows_of(part)
    harm(part)
    damaged = part.read_bytes()
    assert part.name in verify_output(OutputFolder(tmp_path))[1][0]
    assert store.run(tmp_path, 50, n=2)[0] == lost
    assert store.stored_lines(tmp_path) == store.result_lines(range(50), n=2)
    assert list(store.snapshot(tmp_path / "damaged").values()) == [damaged]


@pytest.mark.parametrize("look", [verify_output, lambda out: read_results(out.path).table()], ids=["verify", "read"])
def test_rot_that_a_resume_would_not_see_is_mended_once_anyone_has_seen_it(tmp_path, monkeypatch, look):
    monkeypatch.setattr(Manifest.scan, "__defaults__", (0,))  # as if every part were older than the newest 512 MiB
    store.run(tmp_path, 50)
    part = OutputFolder(tmp_path).parts()[0]
    lost = rows_of(part)
    flip(part, pq.read_metadata(part).row_group(0).column(2).data_page_offset, keep_time=True)
    assert store.run(tmp_path, 50)[0] == []
    with suppress(JobFailed):
        look(OutputFolder(tmp_path))
    assert store.run(tmp_path, 50)[0] == lost
    assert store.stored_lines(tmp_path) == store.result_lines(range(50))


def test_a_flip_of_any_byte_is_noticed_without_reading_untouched_parts(tmp_path):
    store.run(tmp_path, 1)
    out = OutputFolder(tmp_path)
    manifest, (part,) = read_manifest(out), out.parts()
    size = part.stat().st_size
    for position in {*range(0, size, 7), *range(size - 9, size)}:
        flip(part, position)
        assert list(manifest.scan([part], check_bytes=0).faults) == [part], position
        flip(part, position)
    assert manifest.scan([part], check_bytes=0).is_complete


def test_a_part_restored_after_its_rows_ran_again_does_not_double_them(tmp_path):
    store.run(tmp_path, 50)
    part = OutputFolder(tmp_path).parts()[0]
    lost, backup = rows_of(part), part.rename(tmp_path / "backup")
    assert store.run(tmp_path, 50)[0] == lost
    backup.rename(part)
    store.run(tmp_path, 50)
    assert store.stored_lines(tmp_path) == store.result_lines(range(50))


def test_a_part_of_another_job_is_not_taken_for_ours(tmp_path):
    store.run(tmp_path / "theirs", 20, errors=range(20), fingerprint=CHANGED)
    store.run(tmp_path / "ours", 20)
    shutil.copy2(OutputFolder(tmp_path / "theirs").parts()[0], tmp_path / "ours/data")
    store.run(tmp_path / "ours", 20)
    assert store.stored_lines(tmp_path / "ours") == store.result_lines(range(20))


def test_error_rows_run_again_only_when_asked(tmp_path):
    store.run(tmp_path, 30, n=3, errors={2, 11, 12})
    assert store.run(tmp_path, 30, n=3)[0] == []
    rows, stats = store.run(tmp_path, 30, n=3, errors={11}, retry_errors=True)
    assert rows == [2, 11, 12]
    assert stats["errors"] == {"timeout": {"rows": 1, "first_row": 11, "first_message": "row 11 took too long"}}
    assert store.stored_lines(tmp_path) == store.result_lines(range(30), n=3, errors={11})


@pytest.mark.parametrize("seed", range(6))
def test_any_history_ends_with_every_row_once(tmp_path, seed):
    """Attempts are abandoned with rows in hand, ranks are fenced, and parts vanish or rot between attempts."""
    rng, out, num_rows, n = random.Random(seed), OutputFolder(tmp_path), 40, 1 + seed % 3
    safe, errors, survivors = set(), set(), []
    for _ in range(6):
        num_rows, num_ranks, retry = num_rows + rng.choice([0, 9]), rng.randint(1, 4), rng.random() < 0.3
        if retry:
            safe -= errors
        errors &= safe
        with store.attempt_on(tmp_path, num_rows, n=n, num_ranks=num_ranks, retry_errors=retry) as attempt:
            todo = store.missing_rows(attempt).tolist()
            assert (set(todo), attempt.error_rows) == (set(range(num_rows)) - safe, len(errors))
            rng.shuffle(todo)
            errors |= {row for row in todo if rng.random() < 0.2}
            writers = {r: store.writer_for(attempt, r, part_mb=rng.choice([0.001, 64])) for r in range(num_ranks)}
            while todo and writers and rng.random() < 0.9:
                rank, chunk, todo = rng.choice(list(writers)), todo[:3], todo[3:]
                safe.update(writers[rank].add(store.results(chunk, n, errors)).tolist())
                if rng.random() < 0.5:
                    safe.update(writers[rank].commit().tolist())
                elif rng.random() < 0.2:
                    attempt.fence(rank)
                    survivors.append(writers.pop(rank))
            while survivors:
                with pytest.raises(Fenced):
                    store.commit(survivors.pop(), store.results([0], n))
            survivors = list(writers.values())
            if rng.random() < 0.5:
                assert finish_attempt(attempt)["rows"] == len(safe)
        if out.parts() and rng.random() < 0.5:
            part = rng.choice(out.parts())
            safe -= set(rows_of(part))
            rng.choice([os.unlink, lambda part: flip(part, rng.randrange(part.stat().st_size))])(part)
    assert store.run(tmp_path, num_rows, n=n)[1]["error_rows"] == len(errors & safe)
    assert store.stored_lines(tmp_path) == store.result_lines(range(num_rows), n, errors & safe)
    assert verify_output(out)[1] == []
