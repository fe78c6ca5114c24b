import gzip
import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.data import make_job, read_input
from support.hub import hub  # noqa: F401
from support.s3 import s3  # noqa: F401
from tokenmill.errors import InvalidJob, StorageUnreachable
from tokenmill.inputs.dataset import open_dataset


def parquet(ids):
    buffer = io.BytesIO()
    pq.write_table(pa.table({"input_ids": ids}), buffer)
    return buffer.getvalue()


def test_s3(s3):
    for key, body in {
        "my set/k=a/0.parquet": parquet([[1], [2]]),
        "my set/k=b/0.parquet": parquet([[3]]),
        "my set/_SUCCESS": b"",
        "text.jsonl": b'{"text": "hello"}\n',
    }.items():
        s3.put(key, body)

    expected = [{"row": row, "input_ids": [row + 1], "k": k} for row, k in enumerate("aab")]
    assert read_input("s3://prompts/my set/") == read_input("s3://prompts/my set/k=[ab]/*.parquet") == expected
    assert read_input("s3://prompts/text.jsonl") == [{"row": 0, "text": "hello"}]
    before = open_dataset(make_job("s3://prompts/text.jsonl")).stamps
    s3.put("text.jsonl", b'{"text": "hallo"}\n')
    assert open_dataset(make_job("s3://prompts/text.jsonl")).stamps != before
    for missing in ("s3://prompts/nothing.parquet", "s3://no-bucket/a.parquet"):
        with pytest.raises(InvalidJob, match=f"cannot read {missing}"):
            read_input(missing)


def test_other_urls_go_through_fsspec(tmp_path):
    import fsspec

    fsspec.filesystem("memory").pipe(f"/{tmp_path.name}/a.parquet", parquet([[1]]))
    (tmp_path / "a.parquet").write_bytes(parquet([[1]]))
    assert read_input(f"memory://{tmp_path.name}") == read_input(tmp_path.as_uri()) == [{"row": 0, "input_ids": [1]}]
    with pytest.raises(InvalidJob, match="cannot read unheard-of://a/b"):
        read_input("unheard-of://a/b")


LINES = b"".join(b'{"text": "row %d"}\n' % row for row in range(3))


@pytest.mark.parametrize(
    ("name", "body"),
    [("a.parquet", parquet([[1], [2], [3]])), ("a.jsonl.gz", gzip.compress(LINES))],
    ids=["parquet", "gz"],
)
def test_an_outage_at_any_request_changes_nothing(s3, monkeypatch, name, body):
    monkeypatch.setattr("tokenmill.inputs.remote._FIRST_PAUSE_SECONDS", 0.001)
    s3.put(name, body)
    expected = read_input(f"s3://prompts/{name}")
    s3.fail_each_request(times=2)
    assert read_input(f"s3://prompts/{name}") == expected and len(expected) == 3
    assert s3.num_failed >= 6


def test_a_long_outage_stops_a_job_that_has_begun_and_refuses_a_new_one(s3, tmp_path):
    s3.put("a.parquet", parquet([[1]]))
    new = make_job("s3://prompts/a.parquet", engine={"stall_seconds": 0.1})
    begun = make_job("s3://prompts/a.parquet", engine={"stall_seconds": 0.1}, output={"path": tmp_path})
    dataset = open_dataset(new)
    s3.is_down = True
    for read, error in [
        (lambda: next(dataset.windows()), StorageUnreachable),
        (lambda: open_dataset(begun), StorageUnreachable),
        (lambda: open_dataset(new), InvalidJob),
    ]:
        with pytest.raises(error, match=r"s3://prompts/a.parquet could not be reached for 0.1 s .*507"):
            read()


def test_a_refusal_is_not_waited_out(s3, caplog):
    s3.is_down, s3.status = True, "403 Forbidden"
    with pytest.raises(InvalidJob, match="ACCESS_DENIED"):
        read_input("s3://prompts/a.parquet")
    assert "Trying again" not in caplog.text


def test_a_dataset_on_the_hub_is_read_at_one_commit(hub):
    shards = {f"data/train-{row}.parquet": parquet([[row + 1]]) for row in range(2)}
    first = hub.push("datasets/owner/set", shards | {"data/test-0.parquet": parquet([[9]]), "README.md": b"Hello"})
    dataset = open_dataset(make_job("hf://datasets/owner/set/data/train-*.parquet"))
    hub.push("datasets/owner/set", {"data/train-0.parquet": parquet([[7]])})

    expected = [{"row": row, "input_ids": [row + 1]} for row in range(2)]
    assert [file.name for file in dataset.files] == ["train-0.parquet", "train-1.parquet"]
    assert next(dataset.windows()).to_pylist() == expected
    assert read_input(f"hf://datasets/owner/set@{first}/data/train-*") == expected
    assert read_input("hf://datasets/owner/set") == [{"row": 0, "input_ids": [7]}]
    for wrong, cause in [("other", "no such dataset"), ("set@v2", "no revision v2"), ("set/dta", "Did you mean data")]:
        with pytest.raises(InvalidJob, match=cause):
            read_input(f"hf://datasets/owner/{wrong}")
