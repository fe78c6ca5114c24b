"""Input behind a URL is known by its bytes too, and its store is asked rather than read when nothing has changed."""

import json

import pytest
from fsspec.implementations.memory import MemoryFileSystem

from support.hub import hub  # noqa: F401
from support.jobs import read_rows, write_job
from support.resumes import SENSITIVE, digested, run_here  # noqa: F401
from support.s3 import s3  # noqa: F401
from tokenmill.errors import InvalidJob


def lines(*ids):
    return "".join(json.dumps({"input_ids": [each]}) + "\n" for each in ids).encode()


def make_job(folder, url):
    job = write_job(folder, 1, input={"path": url}, engine={"backend": SENSITIVE})
    (folder / "model/model.safetensors").write_bytes(b"weights")
    return job


def test_s3(tmp_path, s3, digested):
    s3.put("set/b.jsonl", lines(3, 4))
    job = make_job(tmp_path, "s3://prompts/set")
    run_here(job)
    s3.put("set/a.jsonl", lines(5))
    assert run_here(job) == [2]
    assert [name for name in digested if name.endswith(".jsonl")] == ["b.jsonl", "a.jsonl"]
    s3.put("set/b.jsonl", lines(4, 3))  # within the same second, as a rule
    with pytest.raises(InvalidJob, match=r"input file b\.jsonl has changed"):
        run_here(job)


def test_a_dataset_on_the_hub_grows_by_a_commit(tmp_path, hub, digested):
    hub.push("datasets/some/prompts", {"b.jsonl": lines(3, 4)})
    job = make_job(tmp_path, "hf://datasets/some/prompts")
    run_here(job)
    hub.push("datasets/some/prompts", {"a.jsonl": lines(5), "b.jsonl": lines(3, 4)})
    assert run_here(job) == [2]
    assert [name for name in digested if name.endswith(".jsonl")] == ["b.jsonl", "a.jsonl"]
    assert [line["input_ids"] for line in read_rows(tmp_path / "out")] == [[3], [4], [5]]


def test_a_store_that_gives_no_version_is_read_at_each_start(tmp_path, monkeypatch):
    memory, path, info = MemoryFileSystem(), f"/{tmp_path.name}/a.jsonl", MemoryFileSystem.info
    monkeypatch.setattr(MemoryFileSystem, "info", lambda *arguments: info(*arguments) | {"created": None})
    memory.pipe(path, lines(3, 4))
    job = make_job(tmp_path, f"memory:/{path}")
    run_here(job, "input.limit=1")
    memory.pipe(path, lines(4, 3))
    with pytest.raises(InvalidJob, match=r"input file a\.jsonl has changed"):
        run_here(job)
    memory.pipe(path, lines(3, 4))
    assert run_here(job) == [1]
