"""The reward side of RL training for language models."""

from typing import TYPE_CHECKING

from rl_rewards.config import kinds
from rl_rewards.config.build import load
from rl_rewards.core.audit_plan import AuditPlan, Cheat, Finding
from rl_rewards.core.call import is_retry
from rl_rewards.core.check import Check
from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.core.traits import Traits
from rl_rewards.errors import RewardError
from rl_rewards.rewards.combine.cascade import Cascade
from rl_rewards.rewards.combine.gate import Gate
from rl_rewards.rewards.combine.log import Log
from rl_rewards.rewards.combine.normalize import Normalize
from rl_rewards.rewards.combine.route import Route
from rl_rewards.rewards.combine.sum import Sum
from rl_rewards.rewards.combine.tolerate import Tolerate
from rl_rewards.rewards.functions.reward import as_reward

if TYPE_CHECKING:
    from rl_rewards.rewards.code.code import Code
    from rl_rewards.rewards.combine.brevity import Brevity
    from rl_rewards.rewards.finished import Finished
    from rl_rewards.rewards.format import Format
    from rl_rewards.rewards.grounding import Grounding
    from rl_rewards.rewards.instructions import Instructions
    from rl_rewards.rewards.json_schema import Json
    from rl_rewards.rewards.judge.judge import Judge
    from rl_rewards.rewards.judge.pairwise import Pairwise
    from rl_rewards.rewards.judge.rubric import Rubric
    from rl_rewards.rewards.length import Length
    from rl_rewards.rewards.ray_pool.ray_pool import RayPool
    from rl_rewards.rewards.reasoning_gym import ReasoningGym
    from rl_rewards.rewards.remote.remote_reward import RemoteReward
    from rl_rewards.rewards.repetition import Repetition
    from rl_rewards.rewards.reward_model import RewardModel
    from rl_rewards.rewards.short_answer import ShortAnswer
    from rl_rewards.rewards.sql import Sql
    from rl_rewards.rewards.tool_calls import ToolCalls
    from rl_rewards.rewards.verifier import Verifier
    from rl_rewards.rewards.watch import Watch

__all__ = [
    "AuditPlan",
    "Brevity",
    "Cascade",
    "Cheat",
    "Check",
    "Code",
    "Finding",
    "Finished",
    "Format",
    "Gate",
    "Grounding",
    "Instructions",
    "Json",
    "Judge",
    "Length",
    "Log",
    "Normalize",
    "Pairwise",
    "RayPool",
    "ReasoningGym",
    "RemoteReward",
    "Repetition",
    "Reward",
    "RewardError",
    "RewardModel",
    "Route",
    "Rubric",
    "Sample",
    "Score",
    "ShortAnswer",
    "Sql",
    "Sum",
    "Tolerate",
    "ToolCalls",
    "Traits",
    "Verifier",
    "Watch",
    "as_reward",
    "is_retry",
    "load",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> type[Reward]:
        # A class is imported on first use, so that a script with one rule imports no HTTP client.
        for kind, (_, class_name) in kinds.KINDS.items():
            if name == class_name and name in __all__:
                return kinds.reward_class(kind)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
