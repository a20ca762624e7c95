#!/usr/bin/env bash
# Makes .venv if it is missing, and installs the given target in it. $PYTHON picks the interpreter.
set -euo pipefail
cd "$(dirname "$0")/.."

# find_python OLDEST_MINOR CANDIDATE...
# Ubuntu 22.04's python3.11 is a release candidate, and is passed over.
find_python() {
  for python in "${@:2}"; do
    if "$python" -c "import ensurepip, sys; v = sys.version_info
sys.exit(not (3, $1) <= v[:2] < (3, 13) or v[3] != 'final')" 2>/dev/null; then
      echo "$python"
      return
    fi
  done
  return 1
}

# Python 3.10 gets another build of Procgen, so it is taken only if $PYTHON names it.
system_python() { find_python 11 python3 python3.12 python3.11; }

# For Ubuntu 22.04, whose Python is too old, and Debian 13, whose Python is too new.
fetch_python() {
  echo "This system has no Python 3.11 or 3.12; fetching 3.12 through uv" >&2
  python3 -m venv .venv-uv && .venv-uv/bin/pip install --quiet uv >&2 || return 1
  .venv-uv/bin/uv python install --no-bin 3.12 >&2 && .venv-uv/bin/uv python find 3.12
}

fail() {
  printf '%s\n' "$@" >&2
  exit 1
}

if [ ! -x .venv/bin/pip ]; then
  if [ -n "${PYTHON:-}" ]; then
    python=$(find_python 10 "$PYTHON") ||
      fail "$PYTHON is not a release of Python 3.10, 3.11 or 3.12 with its venv module."
  else
    system_python >/dev/null || scripts/install-system.sh python3 python3-venv
    python=$(system_python || fetch_python) ||
      fail "Install Python 3.11 or 3.12, and name it: make demo PYTHON=/path/to/python3.12" \
        "PYTHON=python3.10 works too, but its build of Procgen draws some games differently."
  fi
  "$python" -m venv .venv
fi
echo "Installing Python packages into .venv; the first time takes a few minutes"
# pip checks a hash only as it installs.
.venv/bin/pip install --quiet --no-compile --no-deps --force-reinstall --requirement procgen.txt
# Compiling every module takes minutes, and most are never imported.
.venv/bin/pip install --quiet --no-compile --constraint constraints.txt --editable "$1"
