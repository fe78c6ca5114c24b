# The cluster of slurm/local-cluster.sh. Its GPUs are divided like real ones, but the model runs on the CPU.
engine:
  dtype: float32
slurm:
  nodes: 2
  gpus_per_node: 1
  time: 0:30:00
