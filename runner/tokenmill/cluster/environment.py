"""The environment of a child that is to have an MPI world of its own."""

import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

# A child that inherits these takes itself for a member of its parent's world, and fails or hangs in MPI_Init.
_OF_THE_LAUNCHER = re.compile(
    r"OMPI_|PMIX?_|PRTE_|ORTE_|HYDRA_|HYDI_|MPI_(LOCAL|APPNUM|UNIVERSE)|OPAL_USER|SLURMD?_|SRUN_|MPIR_CVAR_CH3_INTERF"
)
# These share those prefixes, but are a site's settings or name the job, and no launcher acts on them.
_OF_THE_SITE = re.compile(
    r"(OMPI|PRTE)_MCA_(btl|pml|mtl|coll|osc|oob|opal|mca_base|plm_rsh|plm_ssh)|PMIX_MCA_(gds|psec)$|"
    r"(PMIX_INSTALL|PRTE)_PREFIX$|HYDRA_(LAUNCHER|IFACE)|"
    r"SLURM_(CONF|CONF_SERVER|CLUSTER_NAME|JOB_ID|RESTART_COUNT)$|SLURMD_NODENAME$"
)

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
# Each library ignores the other's variables.
ONE_HOST_SETTINGS = {
    "UCX_TLS": "self,sm",  # MPICH's transport would otherwise listen on every interface
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_oob_tcp_if_include": LOOPBACK,
    "OMPI_MCA_plm_rsh_agent": "/bin/false : /usr/bin/false",  # mpiexec insists on finding ssh, even for one host
    "OMPI_MCA_ess_singleton_isolated": "1",  # without a launcher, start no daemon either
}


@dataclass(frozen=True)
class Command:
    """What `subprocess.Popen` needs. The environment is complete."""

    argv: list[str]
    environment: dict[str, str]


def clean_environment() -> dict[str, str]:
    """This process's environment without the traces of its launcher."""
    return {
        name: value
        for name, value in os.environ.items()
        if _OF_THE_SITE.match(name) or not _OF_THE_LAUNCHER.match(name)
    }


def scratch_settings(scratch: Path) -> dict[str, str]:
    """Gather what a killed Open MPI or vLLM leaves behind in one folder, which its owner removes."""
    return {
        "OMPI_MCA_orte_tmpdir_base": str(scratch),
        "PRTE_MCA_prte_tmpdir_base": str(scratch),
        "OMPI_MCA_btl_vader_backing_directory": str(scratch),
        "VLLM_RPC_BASE_PATH": str(scratch),
    }
