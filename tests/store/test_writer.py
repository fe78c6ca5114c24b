import datetime
import decimal
import os
import subprocess
import sys
import time

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support import store
from support.jobs import environment
from tokenmill.report.finish import finish_attempt
from tokenmill.store.results import read_results
from tokenmill.store.staging import Fenced


@pytest.fixture
def attempt(tmp_path):
    with store.attempt_on(tmp_path, 1000) as attempt:
        yield attempt


def with_blobs(rows, num_bytes, n=1):
    blobs = [blob for _ in rows for blob in [os.urandom(num_bytes)] * n]
    return store.results(rows, n).append_column("blob", pa.array(blobs))


def test_a_part_is_not_extended_beyond_its_share_of_rows(attempt, monkeypatch):
    monkeypatch.setattr("tokenmill.store.writer.FULL_ROWS", 4)
    writer = store.writer_for(attempt)
    for row in range(0, 10, 2):
        writer.add(store.results([row, row + 1]))
        writer.commit()
    assert [pq.read_metadata(part).num_rows for part in attempt.out.parts()] == [4, 4, 2]


def test_rows_commit_once_they_are_due_and_not_before(attempt):
    writer = store.writer_for(attempt, commit_seconds=0.5)
    assert writer.add(store.results([5, 3])).size == writer.commit_if_due().size == 0
    assert attempt.out.parts() == []
    time.sleep(0.45)
    assert writer.commit_if_due().tolist() == [5, 3]
    assert store.stored_lines(attempt.out.path) == store.result_lines([3, 5])
    assert writer.commit().size == 0


def test_many_commits_leave_one_part_of_one_row_group(attempt):
    writer = store.writer_for(attempt)
    for row in range(30):
        assert store.commit(writer, store.results([row], n=2)) == [row]
    (part,) = attempt.out.parts()
    assert pq.read_metadata(part).num_row_groups == 1
    assert pq.read_schema(part).metadata[b"tokenmill.logprobs"] == b"raw"
    assert store.stored_lines(attempt.out.path) == store.result_lines(range(30), n=2)


def test_many_small_batches_keep_their_order(attempt):
    writer = store.writer_for(attempt)
    for batch in store.results(range(300)).to_batches(1):
        writer.add(batch)
    assert writer.commit().tolist() == list(range(300))


def test_a_full_part_commits_at_once_and_is_not_written_again(attempt):
    writer = store.writer_for(attempt, schema=with_blobs([0], 1).schema, part_mb=0.1)
    safe = [writer.add(with_blobs([row], 40_000)).tolist() for row in range(7)]
    assert safe == [[], [], [0, 1, 2], [], [], [3, 4, 5], []]
    assert [pq.read_metadata(part).num_rows for part in attempt.out.parts()] == [3, 3]


def test_the_bytes_written_grow_in_proportion_to_the_commits(attempt):
    """Were every commit to rewrite all those before it, twice the commits would write four times the bytes."""
    written = []
    for rank, num_commits in enumerate((16, 32)):
        writer = store.writer_for(attempt, rank, with_blobs([0], 1).schema, commit_seconds=1)
        before = psutil.Process().io_counters().write_chars
        for row in range(num_commits):
            store.commit(writer, with_blobs([row], 1 << 20))
        written.append(psutil.Process().io_counters().write_chars - before)
    assert written[1] < 2.2 * written[0]


def test_a_large_value_is_stored_once_for_its_samples_in_small_row_groups(attempt):
    table = with_blobs([0], 1 << 20, n=64)
    store.commit(store.writer_for(attempt, schema=table.schema), table)
    (part,) = attempt.out.parts()
    assert part.stat().st_size < 5 << 20
    assert pq.read_metadata(part).row_group(0).num_rows <= 32


