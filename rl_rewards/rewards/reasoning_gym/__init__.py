"""The `ReasoningGym` reward, which asks the reasoning-gym library's scorers about a reply.

`rows` reads a sample's row, `tasks` says whether its task can be trusted, and `answers` finds the reply's
answer. `sandbox` then has the code in `inside/` score it. `audit` holds the cheats for `rl-rewards audit`.
"""

from rl_rewards.rewards.reasoning_gym.reasoning_gym import ReasoningGym

__all__ = ["ReasoningGym"]
