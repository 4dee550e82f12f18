#!/usr/bin/env bash
# GRPO on mathematics, code, instructions and rubric-judged chat at once, from one data set:
#
#   CUDA_VISIBLE_DEVICES=1 vllm serve Qwen/Qwen2.5-7B-Instruct --host 127.0.0.1 &
#   CUDA_VISIBLE_DEVICES=0 recipes/trl_grpo_mixed.sh recipes/mixed.jsonl \
#       --model Qwen/Qwen2.5-1.5B-Instruct --held_out 2
#
# recipes/mixed.jsonl shows the columns. Training starts only if the audit finds nothing.
# Set JUDGE_MODEL and JUDGE_URL for another judge. The other flags are those of trl_grpo.py.
set -euo pipefail
recipes=$(dirname "$0")
config=$recipes/../configs/mixed.yaml
rows=${1:?Give a file of rows, such as $recipes/mixed.jsonl}
"${PYTHON:-python}" -m rl_rewards audit "$config" "$rows"
exec "${PYTHON:-python}" "$recipes/trl_grpo.py" --reward "$config" --held_out_measure reward --dataset "$@"
