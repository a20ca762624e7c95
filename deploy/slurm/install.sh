#!/usr/bin/env bash
# Installs Levelfleet without root: deploy/slurm/install.sh FOLDER [CUDA]
# Python, Redis, libGL and GLib come from conda-forge. CUDA is a version, such as 13.0, or cpu.
# $TORCH_INDEX replaces PyTorch's index of that build. If it is empty, pip looks where it always does.
set -euo pipefail
prefix=$(realpath -m "${1:?name the folder to install in}") cuda=${2:-12.6}
cd "$(dirname "$0")/../.."

case $cuda in
  cpu) build=cpu ;;
  [1-9][0-9].[0-9]) build=cu${cuda/./} ;;
  *) echo "CUDA must be a version, such as 13.0, or cpu; not $cuda" >&2 && exit 2 ;;
esac
# conda would delete all that an earlier install's folder holds, homes included.
if [ -e "$prefix" ] && [ -n "$(ls -A "$prefix")" ]; then
  echo "$prefix is not empty. Name a new folder, or remove that one if it holds only an install." >&2
  exit 2
fi
conda=$(command -v micromamba || command -v mamba || command -v conda) || {
  echo "Install micromamba, mamba or conda first." >&2
  exit 1
}
"$conda" create --yes --prefix "$prefix" --override-channels --channel conda-forge \
  python=3.11 pip redis-server libgl libglib
"$prefix/bin/pip" install --no-deps --force-reinstall --requirement procgen.txt

# A login node has no GPU to tell which build of torch the nodes' driver runs.
index=${TORCH_INDEX-https://download.pytorch.org/whl/$build}
pip=("$prefix/bin/pip" install --constraint constraints.txt)
[ ! -f "deploy/cuda/$cuda.txt" ] || pip+=(--constraint "deploy/cuda/$cuda.txt")
"${pip[@]}" --no-deps ${index:+--index-url "$index"} torch
"${pip[@]}" .
PATH=$prefix/bin:$PATH LD_LIBRARY_PATH=$prefix/lib "$prefix/bin/levelfleet" doctor
