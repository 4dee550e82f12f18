#!/usr/bin/env bash
# GRPO with OpenRLHF on a reward model that has no GPU of its own. OpenRLHF scores while it generates, so
# the model cannot sleep: it keeps the 15% of the first GPU that its config asks for, and the policy's
# vLLM is held to 50%. The arguments go to OpenRLHF; docs/trainers/openrlhf.md lists the variables.
# The shares are estimates for 80 GB. The model's share must hold its weights and one input of max_length.
#   REWARD_MODEL=Skywork/Skywork-Reward-V2-Qwen3-4B DATA=prompts.jsonl recipes/openrlhf_resident_model.sh
: "${DATA:?Set DATA to a data set of prompts}" "${LABEL_KEY=}"
: "${REWARD:=$(dirname "$0")/../configs/resident-model.yaml}"
source "$(dirname "$0")/openrlhf_common.sh"

serve_reward # first, so that its share is taken before OpenRLHF measures what is free
train --vllm.gpu_memory_utilization 0.5 --algo.advantage.estimator group_norm --rollout.n_samples_per_prompt 8 \
    --algo.kl.use_loss --algo.kl.estimator k3 --algo.kl.init_coef 0.01 "$@"
