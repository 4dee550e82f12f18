"""The `type:` of each reward in a config."""

import importlib

from rl_rewards.core.reward import Reward

KINDS = {
    "brevity": ("rewards.combine.brevity", "Brevity"),
    "cascade": ("rewards.combine.cascade", "Cascade"),
    "code": ("rewards.code.code", "Code"),
    "finished": ("rewards.finished", "Finished"),
    "format": ("rewards.format", "Format"),
    "gate": ("rewards.combine.gate", "Gate"),
    "grounding": ("rewards.grounding", "Grounding"),
    "instructions": ("rewards.instructions", "Instructions"),
    "json": ("rewards.json_schema", "Json"),
    "judge": ("rewards.judge.judge", "Judge"),
    "length": ("rewards.length", "Length"),
    "log": ("rewards.combine.log", "Log"),
    "model": ("rewards.reward_model", "RewardModel"),
    "normalize": ("rewards.combine.normalize", "Normalize"),
    "pairwise": ("rewards.judge.pairwise", "Pairwise"),
    "python": ("config.python", "PythonReward"),
    "ray_pool": ("rewards.ray_pool.ray_pool", "RayPool"),
    "reasoning_gym": ("rewards.reasoning_gym", "ReasoningGym"),
    "remote": ("rewards.remote.remote_reward", "RemoteReward"),
    "repetition": ("rewards.repetition", "Repetition"),
    "route": ("rewards.combine.route", "Route"),
    "rubric": ("rewards.judge.rubric", "Rubric"),
    "short_answer": ("rewards.short_answer", "ShortAnswer"),
    "sql": ("rewards.sql", "Sql"),
    "sum": ("rewards.combine.sum", "Sum"),
    "tolerate": ("rewards.combine.tolerate", "Tolerate"),
    "tool_calls": ("rewards.tool_calls", "ToolCalls"),
    "verifier": ("rewards.verifier", "Verifier"),
    "watch": ("rewards.watch", "Watch"),
}


def reward_class(kind: str) -> type[Reward]:
    """Import the class for a type. Importing them all at the start would be slow."""
    module, name = KINDS[kind]
    return getattr(importlib.import_module(f"rl_rewards.{module}"), name)
