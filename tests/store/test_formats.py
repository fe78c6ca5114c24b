"""Every release opens the output folders of earlier ones.

formats/version-1 was written by 0.1.0 in two attempts, and version-1.jsonl is its export. It stopped
formats/version-1-unfinished after 23 of 40 rows. Never write them again.
"""

import json
import shutil
from pathlib import Path

import pytest

from support import store
from support.jobs import read_rows, read_stats, tokenmill
from tokenmill import read_results
from tokenmill.cluster.placement import RankHost
from tokenmill.errors import InvalidJob
from tokenmill.job.load import load_job
from tokenmill.runtime.options import RunOptions
from tokenmill.runtime.preflight import preflight
from tokenmill.store.attempt import begin_attempt
from tokenmill.store.folder import OutputFolder
from tokenmill.store.verify import verify_output

FORMATS = Path(__file__).parent / "formats"


@pytest.fixture
def out(tmp_path):
    return shutil.copytree(FORMATS / "version-1", tmp_path / "out")


def json_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def test_version_1_opens(out, tmp_path):
    lines, stats = json_lines(FORMATS / "version-1.jsonl"), json.loads((out / "stats.json").read_text())
    assert "3 rows and 6 samples, each once, in 2 parts; 1 error row" in tokenmill("verify", out)
    status = json.loads(tokenmill("status", out, "--json"))
    assert [status[key] for key in ("state", "rows", "error_rows", "attempt")] == ["complete", 3, 1, 2]
    assert status["output_tokens_per_second"] == pytest.approx(stats["output_tokens_per_second"])
    tokenmill("export", out, tmp_path / "all.jsonl")
    assert json_lines(tmp_path / "all.jsonl") == lines
    assert [(each.output_text, each.top_ids, each.source["topic"]) for each in read_results(out)] == [
        (line["output_text"], line["top_ids"], line["topic"]) for line in lines
    ]
    assert "1 row failed (null_prompt: 1)" in tokenmill("report", out)


@pytest.fixture
def unfinished(tmp_path):
    """Its job file. The weights are large enough for version 1 to have only sampled them."""
    folder = shutil.copytree(FORMATS / "version-1-unfinished", tmp_path / "job")
    (folder / "model/model.safetensors").write_bytes(bytes(range(256)) * 20480)
    return folder / "job.yaml"


def rows_left(job_file, *overrides):
    job = load_job(job_file, overrides)
    ready = preflight(job, RunOptions(), [RankHost("here")])
    with begin_attempt(job, ready.fingerprint, ready.dataset.num_rows, 1) as attempt:
        return store.missing_rows(attempt).tolist()


def test_an_unfinished_version_1_resumes_with_no_row_run_twice(unfinished):
    out = unfinished.parent / "out"
    before = store.snapshot(out / "data")
    tokenmill("run", unfinished)
    assert before.items() < store.snapshot(out / "data").items()
    assert [(line["row"], line["id"]) for line in read_rows(out)] == [(row, row) for row in range(40)]
    assert [each["rows"] for each in read_stats(out)["attempts"]] == [23, 17]
    assert read_stats(out)["counters"]["generated_tokens"] == 17 * 8
    assert verify_output(OutputFolder(out))[1] == []

    with (unfinished.parent / "model/model.safetensors").open("r+b") as weights:
        weights.seek(100_000)  # between two of the samples
        weights.write(b"edit")
    with pytest.raises(InvalidJob, match=r"model\.safetensors has changed"):
        rows_left(unfinished)


def test_a_change_to_an_unfinished_version_1_is_judged_as_any_other(unfinished):
    (unfinished.parent / "prompts/b.parquet").rename(unfinished.parent / "b.parquet")
    shutil.copy(unfinished.parent / "prompts/a.parquet", unfinished.parent / "prompts/b.parquet")
    with pytest.raises(InvalidJob, match=r"input file b\.parquet has changed"):
        rows_left(unfinished)
    (unfinished.parent / "b.parquet").replace(unfinished.parent / "prompts/b.parquet")
    redone = set(rows_left(unfinished, "input.too_long=error")) - set(range(23, 40))
    assert 2 in redone and 3 not in redone  # the one that was truncated, and a short one


def test_a_newer_version_is_refused_and_left_alone_wherever_it_keeps_its_results(out):
    (out / "manifest.json").write_text('{"format_version": 3}')
    (out / "data").rename(out / "elsewhere")
    before, refusal = store.snapshot(out), "has format version 3, and this tokenmill knows up to 2. Upgrade tokenmill"
    for command in (["verify", out], ["status", out], ["report", out], ["export", out, out / "all.csv"]):
        assert refusal in tokenmill(*command, status=2)
    for use in (read_results, lambda out: store.run(out, 3)):
        with pytest.raises(InvalidJob, match=refusal):
            use(out)
    assert store.snapshot(out) == before
