"""Input past a stated limit is refused at once, and input at the limit comes through."""

import gzip
import json
from functools import reduce

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.data import make_job, read_input, run_table, write_parquet
from support.jobs import write_bare_model
from tokenmill.errors import InvalidJob
from tokenmill.inputs.columns import python_values
from tokenmill.inputs.dataset import MAX_DEPTH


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
    for depth in (MAX_DEPTH + 1, 70, 900):
        with pytest.raises(InvalidJob, match="nested"):
            carried(parquet(depth))
    (tmp_path / "a.jsonl").write_text(json.dumps({"input_ids": [5], "deep": nested(70, wrap)}))
    assert carried(tmp_path / "a.jsonl") == [nested(70, wrap)]


@pytest.mark.parametrize(("name", "start"), [("a.jsonl.gz", b'{"text": "a"}\n'), ("a.csv.gz", b"text\na\n")])
def test_a_billion_blank_lines(tmp_path, monkeypatch, name, start):
    monkeypatch.setattr("tokenmill.inputs.formats.text.MAX_BLANK_LINES", 10_000)
    (tmp_path / name).write_bytes(gzip.compress(start + b"\n" * 10_000))
    assert read_input(tmp_path / name) == [{"row": 0, "text": "a"}]
    (tmp_path / name).write_bytes(gzip.compress(start) + gzip.compress(b"\n" * 10**6) * 1000)
    with pytest.raises(InvalidJob, match=r"10,001 of its first 10,00\d lines are blank"):
        read_input(tmp_path / name)
