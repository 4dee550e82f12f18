"""The examples of docs/colocation.md."""

from tests.release.manual import check_calls, save_config

check_calls(r"""
from trl import GRPOTrainer
from rl_rewards import RewardModel

reward = RewardModel("Skywork/Skywork-Reward-V2-Qwen3-8B", engine="vllm", colocate=True, max_length=4096)
trainer = GRPOTrainer(policy, reward_funcs=reward, args=config, train_dataset=data)
reward.start()  # on every rank, once the trainer has taken its own memory
trainer.train()
""")

import logging

logging.basicConfig()
logging.getLogger("rl_rewards.models.colocate").setLevel(logging.INFO)

save_config(r"""
type: model
model: nvidia/Llama-3.1-Nemotron-70B-Reward-HF
engine: vllm
colocate: true
tensor_parallel_size: 8
""")
