"""verl's `compute_score`."""

from collections.abc import Callable, Mapping
from typing import Any

from rl_rewards.core.columns import ABSENT, column, without
from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import Sample
from rl_rewards.runtime.loop import run_async, run_sync
from rl_rewards.trainers.limits import refuse_groups, refuse_sleeping, tree_of
from rl_rewards.trainers.numbers import Numbers
from rl_rewards.trainers.scorer import SharedScorer


def verl_compute_score(
    reward: Reward, *, skipped: float | None = None, asynchronous: bool = False
) -> Callable[..., Any]:
    """A `compute_score` that returns the score and its parts. `skipped` is a skipped sample's value.

    verl runs a plain function on at most 32 threads, which caps a batch. An `asynchronous` one has no
    such cap, but the `remote` reward manager cannot call it.
    """
    tree = tree_of(reward)
    no_groups = refuse_groups(tree, "verl", "algorithm.adv_estimator=grpo")
    refuse_sleeping(tree, "verl")
    numbers = Numbers(tree, skipped)
    scorer = SharedScorer(reward, no_groups)
    dotted = [name for name in (*tree.columns, *tree.reference_columns) if "." in name]
    needs_prompt = tree.need("needs_prompt")
    no_prompt = (
        f"'{tree.name}' needs the prompt, which verl does not pass. Copy each row's prompt "
        'into extra_info["prompt"] in the data set, as a string or as messages.'
    )

    async def compute_score_async(
        data_source: Any = None,
        solution_str: str = "",
        ground_truth: Any = None,
        extra_info: Mapping[str, Any] | None = None,
        **_: Any,
    ) -> dict[str, float]:
        info = {key: _plain(value) for key, value in (extra_info or {}).items()}
        # A dotted name may be that of the data set's row, which verl has taken apart.
        row = {"extra_info": info, "reward_model": {"ground_truth": _plain(ground_truth)}}
        info |= {name: value for name in dotted if (value := column(row, name)) is not ABSENT}
        info["data_source"] = data_source
        prompt = info.pop("prompt", None)
        sample = Sample("" if prompt is None else prompt, solution_str, _plain(ground_truth), info=info)
        samples = [without("prompt", sample, needs_prompt, no_prompt) if prompt is None else sample]
        scores = await run_async(scorer.score(samples))
        (value,) = numbers.rewards(samples, scores)
        return {"score": value} | {key: values[0] for key, values in numbers.parts.values(scores).items()}

    def compute_score(*args: Any, **kwargs: Any) -> dict[str, float]:
        return run_sync(compute_score_async(*args, **kwargs))

    return compute_score_async if asynchronous else compute_score


def _plain(value: Any) -> Any:
    """verl's columns can hold NumPy arrays and scalars."""
    return value.tolist() if hasattr(value, "tolist") else value
