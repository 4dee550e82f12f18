"""The examples of docs/ray.md."""

from tests.release.manual import save_config

save_config(r"""
type: ray_pool
replicas: 8
gpus: 0.5
address: auto
reward: {type: model, model: Skywork/Skywork-Reward-V2-Qwen3-8B}
""")
