# A reward model that runs in this process. Its family is told from its files; see docs/reference/models.md.
type: model
model: ${REWARD_MODEL:-Skywork/Skywork-Reward-V2-Qwen3-0.6B}
max_length: 2048  # tokens of prompt and reply
