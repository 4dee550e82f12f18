#!/usr/bin/env bash
# GRPO under `accelerate launch` and DeepSpeed, with a reward model that borrows the training GPUs.
#
#   one node:  recipes/accelerate_grpo.sh --model MODEL --dataset DATASET
#   several:   NODES=4 NODE_RANK=0 MASTER_ADDR=node0 recipes/accelerate_grpo.sh ...   (on each, with its rank)
#
# ZERO is the stage, 2 or 3. GPUS limits the GPUs used on each node. The arguments go to trl_grpo.py.
# MASTER_ADDR and MASTER_PORT say where the ranks meet.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
nodes=${NODES:-1}
gpus=${GPUS:-$(python -c 'import torch; print(max(torch.cuda.device_count(), 1))')}
zero=$root/configs/deepspeed/zero${ZERO:-3}.json

exec accelerate launch --use_deepspeed --deepspeed_config_file "$zero" --deepspeed_multinode_launcher standard \
    --num_machines "$nodes" --num_processes $((nodes * gpus)) --machine_rank "${NODE_RANK:-0}" --same_network \
    --main_process_ip "${MASTER_ADDR:-127.0.0.1}" --main_process_port "${MASTER_PORT:-29500}" \
    "$root/recipes/trl_grpo.py" --deepspeed "$zero" --reward "$root/configs/colocated.yaml" "$@"
