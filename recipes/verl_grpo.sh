#!/usr/bin/env bash
# GRPO with verl on the reward in verl_reward.py. The arguments are further overrides for verl.
#   TRAIN=train.parquet TEST=test.parquet recipes/verl_grpo.sh trainer.total_epochs=3
# verl cuts a prompt over data.max_prompt_length from the left, so longer rows are left out here.
set -euo pipefail
: "${TRAIN:?Set TRAIN to a Parquet file for verl}" "${TEST:?Set TEST to a Parquet file for verl}"

exec "${PYTHON:-python}" -m verl.trainer.main_ppo \
    reward.reward_manager.source=importlib reward.reward_manager.name=RewardManager \
    reward.reward_manager.module.path="$(cd "$(dirname "$0")" && pwd)/verl_reward.py" \
    algorithm.adv_estimator=grpo \
    data.train_files="$TRAIN" data.val_files="$TEST" data.train_batch_size=256 data.max_response_length=1024 \
    data.max_prompt_length=2048 data.filter_overlong_prompts=True \
    actor_rollout_ref.model.path="${MODEL:-Qwen/Qwen2.5-1.5B-Instruct}" \
    actor_rollout_ref.actor.ppo_mini_batch_size=64 actor_rollout_ref.actor.use_dynamic_bsz=True \
    actor_rollout_ref.rollout.name=vllm actor_rollout_ref.rollout.n=8 \
    actor_rollout_ref.rollout.tensor_model_parallel_size=1 \
    trainer.n_gpus_per_node="${GPUS:-8}" trainer.nnodes=1 trainer.logger=console "$@"
