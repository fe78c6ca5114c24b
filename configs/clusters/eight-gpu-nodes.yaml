# Whole nodes of eight GPUs, four hours at a time. A job adds `nodes`, and its site's `partition` and `account`.
slurm:
  gpus_per_node: 8
  memory: 0
  time: 4:00:00
  options: [--exclusive]
