"""The reward that checks a final answer against a reference."""

import re
from collections.abc import Sequence
from typing import Any

from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.core.settings import settings
from rl_rewards.core.text import final_text


@settings
class Verifier(Reward):
    """1.0 if the final answer matches the reference, else 0.0."""

    @property
    def _needs_reference(self) -> bool:
        return True

    async def evaluate(self, samples: Sequence[Sample]) -> list[Score]:
        return [_verify(sample) for sample in samples]


def reference_answers(reference: Any) -> list[str]:
    """The short answers that a stored reference stands for; none if it is missing."""
    if isinstance(reference, list | tuple):
        return [answer for item in reference for answer in reference_answers(item)]
    if reference is None or reference != reference or not str(reference).strip():
        return []
    return [_answer(str(reference))]


def _answer(text: str) -> str:
    text = text[-2000:]
    found = re.findall(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}", text) or re.findall(r"-?\d+(?:[./]\d+)?", text)
    return (found[-1] if found else text).strip()


def _verify(sample: Sample) -> Score:
    accepted = reference_answers(sample.reference)
    if not accepted:
        return Score(None, "skipped", "no reference")
    answer = _answer(final_text(sample))
    return Score(float(answer in accepted), reason=f"answer {answer!r}")
