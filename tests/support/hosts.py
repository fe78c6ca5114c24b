"""Separate hosts on this machine, joined by a switch that reaches nothing else.

Each is a set of namespaces with its own address, name, boot id and /dev/shm, without which MPI would take them for one.
"""

import contextlib
import os
import shutil
import subprocess
import uuid

import psutil
import pytest

from support.jobs import environment
from support.slurm import unavailable

NAMES = ("alpha", "beta", "gamma")
_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"
_SSH = """#!/bin/bash
while [[ $1 == -* ]]; do shift; done
host=$1
shift
exec {folder}/$host/enter sh -c "$*"
"""
_ENTER = """#!/bin/bash
exec nsenter --target {pid} --net --uts --ipc --mount --wd="$PWD" "$@"
"""
# Under libfaketime, sleeps fail with EINVAL.
_SKEWED_CLOCK = """import socket, time
skew, now = {skews}.get(socket.gethostname(), 0), time.time_ns
time.time_ns = lambda: now() + skew * 10**9
time.time = lambda: time.time_ns() / 10**9
"""


class Hosts:
    def __init__(self, folder, stack):
        self._folder, self._stack = folder, stack
        addresses = {name: f"10.0.0.{number}" for number, name in enumerate(NAMES, 1)}
        table = "".join(f"{address} {name}\n" for name, address in (addresses | {"localhost": "127.0.0.1"}).items())
        (folder / "hosts").write_text(table)
        _write_script(folder / "ssh", _SSH.format(folder=folder))
        self._boot("switch")
        self._shell("switch", "ip link add bridge0 type bridge", "ip link set bridge0 up")
        for name, address in addresses.items():
            pid = self._boot(name)
            (folder / name / "boot_id").write_text(f"{uuid.uuid4()}\n")
            self._shell(
                "switch",
                f"ip link add {name} type veth peer name eth0 netns {pid}",
                f"ip link set {name} master bridge0 up",
            )
            self._shell(
                name,
                f"hostname {name}",
                f"ip address add {address}/24 dev eth0 && ip link set eth0 up && ip link set lo up",
                f"mount --bind {folder}/hosts /etc/hosts",
                f"mount --bind {folder}/{name}/boot_id /proc/sys/kernel/random/boot_id",
                "mount -t tmpfs tmpfs /dev/shm",
                "mount -t sysfs sysfs /sys",  # so that it lists this host's interfaces
            )

    def on(self, name):
        """The words that run a command on a host."""
        return [str(self._folder / name / "enter")]

    def mpirun(self, mpi):
        """The words that start a rank on each host."""
        places = ["--host" if mpi.is_open_mpi else "-hosts", ",".join(NAMES), "-n", str(len(NAMES))]
        return [*self.on(NAMES[0]), *mpi.launch(), *places]

    def variables(self, **skews):
        """The environment for commands on the hosts, some of whose clocks are ahead by these many seconds."""
        (self._folder / "sitecustomize.py").write_text(_SKEWED_CLOCK.format(skews=skews))
        return {
            "PYTHONPATH": f"{self._folder}:{environment()['PYTHONPATH']}",
            "HYDRA_LAUNCHER": "ssh",
            "HYDRA_LAUNCHER_EXEC": str(self._folder / "ssh"),
            "OMPI_MCA_plm_rsh_agent": str(self._folder / "ssh"),
            "OMPI_MCA_plm_rsh_no_tree_spawn": "1",
        }

    def cut_off(self, name):
        """Silently: its link stays up, and its packets vanish."""
        self._shell("switch", f"ip link set {name} nomaster")

    def _boot(self, name):
        """The namespaces last as long as a process is in them, so even a killed test leaves none."""
        argv = ["unshare", "--net", "--uts", "--ipc", "--mount", "sh", "-c", "echo up && exec cat"]
        init = self._stack.enter_context(subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        assert init.stdout.readline() == b"up\n"
        self._stack.callback(_power_off, init.pid)
        (self._folder / name).mkdir()
        _write_script(self._folder / name / "enter", _ENTER.format(pid=init.pid))
        return init.pid

    def _shell(self, name, *commands):
        subprocess.run([*self.on(name), "sh", "-c", " && ".join(commands)], env={"PATH": _PATH}, check=True)


def _write_script(path, text):
    path.write_text(text)
    path.chmod(0o755)


def _power_off(init):
    """Ends every process on the host, all of which its test started."""
    namespace = os.readlink(f"/proc/{init}/ns/net")
    for process in psutil.process_iter():
        with contextlib.suppress(OSError, psutil.Error):
            if process.pid != init and os.readlink(f"/proc/{process.pid}/ns/net") == namespace:
                process.kill()


def require_namespaces():
    if subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode:
        unavailable("needs root, with the right to make namespaces")


@pytest.fixture
def hosts(tmp_path):
    require_namespaces()
    if not shutil.which("ip", path=_PATH):
        unavailable("needs ip (on Debian and Ubuntu, the package iproute2)")
    (folder := tmp_path / "hosts").mkdir()
    with contextlib.ExitStack() as stack:
        yield Hosts(folder, stack)
