# The quickstart on two Slurm nodes: `tokenmill submit jobs/slurm.yaml`.
extends: quickstart.yaml
output:
  path: ../out/slurm
slurm:
  nodes: 2
  gpus_per_node: 1
  time: 0:30:00
