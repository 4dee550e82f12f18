"""Warnings about samples, which a reward gives once."""

import warnings
from collections.abc import Iterable, Sequence

from rl_rewards.core.base import BaseReward
from rl_rewards.core.sample import Sample, lacks_prefill

_IMAGES = (
    "'{}' reads text only, and scores these samples without seeing their images. "
    "Give it a reference that says what they show, or use a reward that sees them."
)
_PREFILL = (
    "'{}' was given a reply that closes thinking which it never opened. If the chat template opens it, set "
    'prefill to that text, as in prefill="<think>": or else a reply that is cut off while thinking is graded '
    'on its draft. If the template does not, set prefill="".'
)


def warn_of_images(reward: BaseReward, samples: Sequence[Sample]) -> None:
    _warn_once(reward, _IMAGES, (sample.images for sample in samples))


def warn_of_prefill(reward: BaseReward, samples: Sequence[Sample]) -> None:
    _warn_once(reward, _PREFILL, map(lacks_prefill, samples))


def _warn_once(reward: BaseReward, message: str, causes: Iterable[object]) -> None:
    if message not in reward._warned and any(causes):
        reward._warned.add(message)
        warnings.warn(message.format(reward.__name__), stacklevel=3)
