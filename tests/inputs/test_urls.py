import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.data import make_job, read_input
from tokenmill.errors import InvalidJob
from tokenmill.inputs.dataset import open_dataset


def parquet(ids):
    buffer = io.BytesIO()
    pq.write_table(pa.table({"input_ids": ids}), buffer)
    return buffer.getvalue()


@pytest.fixture
def s3(monkeypatch, tmp_path):
    """A client of a local server, which the environment points to."""
    import boto3
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    endpoint = "http://{}:{}".format(*server.get_host_and_port())
    for name, value in {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": str(tmp_path / "none"),
        "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "none"),
    }.items():
        monkeypatch.setenv(name, value)
    yield boto3.client("s3", endpoint_url=endpoint)
    server.stop()


def test_s3(s3):
    s3.create_bucket(Bucket="prompts")
    for key, body in {
        "my set/k=a/0.parquet": parquet([[1], [2]]),
        "my set/k=b/0.parquet": parquet([[3]]),
        "my set/_SUCCESS": b"",
        "text.jsonl": b'{"text": "hello"}\n',
    }.items():
        s3.put_object(Bucket="prompts", Key=key, Body=body)

    expected = [{"row": row, "input_ids": [row + 1], "k": k} for row, k in enumerate("aab")]
    assert read_input("s3://prompts/my set/") == read_input("s3://prompts/my set/k=[ab]/*.parquet") == expected
    assert read_input("s3://prompts/text.jsonl") == [{"row": 0, "text": "hello"}]
    before = open_dataset(make_job("s3://prompts/text.jsonl")).fingerprint()
    s3.put_object(Bucket="prompts", Key="text.jsonl", Body=b'{"text": "hallo"}\n')
    assert open_dataset(make_job("s3://prompts/text.jsonl")).fingerprint() != before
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
