#!/usr/bin/env bash
# Sets everything up, then generates a small video dataset, converts it and trains on two ranks.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
"$root/scripts/setup.sh"
exec "$root/.venv/bin/shardflow" demo "$@"
