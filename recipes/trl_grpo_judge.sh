#!/usr/bin/env bash
# GRPO on Cascade([Verifier(), Judge(...)]), with the judge on a GPU of its own:
#
#   CUDA_VISIBLE_DEVICES=1 vllm serve Qwen/Qwen2.5-7B-Instruct --host 127.0.0.1 &
#   CUDA_VISIBLE_DEVICES=0 recipes/trl_grpo_judge.sh --model Qwen/Qwen2.5-1.5B-Instruct \
#       --dataset openai/gsm8k --dataset_config main --max_completion_length 512
#
# There is no need to wait for the server, and it may be restarted: the judge retries for ten minutes.
# Set JUDGE_MODEL and JUDGE_URL for another judge. The flags are those of trl_grpo.py.
set -euo pipefail
recipes=$(dirname "$0")
exec "${PYTHON:-python}" "$recipes/trl_grpo.py" --reward "$recipes/../configs/verifier-then-judge.yaml" "$@"
