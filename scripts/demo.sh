#!/bin/sh
# Set up, and pretrain a small encoder on text that comes with Python. Options go to `multicourse pretrain`.
set -eu
root="$(dirname "$0")/.."
sh "$root/scripts/setup.sh"
exec "$root/.venv/bin/multicourse" pretrain "$@"
