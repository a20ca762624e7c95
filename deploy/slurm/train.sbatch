#!/usr/bin/env bash
# One job on one node, going on through time limits and pre-emption:
#   sbatch deploy/slurm/train.sbatch FOLDER SPEC HOME
# FOLDER is where install.sh put Levelfleet. HOME must be on a disk that every node sees.
#SBATCH --job-name=levelfleet
#SBATCH --nodes=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=24G
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:TERM@120
set -uo pipefail
prefix=$(realpath "${1:?name the install folder}") spec=${2:?name a spec} home=${3:?name a home}
export PATH=$prefix/bin:$PATH LD_LIBRARY_PATH=$prefix/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}

levelfleet run "$spec" --home "$home" &
run=$!
trap 'kill -TERM "$run"' TERM
# The trap cuts a wait short, so wait until the run has really ended.
until wait "$run"; status=$?; ! kill -0 "$run" 2>/dev/null; do :; done

# 143 is a run that saved a checkpoint on SIGTERM. A cancelled Slurm job must stay cancelled.
if [ "$status" = 143 ] && [ "$(squeue --noheader --format=%T --job "$SLURM_JOB_ID")" = RUNNING ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
