#!/usr/bin/env bash
# GRPO with OpenRLHF on reward.yaml and problems.jsonl, sized for one GPU and a few rows.
# The arguments go to OpenRLHF, and a later flag overrides an earlier one:
#   MODEL=Qwen/Qwen2.5-7B-Instruct DATA=mine.jsonl GPUS=8 ./train.sh --rollout.batch_size 128 --train.batch_size 128
set -euo pipefail
cd "$(dirname "$0")"

export REWARD=${REWARD:-reward.yaml} DATA=${DATA:-problems.jsonl} LABEL_KEY=${LABEL_KEY-reference} GPUS=${GPUS:-1}
# OpenRLHF sends no column but the label. If the reward reads others, the server needs --references FILE.
export SERVE_FLAGS=${SERVE_FLAGS-@SERVE_FLAGS@}
exec ./openrlhf_grpo.sh --rollout.batch_size 4 --train.batch_size 32 "$@"
