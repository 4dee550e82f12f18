#!/usr/bin/env bash
# GRPO with TRL on reward.yaml and problems.jsonl, sized for a CPU. A later flag overrides an earlier one,
# and paths start from this folder:
#   MODEL=Qwen/Qwen2.5-1.5B-Instruct ./train.sh --dataset mine.jsonl --max_steps 500 --max_completion_length 512
set -euo pipefail
cd "$(dirname "$0")"

: "${PYTHON:=python}"
probe='import rl_rewards, importlib.metadata as m; list(map(m.version, ["trl", "torch", "datasets", "accelerate"]))'
if ! "$PYTHON" -c "$probe" &>/dev/null; then
    echo "Error: $PYTHON lacks the 'trl' extra, rl-rewards[trl]. In a clone, pip install '.[trl]', or set PYTHON." >&2
    exit 2
fi

exec "$PYTHON" trl_grpo.py \
    --model "${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}" --reward reward.yaml --dataset problems.jsonl \
    --max_steps 12 --per_device_train_batch_size 16 --num_generations 8 --max_completion_length @REPLY_TOKENS@ \
    --learning_rate 2e-5 --lr_scheduler_type constant --logging_steps 2 \
    --held_out 4 --held_out_measure reward --output_dir runs/first "$@"
