#!/usr/bin/env bash
# GRPO with TRL in an environment with tools, sized for a CPU. A later flag overrides an earlier one:
#   MODEL=Qwen/Qwen3-1.7B ./train.sh --max_steps 500 --max_completion_length 1024
set -euo pipefail
cd "$(dirname "$0")"

: "${PYTHON:=python}"
probe='import rl_rewards, importlib.metadata as m; list(map(m.version, ["trl", "torch", "datasets", "accelerate"]))'
if ! "$PYTHON" -c "$probe" &>/dev/null; then
    echo "Error: $PYTHON lacks the 'trl' extra, rl-rewards[trl]. In a clone, pip install '.[trl]', or set PYTHON." >&2
    exit 2
fi

exec "$PYTHON" train_agent.py \
    --model "${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}" --environment @ENVIRONMENT@ \
    --max_steps 8 --per_device_train_batch_size 8 --num_generations 8 --max_completion_length @REPLY_TOKENS@ \
    --learning_rate 2e-5 --lr_scheduler_type constant --gradient_checkpointing false --logging_steps 1 \
    --save_strategy no --output_dir runs/first "$@"
