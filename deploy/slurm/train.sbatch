#!/bin/bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=32
#SBATCH --mem=256G
#
# sbatch deploy/slurm/train.sbatch DATA SCRIPT [ARGUMENT]...
# Serves DATA from the job's first node, and runs `SCRIPT HOST:PORT [ARGUMENT]...` under torchrun on every node.
set -euo pipefail
data=$1 script=$2
shift 2

# Tokens travel in the environment, which other users cannot read, and not on a command line.
CELLFEED_TOKEN=$(python -c 'import secrets; print(secrets.token_urlsafe())')
export CELLFEED_TOKEN
host=$(hostname)
# The cache goes here, so TMPDIR should be on a local disk: on tmpfs it would count against --mem.
scratch=$(mktemp -d)
touch "$scratch/ready"

CELLFEED_TOKENS=$CELLFEED_TOKEN cellfeed serve --listen "0.0.0.0:0" --memory "${CELLFEED_MEMORY:-64GiB}" \
  --cache-dir "$scratch/cache" -- "$data" >"$scratch/ready" &
server=$!
# The server may be dead already. That must neither cut the clean-up short nor change the job's exit status.
trap 'set +e; kill "$server" 2>/dev/null; wait "$server"; rm -rf "$scratch"' EXIT
until port=$(sed -n 's/^listening on .*://p' "$scratch/ready") && [ -n "$port" ]; do
  if ! kill -0 "$server" 2>/dev/null; then
    echo "cellfeed serve ended before it listened; its reason is above" >&2
    exit 1
  fi
  sleep 1
done

# From Slurm 22.05 to 23.11, srun does not inherit the job's --cpus-per-task.
srun --cpus-per-task "$SLURM_CPUS_PER_TASK" torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node gpu \
  --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$host:$((20000 + SLURM_JOB_ID % 10000))" \
  "$script" "$host:$port" "$@"
