#!/bin/bash
# Run this on every node. The first node's address is the same for all, and NODE_RANK counts from 0:
#   FIRST_NODE=10.0.0.1 NODES=2 NODE_RANK=0 scripts/launch_node.sh DATASET --global-batch-size 256
# After a crash, run it again on any number of nodes whose ranks divide the global batch size.
set -euo pipefail

exec torchrun \
    --nnodes "$NODES" \
    --node-rank "$NODE_RANK" \
    --nproc-per-node "${RANKS_PER_NODE:-gpu}" \
    --master-addr "$FIRST_NODE" \
    --master-port "${PORT:-29500}" \
    "$(dirname "$0")/train.py" "$@"
