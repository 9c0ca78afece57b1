#!/usr/bin/env bash
# Runs a vidjax subcommand as a Slurm job with one task per GPU, and requeues it until it finishes.
#
#   sbatch --nodes=2 --ntasks-per-node=4 --gpus-per-node=4 --cpus-per-task=8 --time=4:00:00 \
#     launchers/slurm.sh train --config transrank --data /shared/k400 --workdir /shared/runs/a
#
# See docs/guides/slurm.md.
#
#SBATCH --job-name=vidjax
#SBATCH --signal=TERM@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

if (($# == 0)) || [[ -z ${SLURM_JOB_ID:-} ]]; then
  echo "Usage: sbatch [OPTIONS] slurm.sh train|evaluate|embed|extract [ARGUMENTS...]" >&2
  exit 2
fi

trap : TERM # The tasks also receive SIGTERM. This shell must wait while they save a checkpoint.

# The first task to exit must not kill the tasks that are still saving.
srun --kill-on-bad-exit=0 --wait=300 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
  vidjax "$1" --distributed "${@:2}"
status=$?

if ((status == 143)); then
  scontrol requeue Incomplete "$SLURM_JOB_ID" # Incomplete does not requeue a canceled job.
fi
exit "$status"
