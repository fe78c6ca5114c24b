"""verify, export and the Python API."""

import datetime
import json
import os
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support import store
from support.jobs import tokenmill
from tokenmill.errors import InvalidJob, JobFailed
from tokenmill.store.export import export_results
from tokenmill.store.folder import OutputFolder
from tokenmill.store.ordering import in_input_order
from tokenmill.store.results import read_results
from tokenmill.store.verify import verify_output

LINES = store.result_lines(range(40), n=3, errors={7, 39})


@pytest.fixture
def out(tmp_path):
    store.run(tmp_path / "out", 40, n=3, errors={7, 39})
    return tmp_path / "out"


def problems(out):
    return verify_output(OutputFolder(out))[1]


def test_verify_names_missing_rows(tmp_path):
    with store.attempt_on(tmp_path, 20) as attempt:
        store.commit(store.writer_for(attempt), store.results([1, 2, 7, 9]))
    assert problems(tmp_path) == ["16 of 20 rows are missing: 0, 3-6, 8, 10-19"]


@pytest.mark.parametrize("lines", [[0, 1, 2], [0, 1, 2, 3, 3], [0, 1, 2, 3, 0, 1]], ids=["lost", "sample", "row"])
def test_verify_checks_the_samples_and_not_just_the_checksum(tmp_path, lines):
    with store.attempt_on(tmp_path, 2, n=2) as attempt:
        store.commit(store.writer_for(attempt), store.results([0, 1], n=2).take(lines))
    assert "is damaged" in problems(tmp_path)[0]


def test_verify_command(out):
    assert "40 rows and 120 samples, each once" in tokenmill("verify", out)
    part = OutputFolder(out).parts()[0]
    shutil.copy2(part, out / "data/copy.parquet")
    shutil.copy2(part, OutputFolder(out).part(9, 0, 1))
    before, output = store.snapshot(out), tokenmill("verify", out, status=1)
    assert "also in another part" in output and "copy.parquet is not one of the job's parts" in output
    assert store.snapshot(out) == before
    assert "no such folder" in tokenmill("verify", out / "typo", status=2)


def test_results_come_typed_and_in_input_order(out):
    results = read_results(out)
    assert (results.num_rows, len(results), results.error_rows, results.stats["rows"]) == (40, 120, 2, 40)
    assert results.table().to_pylist() == LINES
    assert results.table(["question"]).to_pylist() == [{"question": line["question"]} for line in LINES]
    assert [(each.row, each.sample, each.output_ids, each.source) for each in results] == [
        (line["row"], line["sample"], line["output_ids"], {"question": line["question"]}) for line in LINES
    ]
    with pytest.raises(InvalidJob, match="no column answer"):
        results.table(["answer"])


def test_the_parts_open_in_other_tools(out, tmp_path):
    import datasets
    import duckdb
    import pandas
    import polars

    pattern = str(out / "data/*.parquet")
    for table in (
        pq.read_table(out / "data"),
        pa.Table.from_pandas(pandas.read_parquet(out / "data")),
        polars.read_parquet(out / "data").to_arrow(),
        pa.table(duckdb.read_parquet(pattern)),
        datasets.Dataset.from_parquet(pattern, cache_dir=tmp_path / "cache").data.table,
    ):
        assert sorted(table.to_pylist(), key=lambda line: (line["row"], line["sample"])) == LINES


@pytest.mark.parametrize("sort_bytes", [1, 2_000, 50_000])
def test_sorting_keeps_to_its_memory_and_cleans_up(tmp_path, sort_bytes):
    """Row 100 alone is larger than the smaller budgets, and most row numbers are unused."""
    rows = np.random.default_rng(0).permutation(300)
    tables = [store.results([row], n=200 if row == 100 else 2) for row in rows]
    num_bytes = sum(table.nbytes for table in tables)
    pieces = list(in_input_order(tables, range(100_000), num_bytes, tmp_path, sort_bytes))
    assert pa.concat_tables(pieces) == pa.concat_tables(tables[index] for index in np.argsort(rows))
    assert all(piece.nbytes <= sort_bytes or len(piece["row"].unique()) == 1 for piece in pieces)
    assert os.listdir(tmp_path) == []


