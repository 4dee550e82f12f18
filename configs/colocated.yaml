# A reward model that borrows each rank's GPU between generation and the backward pass. See docs/reference/colocation.md.
type: model
model: ${REWARD_MODEL:-Skywork/Skywork-Reward-V2-Qwen3-8B}
engine: ${REWARD_ENGINE:-vllm}
colocate: true
max_length: ${REWARD_MAX_LENGTH:-4096}
