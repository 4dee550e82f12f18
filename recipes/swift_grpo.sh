#!/usr/bin/env bash
# GRPO with ms-swift. DATA has the columns messages and solution. The arguments go to ms-swift.
#   DATA=problems.jsonl recipes/swift_grpo.sh --num_train_epochs 3
set -euo pipefail
: "${DATA:?Set DATA to a file or data set with messages and a solution}" "${MODEL:=Qwen/Qwen2.5-1.5B-Instruct}"

exec "${SWIFT:-swift}" rlhf --rlhf_type grpo --model "$MODEL" --dataset "$DATA" \
    --external_plugins "$(cd "$(dirname "$0")" && pwd)/swift_reward.py" --reward_funcs rl_rewards \
    --num_generations 8 --per_device_train_batch_size 8 --max_completion_length 1024 \
    --output_dir "${OUT:-runs/swift}" "$@"
