"""Borrowing the trainer's GPUs between generation and the backward pass."""

from rl_rewards.models.colocate.host import ColocatedHost
from rl_rewards.models.colocate.shared import SharedHost

__all__ = ["ColocatedHost", "SharedHost"]
