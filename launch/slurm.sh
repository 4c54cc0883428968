#!/usr/bin/env bash
# Starts Ray on every node of the allocation, and trains. The arguments go to `python -m postrain.run`:
#   sbatch --nodes=2 launch/slurm.sh +experiment=glm_nvfp4_2node run.dir=/shared/runs/glm
# Submit it from a shell in which postrain's environment is active, on a file system that all nodes share.
#SBATCH --job-name=postrain
#SBATCH --nodes=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@900
#SBATCH --open-mode=append
set -euo pipefail

if [[ " $*" != *" run.dir="* ]]; then
  echo "Set run.dir, so that a requeued job resumes the run." >&2
  exit 2
fi

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
on() { srun --overlap --nodes=1 --ntasks=1 --cpus-per-task="$SLURM_CPUS_ON_NODE" --nodelist="$1" "${@:2}"; }

if ((${#nodes[@]} > 1)); then
  head=$(getent ahostsv4 "${nodes[0]}" | awk 'NR == 1 { print $1 }')
  address=$head:${RAY_PORT:-6379}
  # Whoever can reach a Ray cluster without a token can run code on it.
  RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
  export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
  on "${nodes[0]}" ray start --block --head --node-ip-address="$head" --port="${address#*:}" --include-dashboard=false &
  for attempt in {1..60}; do
    ray health-check --address="$address" 2>/dev/null && break
    ((attempt < 60)) || { echo "Ray's head did not start on ${nodes[0]}." >&2; exit 1; }
    sleep 2
  done
  for node in "${nodes[@]:1}"; do
    on "$node" ray start --block --address="$address" &
  done
  set -- "$@" "cluster.address=$address"
fi

# Slurm warns this shell 15 minutes before the time limit. That must be enough for one update and one save.
python -m postrain.run "$@" &
driver=$!
trap 'kill -USR1 "$driver" 2>/dev/null || true' USR1
trap 'kill -TERM "$driver" 2>/dev/null || true' TERM
while kill -0 "$driver" 2>/dev/null; do
  wait "$driver" || true # a signal ends the wait early
done
status=0
wait "$driver" || status=$?

# 75: the run has saved, and is to go on. A job that is being cancelled stays so, and Slurm requeues a preempted one.
if ((status == 75)) && [[ $(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T) != C* ]]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
