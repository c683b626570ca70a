#!/usr/bin/env bash
# sbatch training/train.slurm train DATA --out RUN
# sbatch training/train.slurm reconstruct PARTICLES --out RUN
# A job that is preempted goes back into the queue, and resumes when it starts again.
#SBATCH --nodes=2 --ntasks-per-node=1 --gpus-per-node=4 --cpus-per-task=16
#SBATCH --time=12:00:00 --requeue --open-mode=append
set -euo pipefail

MAIN_HOST=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MAIN_HOST
# Some versions of srun do not inherit --cpus-per-task from sbatch, and would give each task one core.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit \
  bash -c 'exec accelerate launch --config_file training/accelerate/many-nodes.yaml \
  --num_machines "$SLURM_NNODES" --num_processes "$((SLURM_NNODES * SLURM_GPUS_ON_NODE))" \
  --machine_rank "$SLURM_NODEID" --main_process_ip "$MAIN_HOST" --main_process_port 29500 -m nuvit_hf "$@"' nuvit "$@"
