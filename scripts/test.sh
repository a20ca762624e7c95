#!/usr/bin/env bash
# Runs lint and the tests in three lanes, as clusters often wait for processes.
# Any arguments are a command that goes first in the lane of the tests that kill things.
set -euo pipefail
cd "$(dirname "$0")/.."

pytest=(.venv/bin/pytest -p no:cacheprovider -m "not slow")
killing=(tests/cluster/test_{faults,local_cluster}.py)
logs=$(mktemp -d)
trap 'rm -r "$logs"' EXIT

{
  status=0
  nice -n 10 make lint || status=$?
  nice -n 10 "${pytest[@]}" --timeout 900 tests/core tests/gpu || status=$?
  exit "$status"
} >"$logs/core" 2>&1 &
core=$!
{
  status=0
  "${@:-true}" || status=$?
  "${pytest[@]}" "${killing[@]}" || status=$?
  exit "$status"
} >"$logs/faults" 2>&1 &
faults=$!

status=0
"${pytest[@]}" tests/cluster "${killing[@]/#/--ignore=}" || status=$?
wait "$faults" || status=$?
wait "$core" || status=$?
cat "$logs/faults" "$logs/core"
exit "$status"
