#!/usr/bin/env bash
# Installs Levelfleet without root: deploy/slurm/install.sh FOLDER
# Python, Redis, libGL and GLib come from conda-forge.
set -euo pipefail
prefix=$(realpath -m "${1:?name the folder to install in}")
cd "$(dirname "$0")/../.."

conda=$(command -v micromamba || command -v mamba || command -v conda) || {
  echo "Install micromamba, mamba or conda first." >&2
  exit 1
}
"$conda" create --yes --prefix "$prefix" --override-channels --channel conda-forge \
  python=3.11 pip redis-server libgl libglib
"$prefix/bin/pip" install --no-deps --force-reinstall --requirement procgen.txt
"$prefix/bin/pip" install --constraint constraints.txt .
PATH=$prefix/bin:$PATH LD_LIBRARY_PATH=$prefix/lib "$prefix/bin/levelfleet" doctor
