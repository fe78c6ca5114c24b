import json
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest

from support.data import make_job, read_input, write_parquet
from tokenmill.errors import JobFailed
from tokenmill.inputs.arrays import take_rows
from tokenmill.inputs.dataset import open_dataset
from tokenmill.rows.plan import plan, planned_windows


def id_lists(ids):
    return pa.ListArray.from_arrays(np.arange(len(ids) + 1, dtype=np.int32) * ids.shape[1], ids.ravel())


@pytest.mark.parametrize("seed", range(9))
def test_windows_hold_exactly_the_wanted_rows(tmp_path, seed):
    random, start = np.random.default_rng(seed), 0
    for number, count in enumerate(random.integers(1, 2000, 4)):
        ids, start = np.arange(start, start + count)[:, None].repeat(3, axis=1), start + count
        if seed % 3 == 0:
            write_parquet(tmp_path / f"{number}.parquet", {"input_ids": id_lists(ids)}, row_group_size=500)
        elif seed % 3 == 1:
            np.save(tmp_path / f"{number}.npy", ids)
        else:
            (tmp_path / f"{number}.jsonl").write_text("\n".join(json.dumps({"input_ids": row}) for row in ids.tolist()))
    limit = int(random.integers(1, start * 1.3))
    wanted = (random.random(start) < 0.8) & np.repeat(random.random(start // 700 + 1) < 0.6, 700)[:start]
    rows = read_input(tmp_path, lambda start, stop: wanted[start:stop], input={"limit": limit, "window_mb": 0.05})
    assert rows == [{"row": row, "input_ids": [row] * 3} for row in np.flatnonzero(wanted[:limit])]


def test_finished_row_groups_are_not_read(tmp_path):
    ids = np.random.default_rng(0).integers(0, 2**31, (200, 100))
    path = write_parquet(tmp_path / "a.parquet", {"input_ids": id_lists(ids)}, row_group_size=100)
    with path.open("r+b") as file:
        file.write(b"PAR1" + bytes(1000))
    assert [row["row"] for row in read_input(path, lambda start, stop: np.arange(start, stop) == 150)] == [150]
    with pytest.raises(JobFailed, match=r"a\.parquet"):
        read_input(path)


@pytest.mark.parametrize("repetitive", [False, True])
def test_one_huge_row_group_is_read_in_bounded_memory(tmp_path, repetitive):
    """128 MiB in each case, though the repetitive file is tiny."""
    if repetitive:
        blobs = pa.DictionaryArray.from_arrays(np.zeros(128, np.int32), ["x" * 2**20])
        columns = {"input_ids": [[1]] * 128, "blob": blobs}
    else:
        columns = {"input_ids": id_lists(np.random.default_rng(0).integers(0, 2**31, (2**16, 512), np.int32))}
    path = write_parquet(tmp_path / "a.parquet", columns, store_schema=False, compression="none")
    dataset = open_dataset(make_job(path, input={"window_mb": 4}))
    before, peak, num_rows = pa.total_allocated_bytes(), 0, 0
    for window in dataset.windows():
        peak, num_rows = max(peak, pa.total_allocated_bytes() - before), num_rows + len(window)
    assert num_rows == len(columns["input_ids"])
    assert peak < 48 * 2**20


def test_long_shuffled_documents_fit_one_default_window(tmp_path):
    ids = np.zeros((8192, 4160), np.int64)
    path = write_parquet(tmp_path / "a.parquet", {"input_ids": id_lists(ids)})
    (window,) = open_dataset(make_job(path)).windows()
    assert len(window) == 8192 and window.nbytes < ids.nbytes * 0.55


def test_an_id_too_wide_to_narrow_is_kept(tmp_path):
    ids = [[1]] * 50 + [[2**40]] + [[1]] * 500
    assert [row["input_ids"] for row in read_input(write_parquet(tmp_path / "a.parquet", {"input_ids": ids}))] == ids


def test_take_rows_equals_take():
    table = pa.concat_tables(pa.table({"a": [[n] * (n % 3) for n in range(start, start + 9)]}) for start in (0, 9, 18))
    for count in (0, 1, 40):
        indices = np.random.default_rng(count).integers(0, 27, count)
        assert take_rows(table, indices) == table.take(indices)


def test_reading_ahead_keeps_the_planned_order_and_never_holds_two_windows(tmp_path):
    ids = np.random.default_rng(0).integers(0, 99, (200, 4096), np.int32)[np.arange(5000) % 200]
    job = make_job(write_parquet(tmp_path / "a.parquet", {"input_ids": id_lists(ids)}), input={"window_mb": 32})
    dataset = open_dataset(job)
    expected = [row for w in dataset.windows() for row in w["row"].to_numpy()[plan(w, dataset.layout, job).order]]
    items = list(planned_windows(dataset, job, lambda start, stop: np.ones(stop - start, bool), len(ids)))
    assert [row for table, planned in items for row in table["row"].to_numpy()[planned.order]] == expected
    sizes = [table.nbytes / 2**20 for table, _ in items]
    assert len(sizes) == 5 and max(map(sum, pairwise(sizes))) < 1.3 * 32
