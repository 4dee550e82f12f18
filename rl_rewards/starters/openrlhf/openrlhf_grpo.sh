#!/usr/bin/env bash
# GRPO with OpenRLHF on any reward. The arguments go to OpenRLHF; docs/trainers/openrlhf.md lists the variables.
#   REWARD=reward.yaml MODEL=Qwen/Qwen2.5-7B-Instruct DATA=problems.jsonl ./openrlhf_grpo.sh
source "$(dirname "$0")/openrlhf_common.sh"

serve_reward
train --algo.advantage.estimator group_norm --rollout.n_samples_per_prompt 8 \
    --algo.kl.use_loss --algo.kl.estimator k3 --algo.kl.init_coef 0.001 "$@"
