"""The machines under a job: MPI, GPUs, where each engine runs and how it starts, and Slurm."""
