"""Scoring for a reward that only ranks a group. Beside one fixed rival, all of a prompt's replies compare."""

from collections.abc import Sequence
from dataclasses import replace

from rl_rewards.core.running import run_alone
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.core.tree import Tree


async def score_beside(tree: Tree, samples: Sequence[Sample], rivals: Sequence[Sample | None]) -> list[Score]:
    """A sample that has a rival forms a group of two with it."""
    batch, extras = list(samples), []
    for number, rival in enumerate(rivals):
        if rival:
            batch[number] = replace(samples[number], group=f"pair {number}")
            extras.append(replace(rival, group=f"pair {number}"))
    return (await run_alone(tree, batch + extras))[: len(samples)]
