#!/bin/bash
# One allocation in a Pyxis container:  sbatch slurm/container.sbatch IMAGE FOLDER JOB
# FOLDER holds the job file, its input, its model and its output. To resume, submit it again.
# An engine across nodes needs the script of `tokenmill submit`, because a container has no srun.
#SBATCH --job-name=tokenmill
#SBATCH --nodes=2
#SBATCH --gres=gpu:4
#SBATCH --ntasks-per-node=4    # one for each replica
#SBATCH --cpus-per-task=4
#SBATCH --time=4:00:00

image=$1 folder=$2 job=$3

# NVIDIA's images come with Open MPI, hence pmix.
srun --mpi=pmix --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    --container-image="$image" --container-writable --container-mounts="$folder:$folder" \
    python3 -m tokenmill run "$job"
