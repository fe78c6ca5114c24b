"""What `tokenmill submit` asks of Slurm."""

from pydantic import PositiveInt

from tokenmill.job.section import Section


class Slurm(Section):
    """The allocation."""

    nodes: PositiveInt = 1
    """Nodes to ask for."""
