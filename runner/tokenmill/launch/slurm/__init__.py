"""`tokenmill submit`: the batch script that starts a job's ranks under Slurm."""
