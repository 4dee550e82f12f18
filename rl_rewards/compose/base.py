"""What the combinations share."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.core.settings import settings
from rl_rewards.errors import UsageError


class PassThrough(Reward):
    """Passes on another reward's scores and, unless it is given a name, goes by that reward's."""

    reward: Reward

    @property
    def __name__(self) -> str:
        return self.name or self.reward.__name__

    @property
    def _children(self) -> Mapping[str, Reward]:
        return {"": self.reward}

    async def evaluate(self, samples: Sequence[Sample]) -> list[Score]:
        return await self.reward._run(samples)


@settings
class Wrapper(PassThrough):
    """One whose reward is a setting."""

    reward: Reward


def by_name(rewards: Iterable[Reward]) -> dict[str, Reward]:
    """Each reward under its name; a repeated name gets a number."""
    named: dict[str, Reward] = {}
    for reward in rewards:
        name, copies = reward.__name__, 1
        while name in named:
            copies += 1
            name = f"{reward.__name__}_{copies}"
        named[name] = reward
    return named


def decided_by(name: str, parts: Mapping[str, Score]) -> Score:
    """The score of a combination whose outcome is that of one part."""
    part = parts[name]
    return replace(part, reason=f"{name}: {part.reason}" if part.reason else name, parts=parts)


def refuse_normalize_inside(parent: Reward) -> None:
    if any(child._needs_groups for child in parent._children.values()):
        kind = type(parent).__name__
        raise UsageError(
            f"Normalize needs whole groups, so it cannot sit inside {kind}. "
            "Put it at the root, or under Sum, Tolerate and Log only."
        )
