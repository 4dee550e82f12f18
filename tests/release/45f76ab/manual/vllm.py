"""The examples of docs/vllm.md."""

from tests.release.manual import check_calls, save_config

check_calls(r"""
from rl_rewards import RewardModel, Sample

with RewardModel("Skywork/Skywork-Reward-V2-Qwen3-8B", engine="vllm", max_length=4096) as reward:
    scores = reward.score([Sample("What is 1+1?", "2"), Sample("What is 1+1?", "3")])
""")

save_config(r"""
type: model
model: nvidia/Llama-3.1-Nemotron-70B-Reward-HF
engine: vllm
tensor_parallel_size: 8
engine_args: {enforce_eager: false, max_num_seqs: 512}
""")

save_config(r"""
type: model
model: Skywork/Skywork-Reward-V2-Qwen3-4B
engine: vllm
device: cuda:0
max_length: 4096
engine_args: {gpu_memory_utilization: 0.15}
""")

import logging

logging.basicConfig()
logging.getLogger("rl_rewards.models.engines.vllm").setLevel(logging.DEBUG)
