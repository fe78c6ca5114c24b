"""An export reaches a URL whole or not at all."""

import io
import json
import os

import fsspec
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.memory import MemoryFile

from support import store
from support.jobs import tokenmill
from support.s3 import s3  # noqa: F401
from tokenmill import export_results
from tokenmill.errors import InvalidJob, JobFailed
from tokenmill.store.folder import OutputFolder

LINES = store.result_lines(range(40))


@pytest.fixture
def out(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store.run(tmp_path / "out", 40)
    return tmp_path / "out"


def test_s3(out, s3):
    def keys():
        return [each["Key"] for each in s3.client.list_objects_v2(Bucket="prompts")["Contents"]]

    assert "to s3://prompts/my set/all.parquet, " in tokenmill("export", out, "s3://prompts/my set/all.parquet")
    body = s3.client.get_object(Bucket="prompts", Key="my set/all.parquet")["Body"].read()
    assert pq.read_table(io.BytesIO(body)).to_pylist() == LINES
    with pytest.raises(InvalidJob, match="exists"):
        export_results(out, "s3://prompts/my set/all.parquet")
    with pytest.raises(JobFailed, match="cannot write to s3://no-bucket/all"):
        export_results(out, "s3://no-bucket/all.parquet")

    part = OutputFolder(out).parts()[-1]  # so that the export fails half way
    stat = part.stat()
    part.write_bytes(part.read_bytes().replace(b"parquet-cpp", b"parquet-CPP"))
    os.utime(part, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    with pytest.raises(JobFailed, match="is damaged"):
        export_results(out, "s3://prompts/all.parquet")
    assert keys() == ["my set/all.parquet"] and os.listdir() == ["out"]


def test_other_urls(out, monkeypatch):
    memory, folder = fsspec.filesystem("memory"), f"/{out.parent.name}"
    export_results(out, f"memory:/{folder}/all.jsonl")
    export_results(out, (out.parent / "all.jsonl").as_uri())
    whole = memory.cat(f"{folder}/all.jsonl")
    assert list(map(json.loads, whole.splitlines())) == LINES and whole == (out.parent / "all.jsonl").read_bytes()

    def cut_link(file, data):
        io.BytesIO.write(file, bytes(data)[:100])
        raise ConnectionResetError("the link is cut")

    monkeypatch.setattr(MemoryFile, "write", cut_link)
    with pytest.raises(JobFailed, match="the link is cut"):
        export_results(out, f"memory:/{folder}/all.jsonl", overwrite=True)
    assert memory.cat(folder, recursive=True, on_error="omit") == {f"{folder}/all.jsonl": whole}
    with pytest.raises(InvalidJob, match="cannot export to unheard-of://a/b"):
        export_results(out, "unheard-of://a/b.jsonl")
