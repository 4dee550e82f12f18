# A language model with a value head, from TRL or LLaMA-Factory. A LoRA adapter's folder works too.
type: model
model: ${REWARD_MODEL:-saves/reward-model}
