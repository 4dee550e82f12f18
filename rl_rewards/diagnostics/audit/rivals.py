"""Scoring for a reward that only ranks a group. Beside one fixed rival, all of a prompt's replies compare."""

from collections.abc import Sequence
from dataclasses import replace

from rl_rewards.core.call import Call, score_batch
from rl_rewards.core.columns import Missing
from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score


async def score_beside(
    reward: Reward, missing: Missing, samples: Sequence[Sample], rivals: Sequence[Sample | None]
) -> list[Score]:
    """A sample that has a rival forms a group of two with it."""
    batch, extras = list(samples), []
    for number, rival in enumerate(rivals):
        if rival:
            batch[number] = replace(samples[number], group=f"pair {number}")
            extras.append(replace(rival, group=f"pair {number}"))
    return (await score_batch(reward, batch + extras, Call(missing), allow_partial_skips=True))[
        : len(samples)
    ]