def test_export_parquet_and_jsonl(out, tmp_path):
    export_results(out, tmp_path / "new/all.parquet")
    table = pq.read_table(tmp_path / "new/all.parquet")
    assert table.to_pylist() == LINES and table.schema.metadata == store.SCHEMA.metadata
    export_results(out, tmp_path / "new/all.jsonl")
    assert list(map(json.loads, (tmp_path / "new/all.jsonl").read_text().splitlines())) == LINES
    assert sorted(os.listdir(tmp_path / "new")) == ["all.jsonl", "all.parquet"]


def test_export_csv_has_a_line_for_each_row_and_sample(out, tmp_path):
    assert "2 error rows, with empty lines" in tokenmill("export", out, tmp_path / "ids.csv")
    text = (tmp_path / "ids.csv").read_text()
    assert text.startswith("\n1\n2, 3\n7\n")
    assert text == "".join(", ".join(map(str, line["output_ids"] or ())) + "\n" for line in LINES)


def test_export_npy_pads_answers_and_error_rows(out, tmp_path):
    assert "padded on the right with -5" in tokenmill("export", out, tmp_path / "ids.npy", "--pad-id=-5")
    array = np.load(tmp_path / "ids.npy")
    assert (array.shape, array.dtype) == ((40, 3, 4), np.int32)
    assert array.reshape(120, 4).tolist() == [[*(line["output_ids"] or ()), *[-5] * 4][:4] for line in LINES]


def test_export_npy_pads_rows_with_fewer_samples(tmp_path):
    with store.attempt_on(tmp_path, 2) as attempt:
        store.commit(store.writer_for(attempt), pa.concat_tables([store.results([1]), store.results([0], n=3)]))
    export_results(tmp_path, tmp_path / "ids.npy")
    assert np.load(tmp_path / "ids.npy").tolist() == [[[-1, -1], [1, -1], [2, 3]], [[7, -1], [-1, -1], [-1, -1]]]


def test_export_jsonl_is_strict_json_whatever_was_carried(tmp_path):
    extras = {"score": [float("-inf"), 0.5], "raw": b"\xff", "day": datetime.date(2020, 1, 2), "text": "é\n"}
    table = pa.Table.from_pylist([extras])
    table = pa.table([*store.results([0]).columns, *table.columns], [*store.SCHEMA.names, *extras])
    with store.attempt_on(tmp_path, 1) as attempt:
        store.commit(store.writer_for(attempt, schema=table.schema), table)
    export_results(tmp_path, tmp_path / "all.jsonl")
    line = json.loads((tmp_path / "all.jsonl").read_bytes())
    assert [line[name] for name in extras] == [[None, 0.5], "/w==", "2020-01-02", "é\n"]


def test_export_refuses_to_harm_or_to_mislead(out, tmp_path):
    (tmp_path / "taken.csv").write_text("mine")
    for target, message in (("taken.csv", "exists"), ("a.txt", "must end in"), ("out/data/a.parquet", "double")):
        with pytest.raises(InvalidJob, match=message):
            export_results(out, tmp_path / target)
    assert (tmp_path / "taken.csv").read_text() == "mine"
    export_results(out, tmp_path / "taken.csv", overwrite=True)

    first, second = OutputFolder(out).parts()
    first.unlink()
    with pytest.raises(JobFailed, match="only 20 of 40 rows"):
        export_results(out, tmp_path / "a.jsonl")
    with pytest.raises(InvalidJob, match="no row numbers"):
        export_results(out, tmp_path / "a.npy", partial=True)
    assert export_results(out, tmp_path / "a.jsonl", partial=True).num_rows == 20

    stat, content = second.stat(), second.read_bytes()
    second.write_bytes(content.replace(b"parquet-cpp", b"parquet-CPP"))
    os.utime(second, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    with pytest.raises(JobFailed, match="is damaged"):
        export_results(out, tmp_path / "b.jsonl", partial=True)
    assert sorted(os.listdir(tmp_path)) == ["a.jsonl", "out", "taken.csv"]
