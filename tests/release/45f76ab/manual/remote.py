"""The examples of docs/remote.md."""

from rl_rewards import RemoteReward

ours = RemoteReward("http://127.0.0.1:5000", protocol="native")
replicas = RemoteReward(
    ["http://127.0.0.1:8000", "http://127.0.0.1:8001"],
    protocol="vllm",
    model="Skywork/Skywork-Reward-V2-Qwen3-8B",
)
