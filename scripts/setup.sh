#!/usr/bin/env bash
# Installs shardflow from this checkout into .venv, with the extras named, as in: scripts/setup.sh s3,ray
set -euo pipefail
cd "$(dirname "$0")/.."
[ -x .venv/bin/pip ] || "${PYTHON:-python3}" -m venv .venv
.venv/bin/pip install --quiet --disable-pip-version-check --editable ".${1:+[$1]}"
