import pytest

from support.hosts import require_namespaces
from support.jobs import tokenmill, write_job


@pytest.mark.parametrize(
    ("limit", "cause"),
    [
        ("ulimit -n 12", "`ulimit -n` allows 12 open files"),
        ("ulimit -v 2000000", "`ulimit -v` allows 1.9 GiB"),
        ("mount -t tmpfs -o size=1M tmpfs /dev/shm", "/dev/shm has 1.0 MiB free"),
        ("mount -t tmpfs -o size=8M tmpfs /dev/shm", "/dev/shm has 8.0 MiB free, and MPI needs 10.5"),
    ],
)
def test_a_limit_that_is_too_low_is_named_before_anything_starts(tmp_path, limit, cause):
    launcher = ["bash", "-c", f'{limit} && exec "$@"', "bash"]
    if limit.startswith("mount"):
        require_namespaces()
        launcher = ["unshare", "--mount", *launcher]
    (line,) = tokenmill("run", write_job(tmp_path, replicas=2), launcher=launcher, status=1).splitlines()
    assert cause in line and not (tmp_path / "out").exists()
