#!/usr/bin/env bash
# GRPO on a CPU with a flawed reward, which SmolLM2-135M learns to exploit. The arguments go to trl_grpo.py.
set -euo pipefail
here=$(dirname "$0")
exec "${PYTHON:-python}" "$here/../trl_grpo.py" --reward "$here/reward.yaml" --dataset "$here/problems.jsonl" \
    --held_out 0 --max_steps 20 --per_device_train_batch_size 16 --num_generations 4 --max_completion_length 16 \
    --learning_rate 3e-5 --lr_scheduler_type constant_with_warmup --warmup_steps 20 --logging_steps 2 \
    --gradient_checkpointing false --save_strategy no "$@"
