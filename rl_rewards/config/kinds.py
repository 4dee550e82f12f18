"""The `type:` of each reward in a config."""

import importlib

from rl_rewards.core.reward import Reward

KINDS = {
    "cascade": ("compose.cascade", "Cascade"),
    "code": ("code.code", "Code"),
    "format": ("rules.format", "Format"),
    "gate": ("compose.gate", "Gate"),
    "instructions": ("rules.instructions", "Instructions"),
    "judge": ("judge.judge", "Judge"),
    "length": ("rules.length", "Length"),
    "log": ("compose.log", "Log"),
    "model": ("models.reward_model", "RewardModel"),
    "normalize": ("compose.normalize", "Normalize"),
    "pairwise": ("judge.pairwise", "Pairwise"),
    "python": ("config.python", "PythonReward"),
    "ray_pool": ("cluster.ray_pool", "RayPool"),
    "remote": ("remote.remote_reward", "RemoteReward"),
    "route": ("compose.route", "Route"),
    "rubric": ("judge.rubric", "Rubric"),
    "sum": ("compose.sum", "Sum"),
    "tolerate": ("compose.tolerate", "Tolerate"),
    "tool_calls": ("rules.tool_calls", "ToolCalls"),
    "verifier": ("rules.verifier", "Verifier"),
}


def reward_class(kind: str) -> type[Reward]:
    module, name = KINDS[kind]
    return getattr(importlib.import_module(f"rl_rewards.{module}"), name)
