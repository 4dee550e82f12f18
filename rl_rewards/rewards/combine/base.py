"""What the combinations share. Like the combinations, it uses only what the manual offers users."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score, part_name
from rl_rewards.core.settings import settings
from rl_rewards.core.traits import Traits


def combination_traits(**traits: Any) -> Traits:
    """Return the traits of a reward that reads no sample itself, and only passes samples on."""
    return Traits(needs_reference=False, needs_prefill=False, **traits)


class PassThrough(Reward):
    """Gives the scores of `reward` as its own. Unless it is given a name, it goes by that reward's too."""

    scope = "sample"
    reward: Reward

    @property
    def __name__(self) -> str:
        return self.name or self.reward.__name__

    @property
    def traits(self) -> Traits:
        return combination_traits(parts={"": self.reward})

    async def evaluate(self, samples: Sequence[Sample]) -> list[Score]:
        return await self.reward.ascore(samples)


@settings
class Wrapper(PassThrough):
    """A `PassThrough` whose first argument is the reward inside it, as for `Log` and `Tolerate`."""

    reward: Reward

    def __post_init__(self) -> None:
        self.validate()


def by_name(rewards: Iterable[Reward]) -> dict[str, Reward]:
    """Return each reward under its name. A repeated name gets a number."""
    named: dict[str, Reward] = {}
    for reward in rewards:
        named[part_name(reward.__name__, named)] = reward
    return named


def decided_by(name: str, parts: Mapping[str, Score]) -> Score:
    """Return the score of a combination whose outcome is that of one part."""
    part = parts[name]
    return replace(part, reason=f"{name}: {part.reason}" if part.reason else name, parts=parts)
