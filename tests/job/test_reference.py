import json
import re
import shlex
from pathlib import Path

import jsonschema
import pytest

from support.jobs import tokenmill
from tokenmill.job.document import parse, read_file
from tokenmill.job.load import load_job
from tokenmill.job.reference import generated_files, json_schema

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "docs/job-file.md", ROOT / "docs/inputs-and-outputs.md"]


def blocks(language):
    return [block for page in PAGES for block in re.findall(f"```{language}\n(.*?)```", page.read_text(), re.DOTALL)]


def test_the_reference_and_the_json_schema_are_current():
    for path, text in generated_files(ROOT / "docs").items():
        assert path.read_text() == text, "run: python -m tokenmill.job.reference docs"


def test_every_setting_is_explained():
    for name, section in json_schema()["$defs"].items():
        assert [key for key, field in section["properties"].items() if "description" not in field] == [], name


@pytest.mark.parametrize("path", [*ROOT.glob("jobs/**/*.yaml"), *ROOT.glob("configs/**/*.yaml")], ids=lambda p: p.name)
def test_an_editor_accepts_our_files(path):
    schema = json.loads((ROOT / "docs/job.schema.json").read_text())
    jsonschema.Draft202012Validator(schema).validate(read_file(path).values)


@pytest.mark.parametrize(
    "wrong", [{"sampling": {"sed": 1}}, {"sampling": {"top_p": 2}}, {"input": {"too_long": "cut"}}]
)
def test_an_editor_flags_mistakes(wrong):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(wrong, json_schema())


def test_the_yaml_in_the_docs_loads(monkeypatch):
    monkeypatch.chdir(ROOT / "jobs")
    assert blocks("yaml")
    for block in blocks("yaml"):
        load_job({"extends": "quickstart.yaml"} | parse(block, "docs", Path.cwd()).values)


@pytest.mark.parametrize("command", "".join(blocks("sh")).splitlines())
def test_the_commands_in_the_docs_run(command, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert "First prompt" in tokenmill(*shlex.split(command)[1:])
