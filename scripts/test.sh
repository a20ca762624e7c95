#!/usr/bin/env bash
# The cluster's tests often wait for processes, so the others use the cores meanwhile.
set -euo pipefail
cd "$(dirname "$0")/.."

log=$(mktemp)
nice -n 10 .venv/bin/pytest -p no:cacheprovider --timeout 900 tests/core tests/gpu >"$log" 2>&1 &
core=$!
status=0
.venv/bin/pytest tests/cluster || status=$?
wait "$core" || status=$?
cat "$log"
rm "$log"
exit "$status"
