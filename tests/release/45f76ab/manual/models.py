"""The examples of docs/models.md."""

from tests.release.manual import check_calls, save_config

check_calls(r"""
from rl_rewards import RewardModel, Sample

with RewardModel("Skywork/Skywork-Reward-V2-Qwen3-8B") as reward:
    right, wrong = reward.score([Sample("What is 1+1?", "2"), Sample("What is 1+1?", "3")])
    print(right.value, wrong.value)
""")

save_config(r"""
type: model
model: saves/helpsteer-classifier
label: {helpfulness: 0.65, correctness: 0.8, verbosity: -0.4}
""")
