"""`Watch`: a second opinion on a reward during a run, and the test that tells when the two part."""

from rl_rewards.rewards.watch.watch import Watch

__all__ = ["Watch"]
