#!/usr/bin/env bash
# A Ray cluster and a supervisor for the length of one allocation. When it ends, submit this again:
# unfinished campaigns continue from their finished steps.
#
# Export QUINTAIN_DB_URL (PostgreSQL) and QUINTAIN_ARTIFACTS, activate an environment that every node sees,
# and run: sbatch cluster/deploy/slurm.sh
#
#SBATCH --job-name=quintain
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --gpus-per-node=1
#SBATCH --time=24:00:00
set -euo pipefail

: "${QUINTAIN_DB_URL:?Set it to a PostgreSQL URL}" "${QUINTAIN_ARTIFACTS:?Set it to a shared folder or an s3:// URL}"

# A token of this job's own. It reaches the nodes in the environment, never on a command line.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
# Idle workers stay, since a new one spends seconds importing torch.
export RAY_kill_idle_workers_interval_ms=0

head=$(hostname --short)
address=$(hostname --ip-address | awk '{print $NF}')
port=$((20000 + SLURM_JOB_ID % 10000))
export QUINTAIN_RAY_ADDRESS="$address:$port"
resources=(--num-cpus "$SLURM_CPUS_PER_TASK" --num-gpus "${SLURM_GPUS_ON_NODE:-0}" --block)

# Ray opens its folders to everybody, so they go inside a private one on each node.
scratch="/tmp/quintain-$SLURM_JOB_ID-$RANDOM"
srun --ntasks "$SLURM_JOB_NUM_NODES" mkdir --mode 700 "$scratch"

srun --nodes 1 --ntasks 1 --nodelist "$head" \
  ray start --head --node-ip-address "$address" --port "$port" --include-dashboard false --disable-usage-stats \
  --temp-dir "$scratch/ray" "${resources[@]}" &
head_step=$!

for _ in $(seq 60); do
  if ray health-check --address "$QUINTAIN_RAY_ADDRESS" 2>/dev/null; then break; fi
  sleep 2
done

workers=$((SLURM_JOB_NUM_NODES - 1))
if ((workers > 0)); then
  srun --nodes "$workers" --ntasks "$workers" --exclude "$head" ray start --address "$QUINTAIN_RAY_ADDRESS" "${resources[@]}" &
fi

quintain cluster up
wait "$head_step"
