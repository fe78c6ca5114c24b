"""The README's commands and job run as they stand, on a quicker model, and the manual's links lead somewhere."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.jobs import ECHO, environment, read_stats, tokenmill
from support.models import SMOLLM

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text()


def test_the_commands(tmp_path, tiny_model):
    for folder in ("jobs", "configs"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    job = tmp_path / "jobs/synthetic-data.yaml"
    job.write_text(job.read_text().replace(SMOLLM, f"{tiny_model}\n  backend: {ECHO}"))
    (script,) = re.findall(r"```sh\n(tokenmill .*?)```", README, re.DOTALL)
    variables = environment()
    variables["PATH"] = f"{Path(sys.executable).parent}:{variables['PATH']}"
    result = subprocess.run(["bash", "-e", "-c", script], cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "#SBATCH" in result.stdout
    lines = (tmp_path / "out/synthetic-data.jsonl").read_text().splitlines()
    assert len(lines) == read_stats(tmp_path / "out/synthetic-data")["samples"] > 0


def test_the_job(tmp_path):
    (tmp_path / "prompts").mkdir()
    shutil.copy(ROOT / "jobs/inputs/quickstart.parquet", tmp_path / "prompts")
    (tmp_path / "job.yaml").write_text(*re.findall(r"```yaml\n(.*?)```", README, re.DOTALL))
    tokenmill("run", tmp_path / "job.yaml", "--set", f"engine.backend={ECHO}")
    assert read_stats(tmp_path / "out/answers")["complete"]


@pytest.mark.parametrize(
    "page", [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_links(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
