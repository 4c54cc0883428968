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

fail() {
  echo "$1" >&2
  exit "${2:-1}"
}

[[ " $*" == *" run.dir="* ]] || fail "Set run.dir, so that a requeued job resumes the run." 2
trap 'fail "Slurm warned of the time limit before the run began. Raise --time, or shorten the warning in --signal."' USR1

# The run begins no step that cannot end before the job does. A job without a limit has a word here.
end=$(SLURM_TIME_FORMAT=%s squeue --noheader --jobs="$SLURM_JOB_ID" --format=%e) || true
[[ $end =~ ^[0-9]+$ ]] || end=
export POSTRAIN_DEADLINE=$end

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")

# on COUNT NODE,NODE,... COMMAND
on() { srun --overlap --nodes="$1" --ntasks="$1" --cpus-per-task="$SLURM_CPUS_ON_NODE" --nodelist="$2" "${@:3}"; }

if ((${#nodes[@]} > 1)); then
  # Another node looks the head up: on the head itself, its name often stands for 127.0.1.1.
  name=$(scontrol show node "${nodes[0]}" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
  head=$(on 1 "${nodes[1]}" getent ahostsv4 "$name" | awk 'NR == 1 { print $1 }') ||
    fail "${nodes[1]} finds no IPv4 address for $name, on which Ray's head is to run."
  address=$head:${RAY_PORT:-6379}
  # Whoever can reach a Ray cluster without a token can run code on it.
  RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
  export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
  # Each node runs until its input is closed.
  exec {to_head}> >(on 1 "${nodes[0]}" python -m postrain.cluster.start head "$address")
  ray_head=$!
  for attempt in {1..60}; do
    ray health-check --address="$address" 2>/dev/null && break
    if ((attempt == 60)) || ! kill -0 "$ray_head" 2>/dev/null; then
      fail "Ray's head did not start on ${nodes[0]}, at $address."
    fi
    sleep 2
  done
  workers=$(IFS=, && echo "${nodes[*]:1}")
  exec {to_workers}> >(on $((${#nodes[@]} - 1)) "$workers" python -m postrain.cluster.start worker "$address")
  ray_workers=$!
  set -- "$@" "cluster.address=$address"
fi

python -m postrain.run "$@" &
driver=$!
for signal in HUP TERM USR1 USR2 XCPU; do
  # shellcheck disable=SC2064 # each trap keeps its own signal
  trap "kill -$signal $driver 2>/dev/null || true" "$signal"
done
# The run may have had this one itself, and would take it again for a second Ctrl-C, which does not wait for the save.
trap 'kill -HUP "$driver" 2>/dev/null || true' INT QUIT
while kill -0 "$driver" 2>/dev/null; do
  wait "$driver" || true # a signal ends the wait early
done
status=0
wait "$driver" || status=$?

if ((${#nodes[@]} > 1)); then
  exec {to_head}>&- {to_workers}>&-
  wait "$ray_head" "$ray_workers" || true
fi

# 75: the run has saved, and is to go on. A job that is being cancelled stays so, and Slurm requeues a preempted one.
if ((status == 75)) && [[ $(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T) != C* ]]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
