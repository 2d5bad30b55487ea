#!/usr/bin/env bash
#SBATCH --job-name=shardflow-convert
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=32
#SBATCH --time=04:00:00
#SBATCH --requeue
#
# Start a Ray cluster on the job's nodes, and convert on it:
#
#   sbatch scripts/convert_slurm.sh videos /data/raw /data/shards --optimize --short-side 256
#
# Submit it from an environment that has shardflow[ray]. A job that is requeued or submitted again keeps
# the shards that are finished.
set -euo pipefail

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
port=$((20000 + SLURM_JOB_ID % 10000))
address="${nodes[0]}:$port"

# Keeps other users of these machines out of the cluster, with Ray 2.52 and later.
RAY_AUTH_TOKEN=$(python -c "import secrets; print(secrets.token_hex(32))")
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0

start_ray() {
    srun --nodes=1 --ntasks=1 --nodelist="$1" --cpus-per-task="$SLURM_CPUS_PER_TASK" \
        ray start --block --num-cpus="$SLURM_CPUS_PER_TASK" "${@:2}" &
}

start_ray "${nodes[0]}" --head --port="$port" --include-dashboard=false
head=$!
until ray status --address="$address" &>/dev/null; do
    kill -0 "$head" # ends the job if the head did not start
    sleep 2
done
for node in "${nodes[@]:1}"; do
    start_ray "$node" --address="$address"
done

# This script runs on the first node. The others take tasks as they join, and end with the job.
shardflow convert "$@" --ray "$address"
