#!/usr/bin/env bash
# Convert on a running Ray cluster:
#
#   scripts/convert_ray.sh head:6379 videos /mnt/raw s3://bucket/videos --optimize --short-side 256
#
# To make a cluster, install shardflow[ray] on every machine, in a network that you trust, and run
#
#   ray start --head --port 6379      on one machine
#   ray start --address head:6379     on each of the others
#
# Run this on one of them. All must see the sources at one path, and be able to write to the destination.
set -euo pipefail

if (($# < 4)); then
    echo "usage: $0 ADDRESS FORMAT SOURCE DEST [options of shardflow convert]" >&2
    exit 2
fi

# Ray repeats the tasks of a lost machine. If this command is itself cut off, run it again.
exec shardflow convert "${@:2}" --ray "$1"
