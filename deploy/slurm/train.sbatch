#!/usr/bin/env bash
# One job on one node, going on through time limits, pre-emption and the loss of its node:
#   sbatch deploy/slurm/train.sbatch FOLDER SPEC HOME [OPTIONS OF `levelfleet run`]
# FOLDER is where install.sh put Levelfleet. HOME must be on a disk that every node sees.
# Flags of sbatch override the lines below: --gres=none asks for no GPU.
#SBATCH --job-name=levelfleet
#SBATCH --nodes=1
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=8
#SBATCH --mem=24G
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:TERM@120
set -uo pipefail
prefix=$(realpath "${1:?name the install folder}") spec=${2:?name a spec} home=${3:?name a home}
# In an array, the last task's own id stands for all of them.
job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}
# A requeue goes on with the same job, even if its spec or code has been edited meanwhile.
id_file=$home/slurm-$job.id
[ "${SLURM_RESTART_COUNT:-0}" != 0 ] || rm -f "$id_file"

# Slurm's own commands must not see the folder's libraries.
PATH=$prefix/bin:$PATH LD_LIBRARY_PATH=$prefix/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} \
  "$prefix/bin/levelfleet" run "$spec" --home "$home" --id-file "$id_file" \
  --cpus "$SLURM_CPUS_ON_NODE" "${@:4}" &
run=$!
trap 'kill -TERM "$run" 2>/dev/null' TERM
# The trap cuts a wait short, so wait until the run has really ended.
until wait "$run"; status=$?; ! kill -0 "$run" 2>/dev/null; do :; done

# 143 is a run that saved a checkpoint on SIGTERM. A cancelled Slurm job must stay cancelled.
if [ "$status" = 143 ] && [ "$(squeue --noheader --format=%T --jobs "$job")" = RUNNING ]; then
  scontrol requeue "$job"
fi
exit "$status"
