#!/usr/bin/env bash
# Makes .venv if it is missing, and installs the given target in it. $PYTHON picks the interpreter.
set -euo pipefail
cd "$(dirname "$0")/.."

find_python() {
  for python in ${PYTHON:-python3 python3.12 python3.11 python3.10}; do
    if "$python" -c 'import ensurepip, sys; sys.exit(not (3, 10) <= sys.version_info < (3, 13))' \
      2>/dev/null; then
      echo "$python"
      return
    fi
  done
  return 1
}

# Debian 13 and later have only a Python that is too new.
fetch_python() {
  python3 -m venv .venv-uv && .venv-uv/bin/pip install --quiet uv >&2 || return 1
  .venv-uv/bin/uv python install --no-bin 3.12 >&2 && .venv-uv/bin/uv python find 3.12
}

if [ ! -x .venv/bin/pip ]; then
  find_python >/dev/null || scripts/install-system.sh python3 python3-venv
  if ! python=$(find_python || fetch_python); then
    echo "Levelfleet needs Python 3.10, 3.11 or 3.12, as Procgen needs NumPy 1." >&2
    echo "Install one, and name it: make demo PYTHON=/path/to/python3.12" >&2
    exit 1
  fi
  "$python" -m venv .venv
fi
echo "Installing Python packages into .venv; the first time takes a few minutes"
# Compiling every module takes minutes, and most are never imported.
.venv/bin/pip install --quiet --no-compile --constraint constraints.txt --editable "$1"
