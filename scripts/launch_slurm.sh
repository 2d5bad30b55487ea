#!/bin/bash
# From the repository's root:
#   sbatch --nodes 4 scripts/launch_slurm.sh DATASET --global-batch-size 256 --checkpoint /shared/run.pt
# A requeued job resumes from the checkpoint.
#SBATCH --job-name=shardflow
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --requeue
set -euo pipefail

FIRST_NODE=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export FIRST_NODE NODES=$SLURM_JOB_NUM_NODES PORT=$((20000 + SLURM_JOB_ID % 10000))

# One torchrun on each node, whose ranks share out the task's cores for decoding.
srun --kill-on-bad-exit --cpus-per-task "$SLURM_CPUS_PER_TASK" \
    bash -c 'NODE_RANK=$SLURM_NODEID exec scripts/launch_node.sh "$@"' launch "$@"
