"""`Check`, with which a reward reports to `rl-rewards check`."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Check:
    """One row of the table that `rl-rewards check` prints. A reward's `self_check` yields them.

    Args:
        name: A short name for what was tested.
        found: What was found, in a few words.
        passed: False is a fault, which gives the command exit status 1. None makes a row that only informs.
        figures: Numbers by name, for the command's `--json` file.

    Example:
        >>> from rl_rewards import Check, Reward
        >>> class Polite(Reward):
        ...     words = ("please", "thanks")
        ...
        ...     async def evaluate(self, samples):
        ...         return [any(word in sample.final_text for word in self.words) for sample in samples]
        ...
        ...     def self_check(self):
        ...         yield Check("word list", f"{len(self.words)} words", passed=bool(self.words))
        >>> [(check.found, check.passed) for check in Polite().self_check()]
        [('2 words', True)]
    """

    name: str
    found: str
    passed: bool | None = None
    figures: Mapping[str, float] = field(default_factory=dict, kw_only=True)

    def __post_init__(self) -> None:
        # The fields become plain values for JSON, because a caller may pass a NumPy bool or a tensor.
        object.__setattr__(self, "name", str(self.name))
        object.__setattr__(self, "found", str(self.found))
        object.__setattr__(self, "passed", None if self.passed is None else bool(self.passed))
        object.__setattr__(self, "figures", {str(key): float(value) for key, value in self.figures.items()})