def test_types_that_parquet_changes_survive_a_longer_version(attempt):
    columns = {
        "when": pa.array([datetime.datetime(2020, 1, 2)], pa.timestamp("s")),
        "day": pa.array([datetime.date(2020, 1, 2)], pa.date64()),
        "shard": pa.array([7]).dictionary_encode(),
        "label": pa.array(["a"]).dictionary_encode(),
        "price": pa.array([decimal.Decimal("1.50")]),
        "nothing": pa.nulls(1),
        "pair": pa.array([[1, 2]], pa.list_(pa.int8(), 2)),
        "tags": pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int8())),
        "chat": pa.array([[{"role": "user", "content": "hi"}]]),
    }
    tables = [pa.table(dict(zip(store.SCHEMA.names, store.results([row]), strict=True)) | columns) for row in (1, 0)]
    writer = store.writer_for(attempt, schema=tables[0].schema)
    for table in tables:
        store.commit(writer, table)
    found = read_results(attempt.out.path, partial=True).table()
    assert found.to_pylist() == pa.concat_tables(tables[::-1]).to_pylist()


@pytest.mark.parametrize("harm", [os.unlink, lambda part: os.truncate(part, 100)])
def test_a_part_lost_while_it_grows_costs_only_its_own_rows(attempt, harm):
    writer = store.writer_for(attempt)
    store.commit(writer, store.results(range(500)))
    harm(attempt.out.parts()[0])
    store.commit(writer, store.results(range(500, 1000)))
    assert not finish_attempt(attempt)["complete"]
    assert not attempt.out.success.exists()
    assert store.missing_rows(attempt).tolist() == list(range(500))


def test_a_fenced_rank_commits_nothing_while_the_others_go_on(attempt):
    fenced, other = (store.writer_for(attempt, rank) for rank in (0, 1))
    store.commit(fenced, store.results([1, 2]))
    fenced.add(store.results([3]))
    attempt.fence(0)
    with pytest.raises(Fenced, match="rank 0"):
        fenced.commit()
    with pytest.raises(Fenced):
        store.commit(store.writer_for(attempt, 0), store.results([3]))
    store.commit(other, store.results([4]))
    attempt.scan()
    assert np.flatnonzero(~attempt.committed.missing(0, 1000)).tolist() == [1, 2, 4]


def test_a_draft_that_is_open_when_its_rank_is_fenced_never_appears(attempt):
    table = store.results([0]).append_column("zeros", pa.array([bytes(200_000)]))
    writer = store.writer_for(attempt, schema=table.schema, part_mb=0.1)
    writer.add(table)
    assert list(attempt.staging(0).folder.iterdir())
    attempt.fence(0)
    with pytest.raises(Fenced):
        writer.commit()
    assert attempt.out.parts() == []


FILL_THE_DISK = """
import os, sys, pathlib, pyarrow as pa, pytest
from support import store
from tokenmill.store.staging import DiskFull

out, ballast = pathlib.Path(sys.argv[1], "out"), pathlib.Path(sys.argv[1], "ballast")
ballast.write_bytes(bytes(3 << 20))
safe = []
with pytest.raises(DiskFull, match="the disk is full"), store.attempt_on(out, 100) as attempt:
    writer = store.writer_for(attempt)
    for row in range(100):
        safe += store.commit(writer, store.results([row]).set_column(8, "question", [[os.urandom(50_000).hex()]]))
assert safe and [line["row"] for line in store.stored_lines(out)] == safe

with pytest.raises(OSError), ballast.open("ab", buffering=0) as file:
    while True:
        file.write(bytes(4096))
with pytest.raises(DiskFull):
    store.run(out, 100)
ballast.unlink()
rows, stats = store.run(out, 100)
assert stats["complete"] and rows == list(range(len(safe), 100))
"""


def test_a_full_disk_is_named_and_loses_nothing(tmp_path):
    mount = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=4m none "$0" && exec "$@"', tmp_path]
    if sys.platform != "linux" or subprocess.run([*mount, "true"], capture_output=True).returncode:
        pytest.skip("a small file system of its own needs user namespaces")
    child = subprocess.run([*mount, sys.executable, "-c", FILL_THE_DISK, tmp_path], env=environment(), stderr=-1)
    assert (child.returncode, child.stderr.decode()) == (0, "")
