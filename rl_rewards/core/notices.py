"""Warnings about samples, which a reward gives once."""

import warnings
from collections.abc import Sequence

from rl_rewards.core.base import BaseReward
from rl_rewards.core.sample import Sample, lacks_prefill

_IMAGES = (
    "reads text only, and scores these samples without seeing their images. "
    "Give it a reference that says what they show, or use a reward that sees them."
)
_SET_PREFILL = (
    'If the chat template opens the thinking, set prefill to that text, as in prefill="<think>": or else a '
    'reply that is cut off while thinking is graded on its draft. If the template does not, set prefill="".'
)


def warn_of_images(reward: BaseReward, samples: Sequence[Sample]) -> None:
    if "images" not in reward._warned and any(sample.images for sample in samples):
        warn_once(reward, "images", _IMAGES)


def warn_of_prefill(reward: BaseReward, samples: Sequence[Sample]) -> None:
    if "prefill" not in reward._warned and any(map(lacks_prefill, samples)):
        problem = "was given a reply that closes thinking which it never opened"
        warn_once(reward, "prefill", f"{problem}. {_SET_PREFILL}")


def warn_of_template(reward: BaseReward, error: str) -> None:
    problem = f"could not render the trainer's chat template to see how it opens a reply ({error})"
    warn_once(reward, "prefill", f"{problem}. {_SET_PREFILL}")


def warn_once(reward: BaseReward, topic: str, message: str) -> None:
    """`message` goes on from the reward's name."""
    if topic not in reward._warned:
        reward._warned.add(topic)
        warnings.warn(f"'{reward.__name__}' {message}", stacklevel=3)
