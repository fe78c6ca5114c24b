"""Every release opens the output folders of earlier ones.

formats/version-1 was written by 0.1.0 in two attempts, and version-1.jsonl is its export. Never write them again.
"""

import json
import shutil
from pathlib import Path

import pytest

from support import store
from support.jobs import tokenmill
from tokenmill import read_results
from tokenmill.errors import InvalidJob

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


def test_a_newer_version_is_refused_and_left_alone_wherever_it_keeps_its_results(out):
    (out / "manifest.json").write_text('{"format_version": 2}')
    (out / "data").rename(out / "elsewhere")
    before, refusal = store.snapshot(out), "has format version 2, and this tokenmill knows only 1. Upgrade tokenmill"
    for command in (["verify", out], ["status", out], ["report", out], ["export", out, out / "all.csv"]):
        assert refusal in tokenmill(*command, status=2)
    for use in (read_results, lambda out: store.run(out, 3)):
        with pytest.raises(InvalidJob, match=refusal):
            use(out)
    assert store.snapshot(out) == before
