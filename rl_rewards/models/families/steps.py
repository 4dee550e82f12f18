"""What process reward models share: a score for each step, and one number made of them."""

import dataclasses
import math
import statistics
from abc import abstractmethod
from collections.abc import Callable, Sequence

from rl_rewards.core.score import Score
from rl_rewards.models.families.base import Family
from rl_rewards.models.network import Outputs, Tokens

_REDUCTIONS: dict[str, Callable[[Sequence[float]], float]] = {
    "min": min,
    "mean": statistics.fmean,
    "product": math.prod,
    "last": lambda values: values[-1],
}


class ProcessFamily(Family):
    scores_steps = True
    own_options = ("reduce",)

    def score(self, tokens: Tokens, outputs: Outputs) -> Score:
        if not all(math.isfinite(logit) for row in outputs for logit in row):
            return Score.failed("the model gave a step a score that is not a finite number")
        values = [(1 + math.tanh(self._log_odds(row) / 2)) / 2 for row in outputs]  # the sigmoid
        reduce = self.options.reduce or "min"
        reason = "; ".join(filter(None, [f"{reduce} over {len(values)} step(s)", self._reason(tokens)]))
        parts = {f"step_{number}": Score(value) for number, value in enumerate(values, 1)}
        return Score.of(_REDUCTIONS[reduce](values), reason, parts)

    @abstractmethod
    def _log_odds(self, row: Sequence[float]) -> float:
        """That a step is right, from the head's outputs at its end."""

    def _fit_steps(self, ids: list[int], ends: Sequence[int]) -> Tokens:
        """Read the steps that are left after the cut. What follows the last cannot change its score."""
        tokens = self._fit(ids[: ends[-1] + 1] if ends else ids)
        lost = ends[-1] + 1 - len(tokens.ids) if ends else 0
        positions = tuple(end - lost for end in ends if end - lost >= self._kept_start(ids))
        return dataclasses.replace(tokens, positions=positions or tokens.positions)
