"""What a reward tells `rl-rewards check`."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Check:
    """One row of the table: what was looked at, and what was found.

    `passed` is False for a fault, and None for a row that only informs. `figures` go into the JSON.
    """

    name: str
    found: str
    passed: bool | None = None
    figures: Mapping[str, float] = field(default_factory=dict, kw_only=True)

    def __post_init__(self) -> None:
        # A comparison of arrays gives a truth value that is not a bool, and a figure may be a tensor.
        object.__setattr__(self, "name", str(self.name))
        object.__setattr__(self, "found", str(self.found))
        object.__setattr__(self, "passed", None if self.passed is None else bool(self.passed))
        object.__setattr__(self, "figures", {str(key): float(value) for key, value in self.figures.items()})
