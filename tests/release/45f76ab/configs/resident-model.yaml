# A reward model that stays on a training GPU, within a fixed share. See recipes/openrlhf_resident_model.sh.
# 15% of 80 GB holds a 4B model in bf16 and its KV cache.
type: model
model: ${REWARD_MODEL:-Skywork/Skywork-Reward-V2-Qwen3-4B}
engine: vllm
max_length: 4096
engine_args: {gpu_memory_utilization: 0.15}
