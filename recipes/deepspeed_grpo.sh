#!/usr/bin/env bash
# GRPO under the `deepspeed` launcher, with a reward model that borrows the training GPUs.
#
#   one node:  recipes/deepspeed_grpo.sh --model MODEL --dataset DATASET
#   several:   HOSTFILE=hosts recipes/deepspeed_grpo.sh --model MODEL --dataset DATASET   (once, on the first)
#
# ZERO is the stage, 2 or 3. GPUS limits the GPUs used on each node. The arguments go to trl_grpo.py.
# MASTER_ADDR and MASTER_PORT say where the ranks meet.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)

launcher=(--no_local_rank --master_port "${MASTER_PORT:-29500}")
[ -z "${HOSTFILE:-}" ] || launcher+=(--hostfile "$HOSTFILE")
[ -z "${GPUS:-}" ] || launcher+=(--num_accelerators "$GPUS")
[ -z "${MASTER_ADDR:-}" ] || launcher+=(--master_addr "$MASTER_ADDR")

exec deepspeed "${launcher[@]}" "$root/recipes/trl_grpo.py" \
    --deepspeed "$root/configs/deepspeed/zero${ZERO:-3}.json" \
    --reward "$root/configs/colocated.yaml" \
    "$@"
