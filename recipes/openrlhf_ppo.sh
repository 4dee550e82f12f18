#!/usr/bin/env bash
# PPO with OpenRLHF on any reward; the critic starts from the policy's weights.
# The arguments go to OpenRLHF; docs/trainers/openrlhf.md lists the variables.
#   REWARD=reward.yaml MODEL=Qwen/Qwen2.5-7B-Instruct DATA=problems.jsonl recipes/openrlhf_ppo.sh
source "$(dirname "$0")/openrlhf_common.sh"

serve_reward
train --algo.advantage.estimator gae --algo.kl.init_coef 0.01 \
    --critic.num_nodes "$NODES" --critic.num_gpus_per_node "$GPUS" "$@"
