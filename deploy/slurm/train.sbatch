#!/bin/bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=32
#SBATCH --mem=256G
#
# sbatch deploy/slurm/train.sbatch DATA SCRIPT [ARGUMENT]...
# Serves DATA from the job's first node, and runs `SCRIPT HOST:PORT [ARGUMENT]...` under torchrun on every node.
# Other users can see a job's arguments, so list a URL that holds a secret in a manifest, and give that as DATA.
set -euo pipefail
data=$1 script=$2
shift 2

host=$(hostname)
# The cache goes here, so TMPDIR should be on a local disk: on tmpfs it would count against --mem.
scratch=$(mktemp -d)
server=
# The server may be dead already. That must neither cut the clean-up short nor change the job's exit status.
trap 'set +e; [ -z "$server" ] || { kill "$server" 2>/dev/null; wait "$server"; }; rm -rf "$scratch"' EXIT
touch "$scratch/ready"
python -P -m cellfeed credentials "$scratch/keys" "$host" >/dev/null

cellfeed serve --listen "0.0.0.0:0" --memory "${CELLFEED_MEMORY:-64GiB}" --cache-dir "$scratch/cache" \
  --token-file "$scratch/keys/tokens" --tls-cert "$scratch/keys/tls.crt" --tls-key "$scratch/keys/tls.key" \
  -- "$data" >"$scratch/ready" &
server=$!
until port=$(sed -n 's/^listening on .*://p' "$scratch/ready") && [ -n "$port" ]; do
  if ! kill -0 "$server" 2>/dev/null; then
    echo "cellfeed serve ended before it listened; its reason is above" >&2
    exit 1
  fi
  sleep 1
done

# The token and the certificate reach the other nodes in the environment, which other users cannot read.
CELLFEED_TOKEN=$(<"$scratch/keys/tokens")
CELLFEED_TLS=$host:$port=$(<"$scratch/keys/tls.crt")
export CELLFEED_TOKEN CELLFEED_TLS

# From Slurm 22.05 to 23.11, srun does not inherit the job's --cpus-per-task.
# A job that was submitted with --export=NONE would otherwise pass no variable on.
SLURM_EXPORT_ENV=ALL srun --cpus-per-task "$SLURM_CPUS_PER_TASK" \
  torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node gpu \
  --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$host:$((20000 + SLURM_JOB_ID % 10000))" \
  "$script" "$host:$port" "$@"
