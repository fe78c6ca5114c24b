#!/bin/bash
# A short script to start your own from:  sbatch slurm/bare.sbatch JOB OUT
# It drains and requeues before the time limit. That of `tokenmill submit` also survives lost ranks and preemption.
#SBATCH --job-name=tokenmill
#SBATCH --nodes=2
#SBATCH --gres=gpu:4
#SBATCH --ntasks-per-node=4    # one for each replica
#SBATCH --cpus-per-task=4
#SBATCH --time=4:00:00
#SBATCH --signal=B:USR1@120    # B: only this shell gets it
#SBATCH --requeue
#SBATCH --open-mode=append

job=$1 out=$2
state=$out/.tokenmill
mkdir -p "$state" && rm -f "$state/stop" "$state/exit-status"
export TOKENMILL_SUBMISSION=$SLURM_JOB_ID # has the ranks heed the stop file, and leave their exit status
trap 'touch "$state/stop"' USR1

# pmi2 goes with the MPICH wheel, and pmix with Open MPI.
srun --mpi=pmi2 --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    tokenmill run "$job" --set "output.path=$out" &
while kill -0 $! 2>/dev/null; do wait $!; done

status=$(cat "$state/exit-status") || status=1 # srun's own status is that of whichever rank it killed
if [[ $status == 75 && -e $state/stop ]]; then scontrol requeue "$SLURM_JOB_ID"; fi
exit "$status"
