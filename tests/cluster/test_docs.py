"""The commands of the pages on Slurm and benchmarks, as they stand, on a quicker model."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.jobs import ECHO, environment, read_stats, write_job
from support.slurm import slurm  # noqa: F401

ROOT = Path(__file__).parents[2]


@pytest.fixture
def checkout(tmp_path, tiny_model):
    job = write_job(tmp_path / "jobs", 16, engine={"model": tiny_model, "backend": ECHO})
    job.rename(job.with_name("quickstart.yaml"))
    shutil.copy(ROOT / "jobs/slurm.yaml", job.parent)
    shutil.copytree(ROOT / "slurm", tmp_path / "slurm")
    return tmp_path


def shell(page, folder):
    """The arguments with which `subprocess.run` runs every shell block of a page."""
    script = "".join(re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL))
    variables = environment()
    variables["PATH"] = f"{Path(sys.executable).parent}:{variables['PATH']}"
    return ["bash", "-ex", "-c", script.replace("/tmp/local-slurm", str(folder / "c"))], {
        "cwd": folder,
        "env": variables,
    }


@pytest.mark.slurm
def test_slurm_and_mpi(checkout, slurm):
    argv, options = shell("slurm-and-mpi.md", checkout)
    slurm.run(*argv, timeout=300, **options)
    submitted, *_ = slurm.run("squeue", "--noheader", "--states=all", "--sort=i", "--format=%i").stdout.split()
    assert slurm.wait_for_end(submitted) == "COMPLETED"
    assert read_stats(checkout / "jobs/out")["complete"] and read_stats(checkout / "out/slurm")["complete"]


def test_bench_and_tune(checkout):
    argv, options = shell("bench-and-tune.md", checkout)
    result = subprocess.run(argv, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    assert (checkout / "bench.json").exists() and (checkout / "fast.yaml").exists()
