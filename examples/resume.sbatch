#!/bin/bash
# Runs a command that can resume, and requeues the job before its time limit:
#     sbatch examples/resume.sbatch itm train store/ --out run/
#SBATCH --job-name=itm
#SBATCH --gpus=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=32G
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -um # With -m, the command has its own process group, so a signal to job %1 also reaches its children.

# USR1 announces the time limit. TERM means preemption, after which SLURM requeues the job itself, or scancel.
# `itm train` handles TERM by finishing its step and saving a checkpoint.
is_time_limit=false
trap 'is_time_limit=true; kill -TERM %1' USR1
trap 'kill -TERM %1' TERM

"${@:?Give the command to run}" &
command_pid=$!
while kill -0 "$command_pid" 2>/dev/null; do
    wait "$command_pid" # A trapped signal makes this return early.
done
wait "$command_pid"
exit_code=$?

if "$is_time_limit" && ((exit_code != 0)); then
    scontrol requeue "${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}"
fi
exit "$exit_code"
