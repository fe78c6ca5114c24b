"""The package as users install it, run from outside the checkout with no environment activated."""

import json
import os
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

import tokenmill
from support.jobs import read_stats, write_job

ROOT = Path(__file__).parents[2]


def run(*argv, **options):
    result = subprocess.run(argv, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def make_environment(folder):
    venv.create(folder)
    return folder / "bin/python"


def install(python, *arguments):
    return run(sys.executable, "-m", "pip", "--python", python, "install", "--quiet", *arguments)


def assert_runs_a_job(python, folder, model):
    job = write_job(folder, 12, engine={"model": model, "device": "cpu"}, replicas=2)
    bare = {"cwd": folder, "env": {"PATH": "/usr/bin:/bin", "HOME": os.environ["HOME"]}}
    source = run(python, "-c", "import tokenmill; print(tokenmill.__file__)", **bare)
    assert Path(source).is_relative_to(python.parents[1])
    assert run(python.with_name("tokenmill"), "--version", **bare) == f"tokenmill {tokenmill.__version__}\n"
    assert "--retry-errors" in run(python.with_name("tokenmill"), "run", "--help", **bare)
    run(python.with_name("tokenmill"), "run", job, **bare)
    stats = read_stats(folder / "out")
    assert (stats["rows"], stats["error_rows"], len(stats["attempts"][0]["replicas"])) == (12, 0, 2)
    assert (folder / "out/report.html").exists()
    assert "--mpi=pmi2" in run(python.with_name("tokenmill"), "submit", job, "--dry-run", **bare)


def test_a_wheel_runs_a_job(tmp_path, quick_model):
    """It borrows its dependencies, apart from MPICH, from the environment of the tests."""
    run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    assert all(name.startswith("tokenmill") for name in zipfile.ZipFile(wheel).namelist())
    python = make_environment(tmp_path / "env")
    install(python, "--no-deps", wheel, "mpich")
    (packages,) = tmp_path.glob("env/lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert_runs_a_job(python, tmp_path / "elsewhere", quick_model)


@pytest.mark.slow
def test_pip_installs_the_local_extra_from_git(tmp_path, tiny_model):
    """The last commit, with all its dependencies, and with the release of torch that is at hand."""
    import torch

    python = make_environment(tmp_path / "env")
    source = ROOT.as_uri().replace("file://", "file://localhost")  # older releases of pip insist on a host
    install(python, f"tokenmill[local] @ git+{source}", f"torch=={torch.__version__.partition('+')[0]}")
    assert_runs_a_job(python, tmp_path / "elsewhere", tiny_model)


@pytest.mark.slow
def test_a_job_runs_on_the_oldest_declared_versions(tmp_path, tiny_model):
    """Each requirement of `tokenmill[local]` is at its lower bound, and what those require is at its newest."""
    python = make_environment(tmp_path / "env")
    (package,) = json.loads(install(python, "--no-deps", "--report=-", ROOT))["install"]
    floors = {}
    for requirement in map(Requirement, package["metadata"]["requires_dist"]):
        if requirement.marker is None or requirement.marker.evaluate({"extra": "local"}):
            (floor,) = (Version(bound.version) for bound in requirement.specifier if bound.operator == ">=")
            floors[requirement.name] = max(floor, floors.get(requirement.name, floor))
    assert {"typer", "torch"} <= floors.keys()
    install(python, *(f"{name}=={floor}" for name, floor in floors.items()))
    assert_runs_a_job(python, tmp_path / "elsewhere", tiny_model)
