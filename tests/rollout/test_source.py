"""What is read of a rollout before it runs, and what is refused."""

import sys
import textwrap

import pytest

from support.jobs import write_job
from tokenmill.errors import InvalidJob
from tokenmill.job.load import load_job
from tokenmill.rollout.options import Usage
from tokenmill.rollout.source import read_source
from tokenmill.rollout.worker import load_function
from tokenmill.tools.check.findings import check_job

RECORD = "import typing\nclass Line(typing.TypedDict):\n    text: str\n"


@pytest.fixture
def source_of(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))

    def source_of(code):
        (tmp_path / "f.py").write_text(RECORD + textwrap.dedent(code))
        return read_source(f"{tmp_path}/f.py:run")

    yield source_of
    sys.modules.pop("__rollout__", None)


def test_the_users_own_modules_are_found_and_no_others(tmp_path, monkeypatch):
    files = {
        "pack/__init__.py": "",
        "pack/main.py": "import json, numpy, datasets\nfrom . import near\ndef run():\n    import far",
        "pack/near.py": "from .deep.end import x",
        "pack/deep/end.py": "from .. import main",
        "pack/unused.py": "",
        "far.py": "",
        "json.py": "",
        "datasets/train.csv": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    assert set(read_source("pack.main:run").files) == {
        "pack",
        "pack.main",
        "pack.near",
        "pack.deep",
        "pack.deep.end",
        "far",
    }


def test_the_code_runs_as_it_was_read(tmp_path, source_of):
    source = source_of("async def run(row, llm: 'OnlyForTypeCheckers') -> 'Line | None': ...")
    (tmp_path / "saved.json").write_text(source.model_dump_json())
    (tmp_path / "f.py").unlink()
    assert load_function(read_source(f"{tmp_path}/saved.json:run"))[1].schema.names == ["text"]


def test_a_file_saved_on_windows_is_the_same_code(tmp_path, source_of):
    clean = source_of("é = 1\n")
    (tmp_path / "f.py").write_text(RECORD + "é = 1\n", encoding="utf-8-sig", newline="\r\n")
    assert read_source(f"{tmp_path}/f.py:run") == clean


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("async def other(row, llm) -> Line: ...", "has no function run"),
        ("def run(row, llm) -> Line: ...", "should be an `async def`"),
        ("async def run(row) -> Line: ...", "should take two arguments"),
        ("async def run(row, llm): ...", "needs a return annotation"),
        ("async def run(row, llm) -> Line", r"f.py is not valid Python: .* line 4"),
    ],
)
def test_what_is_no_rollout_is_refused(source_of, code, message):
    with pytest.raises(InvalidJob, match=message):
        load_function(source_of(code))


@pytest.mark.parametrize(
    ("body", "columns", "scores"),
    [
        ("await m.generate(row['choices'], top_k=2); sorted(row, seed=1); rewards.score(row)", {"top_k"}, False),
        ("await a(m)\nasync def a(m): m.generate(n=2)\nasync def b(m): m.score(stop='')", {"n"}, False),
        ("await m.generate(row, **{'n': 2}, **dict(top_p=1))", {"n", "top_p"}, False),
        ("await partial(m.generate, temperature=1)(row); await m.score(row, 'a')", {"temperature"}, True),
    ],
)
def test_the_engine_is_loaded_for_the_options_in_the_source(source_of, tmp_path, body, columns, scores):
    usage = Usage.of(source_of(f"async def run(row, m) -> Line: {body}"))
    sampling = usage.sampling(load_job(write_job(tmp_path)).sampling)
    assert (set(sampling.columns), usage.scores) == (columns, scores)


@pytest.mark.parametrize(
    ("code", "settings", "message"),
    [
        ("await llm.generate(row, temprature=1)", {}, "f.py:4: temprature is neither .* Did you mean temperature"),
        ("await llm.generate(row, logprobs=True)", {}, "Set sampling.logprobs in the job file"),
        ("...\nimport nowhere", {}, "importing it raised ModuleNotFoundError: .*nowhere.*, at f.py:5"),
        ("...", {"input": {"column": "input_ids"}}, "input.column: remove it"),
        ("...", {"sampling": {"n": {"column": "input_ids"}}}, "sampling.n: a rollout"),
        ("...", {"rollout": "f.py"}, "file.py:function"),
        ("...", {"rollout": "g.py:run"}, "cannot read .*g.py"),
    ],
)
def test_check_refuses(source_of, tmp_path, code, settings, message):
    source_of(f"async def run(row, llm) -> Line: {code}")
    with pytest.raises(InvalidJob, match=message):
        check_job(load_job(write_job(tmp_path, **{"rollout": "f.py:run"} | settings)))
