#!/bin/bash
# Trains one job on a Ray cluster of the allocation's nodes. Near the time limit, it saves and queues itself again.
#
#   sbatch [OPTIONS] train.sbatch RUN_FOLDER JOB [KEY=VALUE ...]
#
# Activate Trouper's environment first. It and the run folder must be at the same paths on every node.
#SBATCH --job-name=trouper
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
run=${1:?give a run folder, and then the job}
shift

# Other users can reach these nodes, so the cluster gets a token of its own.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex())')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=
address=$(hostname --ip-address | cut -d ' ' -f 1)
head=$address:$((20000 + SLURM_JOB_ID % 10000))
scratch=$(mktemp -d /tmp/trouper-XXXXXX)
trap clean_up EXIT

clean_up() {
  trap - EXIT
  for pid in $(jobs -p | tac); do # The workers end before their head.
    kill "$pid" 2>/dev/null && wait "$pid" || true
  done
  srun rm -rf "$scratch" || rm -rf "$scratch"
}

await_nodes() {
  timeout 300 python - "$head" "$1" <<'END'
import sys, time, ray
ray.init(sys.argv[1], logging_level="ERROR")
while len(ray.nodes()) < int(sys.argv[2]):
    time.sleep(1)
END
}

# Without this file in its home folder, the head asks cloud metadata addresses where it is.
echo '{}' >"$scratch/ray_bootstrap_config.yaml"
PYTHONUSERBASE=$(python -m site --user-base || true) HOME=$scratch ray start --block --head \
  --node-ip-address="$address" --port="${head##*:}" --temp-dir="$scratch" --include-dashboard=false --no-monitor \
  --num-cpus=0 --num-gpus=0 --memory=0 --object-store-memory=$((2 ** 28)) >/dev/null &

# Ray would offer all of a node, and not what Slurm has given of it. It counts the GPUs that it can see.
sizes=(--num-cpus="$SLURM_CPUS_PER_TASK")
if megabytes=$((${SLURM_MEM_PER_NODE:-${SLURM_MEM_PER_CPU:-0} * SLURM_CPUS_PER_TASK})); ((megabytes)); then
  sizes+=(--memory=$((megabytes * 2 ** 20 * 7 / 10)) --object-store-memory=$((megabytes * 2 ** 20 / 5)))
fi
until (: <"/dev/tcp/$address/${head##*:}") 2>/dev/null; do kill -0 $!; sleep 1; done
await_nodes 1 # or the head and its node's worker might take the same socket
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" ray start --block --address="$head" "${sizes[@]}" >/dev/null &
await_nodes $((SLURM_JOB_NUM_NODES + 1))

# The shell handles a signal only while it waits for a job in the background.
if [ -e "$run/job.yaml" ]; then
  trouper resume "$run" resources.actors=auto --ray "$head" &
else
  trouper train "$@" --out "$run" --ray "$head" &
fi
runner=$! is_out_of_time=
trap 'is_out_of_time=1; kill $runner 2>/dev/null || true' USR1
trap 'kill $runner 2>/dev/null || true' TERM
until wait $runner && status=0 || status=$?; ! kill -0 $runner 2>/dev/null; do :; done
if [ -n "$is_out_of_time" ] && ((status)); then
  clean_up
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
