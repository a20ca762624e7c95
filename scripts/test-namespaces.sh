#!/usr/bin/env bash
# Runs tests/deploy as root, inside a network namespace that has no route out.
set -euo pipefail
cd "$(dirname "$0")/.."

if ! docker compose version >/dev/null 2>&1 && [ ! -x .venv/tools/bin/docker-compose ]; then
  if ! command -v micromamba >/dev/null; then
    echo "These tests need Docker Compose, or micromamba to fetch it. No engine is needed." >&2
    exit 1
  fi
  micromamba create --yes --quiet --prefix "$PWD/.venv/tools" -c conda-forge docker-compose
fi

as_root=()
[ "$(id -u)" = 0 ] || as_root=(sudo --preserve-env)
exec "${as_root[@]}" unshare --net --mount \
  .venv/bin/pytest -p no:cacheprovider --basetemp "$(mktemp -d)/deploy" -m "not slow" "${@:-tests/deploy}"
