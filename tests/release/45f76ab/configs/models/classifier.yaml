# Any *ForSequenceClassification decoder: Skywork V1 and V2, or a model from TRL's RewardTrainer.
type: model
model: Skywork/Skywork-Reward-V2-Qwen3-8B
max_length: 16384  # the longest that it was trained on
