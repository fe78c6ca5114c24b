"""Input past a stated limit is refused at once, and input at the limit comes through."""

import gzip
import json
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.data import make_job, read_input, run_table, write_parquet
from support.jobs import ECHO, write_bare_model
from tokenmill.cluster.placement import RankHost
from tokenmill.errors import InvalidJob
from tokenmill.inputs.columns import python_values
from tokenmill.inputs.dataset import MAX_DEPTH
from tokenmill.runtime.options import RunOptions
from tokenmill.runtime.preflight import preflight


def nested(depth, wrap):
    return reduce(lambda value, _: wrap(value), range(depth), 1)


@pytest.mark.parametrize("wrap", [lambda value: [value], lambda value: {"a": value}], ids=["lists", "records"])
def test_deep_columns(tmp_path, wrap):
    def carried(path):
        results = run_table(
            make_job(path, write_bare_model(tmp_path / "model"), output={"text": False}, engine={"weights": "random"})
        )
        pq.write_table(results, tmp_path / "part.parquet")
        return python_values(pq.read_table(tmp_path / "part.parquet"), "deep")

    def parquet(depth):
        columns = {"input_ids": [[5]], "deep": pa.array([nested(depth, wrap)])}
        return write_parquet(tmp_path / "a.parquet", columns, store_schema=False)

    assert carried(parquet(MAX_DEPTH)) == [nested(MAX_DEPTH, wrap)]
    for depth in (MAX_DEPTH + 1, 70, 200):
        with pytest.raises(InvalidJob, match="nested"):
            carried(parquet(depth))
    (tmp_path / "a.jsonl").write_text(json.dumps({"input_ids": [5], "deep": nested(70, wrap)}))
    assert carried(tmp_path / "a.jsonl") == [nested(70, wrap)]


def test_a_template_that_loops_on_every_row_is_refused_after_a_few(tmp_path, monkeypatch, tiny_model):
    monkeypatch.setattr("tokenmill.checkpoint.metered.MAX_CPU_SECONDS", 0)
    monkeypatch.setattr("tokenmill.checkpoint.metered._UNTIMED_SECONDS", 0)
    monkeypatch.setattr("tokenmill.runtime.preflight._FIRST_ROWS_CPU_SECONDS", 0)
    template = "{% for i in range(n) %}{% for j in range(n) %}{% endfor %}{% endfor %}"
    path = write_parquet(tmp_path / "a.parquet", {"n": [99_999] * 1000})
    job = make_job(path, tiny_model, input={"template": template}, engine={"backend": ECHO})
    with pytest.raises(InvalidJob, match=r"the first 17 rows are all bad.*it runs for more than"):
        preflight(job, RunOptions(), [RankHost.here("cpu")])


def test_wanted_rows_are_found_in_any_block_of_a_file(tmp_path, monkeypatch):
    monkeypatch.setattr("tokenmill.inputs.dataset._FLAGS_AT_ONCE", 4)
    path = write_parquet(tmp_path / "a.parquet", {"input_ids": [[5]] * 10}, row_group_size=1)
    for row in range(10):
        found = read_input(path, lambda start, stop, row=row: np.arange(start, stop) == row)
        assert [line["row"] for line in found] == [row]


@pytest.mark.parametrize(("name", "start"), [("a.jsonl.gz", b'{"text": "a"}\n'), ("a.csv.gz", b"text\na\n")])
def test_a_billion_blank_lines(tmp_path, monkeypatch, name, start):
    monkeypatch.setattr("tokenmill.inputs.formats.text.MAX_BLANK_LINES", 10_000)
    (tmp_path / name).write_bytes(gzip.compress(start + b"\n" * 10_000))
    assert read_input(tmp_path / name) == [{"row": 0, "text": "a"}]
    (tmp_path / name).write_bytes(gzip.compress(start) + gzip.compress(b"\n" * 10**6) * 1000)
    with pytest.raises(InvalidJob, match=r"10,001 of its first 10,00\d lines are blank"):
        read_input(tmp_path / name)
