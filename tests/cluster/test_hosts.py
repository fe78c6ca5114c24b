"""One job across three separate hosts, whose network and clocks are not to be trusted."""

import time

import pytest

from support.hosts import NAMES, hosts  # noqa: F401
from support.jobs import assert_echoed, finish, read_stats, start_tokenmill, tokenmill, wait_until, write_job
from support.slurm import open_mpi  # noqa: F401
from tokenmill.cluster.mpi import find_mpi
from tokenmill.store.folder import OutputFolder

NUM_ROWS = 3000


@pytest.mark.parametrize("library", ["mpich", pytest.param("open_mpi", marks=[pytest.mark.openmpi, pytest.mark.slow])])
def test_a_cut_link_and_a_skewed_clock(hosts, tmp_path, request, library):
    mpi = find_mpi() if library == "mpich" else request.getfixturevalue("open_mpi")
    echo = {"rows_per_step": 4, "step_seconds": 0.5, "hurry_flag": tmp_path / "hurry"}
    job = write_job(tmp_path, NUM_ROWS, echo=echo, output={"commit_seconds": 0.2}, engine={"stall_seconds": 4})
    out, variables, started_at = OutputFolder(tmp_path / "out"), hosts.variables(beta=3600), time.monotonic()
    launcher = start_tokenmill("run", job, launcher=hosts.mpirun(mpi), TMPDIR=str(tmp_path), **variables)

    def has_committed(rank):
        assert launcher.poll() is None, launcher.stdout.read()
        return any(out.data.glob(f"part-*-{rank:05d}-*"))

    wait_until(lambda: all(map(has_committed, range(3))))
    hosts.cut_off("gamma")
    assert "running" in tokenmill("status", out.path, launcher=hosts.on("beta"), **variables).splitlines()[0]

    (tmp_path / "hurry").touch()
    assert any("rank 2 on gamma" in line and "frozen" in line for line in launcher.stdout)
    assert any(line.startswith("Results") for line in launcher.stdout)
    if library == "mpich":  # Open MPI's mpirun goes on waiting for the lost host
        finish(launcher)

    assert_echoed(out.path, NUM_ROWS)
    stats = read_stats(out.path)
    assert [replica["node"] for replica in stats["attempts"][0]["replicas"]] == list(NAMES)
    assert 0 < stats["generation_seconds"] < stats["wall_seconds"] < time.monotonic() - started_at
