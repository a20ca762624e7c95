#!/usr/bin/env bash
# The cluster's tests often wait for processes, so lint and the other tests use the cores meanwhile.
# Any arguments are one more command to run beside them.
set -euo pipefail
cd "$(dirname "$0")/.."

pytest=(.venv/bin/pytest -p no:cacheprovider -m "not slow")
logs=$(mktemp -d)
trap 'rm -r "$logs"' EXIT

nice -n 15 make lint >"$logs/1" 2>&1 &
others=($!)
nice -n 15 "${pytest[@]}" --timeout 900 --ignore tests/cluster >"$logs/2" 2>&1 &
others+=($!)
"${@:-true}" >"$logs/3" 2>&1 &
others+=($!)

status=0
"${pytest[@]}" tests/cluster || status=$?
for other in "${others[@]}"; do
  wait "$other" || status=$?
done
cat "$logs"/*
exit "$status"
