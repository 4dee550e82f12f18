"""verl's `compute_score`."""

from collections.abc import Callable, Mapping
from typing import Any

from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import Sample
from rl_rewards.errors import UsageError
from rl_rewards.runtime.loop import run_async, run_sync
from rl_rewards.trainers.limits import refuse_normalize, refuse_sleeping
from rl_rewards.trainers.numbers import Numbers
from rl_rewards.trainers.scorer import SharedScorer, check_reward


def verl_compute_score(
    reward: Reward, *, skipped: float | None = None, asynchronous: bool = False
) -> Callable[..., Any]:
    """A `compute_score` that returns the score and its parts. `skipped` is a skipped sample's value.

    verl runs a plain function on at most 32 threads, which caps a batch. An `asynchronous` one has no
    such cap, but the `remote` reward manager cannot call it.
    """
    check_reward(reward)
    refuse_normalize(reward, "verl", "algorithm.adv_estimator=grpo")
    refuse_sleeping(reward, "verl")
    numbers = Numbers(reward, skipped)
    scorer = SharedScorer(reward)
    needs_prompt = reward._needs_prompt

    async def compute_score_async(
        data_source: Any = None,
        solution_str: str = "",
        ground_truth: Any = None,
        extra_info: Mapping[str, Any] | None = None,
        **_: Any,
    ) -> dict[str, float]:
        info = {key: _plain(value) for key, value in (extra_info or {}).items()}
        info["data_source"] = data_source
        prompt = info.pop("prompt", None)
        if prompt is None and needs_prompt:
            raise UsageError(
                f"'{reward.__name__}' needs the prompt, which verl does not pass. Copy each row's prompt "
                'into extra_info["prompt"] in the data set, as a string or as messages.'
            )
        samples = [Sample("" if prompt is None else prompt, solution_str, _plain(ground_truth), info=info)]
        scores = await run_async(scorer.score(samples))
        parts = {key: values[0] for key, values in numbers.parts(scores).items()}
        return {"score": numbers.rewards(samples, scores)[0], **parts}

    def compute_score(*args: Any, **kwargs: Any) -> dict[str, float]:
        return run_sync(compute_score_async(*args, **kwargs))

    return compute_score_async if asynchronous else compute_score


def _plain(value: Any) -> Any:
    """verl's columns can hold NumPy arrays and scalars."""
    return value.tolist() if hasattr(value, "tolist") else value
