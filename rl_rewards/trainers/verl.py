"""verl's `compute_score`."""

import pickle
from collections.abc import Callable, Mapping
from functools import cached_property, lru_cache
from typing import Any

from rl_rewards.core.columns import ABSENT, column, without
from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import Sample
from rl_rewards.errors import UsageError
from rl_rewards.plain import from_array
from rl_rewards.runtime.loop import run_async, run_sync
from rl_rewards.runtime.process import fork_safe
from rl_rewards.trainers.limits import refuse_groups, refuse_sleeping, tree_of
from rl_rewards.trainers.numbers import Numbers
from rl_rewards.trainers.scorer import SharedScorer

_PLURALS = ("data_sources", "solution_strs", "ground_truths", "extra_infos")  # from the `batch` manager


def verl_compute_score(
    reward: Reward, *, skipped: float | None = None, asynchronous: bool = False
) -> Callable[..., Any]:
    """The `compute_score` for the file that verl's `reward.custom_reward_function.path` names.

    verl passes no prompt: for a reward that needs it, copy it into the data's `extra_info["prompt"]`. A
    failed or masked sample raises `RewardError`. Rewards that need whole groups are refused.

    Args:
        reward: The reward. If the chat template opens the reply with "<think>", set its `prefill`.
        skipped: The value of a skipped sample. verl cannot skip, so without it such a sample is an error.
        asynchronous: Return an async function. verl runs a plain one on at most 32 threads, which caps a
            batch, but its `remote` reward manager takes only a plain one.

    Returns:
        A function that gives a dict of the "score" and each of its parts.

    Example:
        >>> from rl_rewards import Verifier
        >>> from rl_rewards.trainers import verl_compute_score
        >>> compute_score = verl_compute_score(Verifier())
        >>> compute_score(data_source="sums", solution_str="It is 4.", ground_truth="4")
        {'score': 1.0}
    """
    adapter = _Adapter(reward, skipped)
    return adapter.compute_score_async if asynchronous else adapter.compute_score


class _Result(dict[str, float]):
    """For verl's `prime` manager, which reads any result that is not a number as `result[0]`."""

    def __missing__(self, key: Any) -> float:
        if key == 0:
            return self["score"]
        raise KeyError(key)


@fork_safe
class _Adapter:
    def __init__(self, reward: Reward, skipped: float | None, result: type = dict) -> None:
        self._arguments, self._result = (reward, skipped), result
        tree = tree_of(reward)
        no_groups = refuse_groups(tree, "verl", "algorithm.adv_estimator=grpo")
        refuse_sleeping(tree, "verl")
        self._numbers, self._scorer = Numbers(tree, skipped), SharedScorer(reward, no_groups)
        self._dotted = [name for name in (*tree.columns, *tree.reference_columns) if "." in name]
        self._needs_prompt = tree.need("needs_prompt")
        self._no_prompt = (
            f"'{tree.name}' needs the prompt, which verl does not pass. Copy each row's prompt "
            'into extra_info["prompt"] in the data set, as a string or as messages.'
        )

    def compute_score(self, *args: Any, **kwargs: Any) -> Any:
        return run_sync(self.compute_score_async(*args, **kwargs))

    async def compute_score_async(
        self,
        data_source: Any = None,
        solution_str: str = "",
        ground_truth: Any = None,
        extra_info: Mapping[str, Any] | None = None,
        **others: Any,
    ) -> Any:
        if "solution_strs" not in others:
            return (await self._score([self._sample(data_source, solution_str, ground_truth, extra_info)]))[0]
        nothing = [None] * len(others["solution_strs"])
        columns = [nothing if others.get(name) is None else others[name] for name in _PLURALS]
        if any(len(values) != len(nothing) for values in columns):
            raise UsageError(f"{', '.join(_PLURALS)} must each have one entry a sample")
        return await self._score(list(map(self._sample, *columns)))

    def _sample(
        self, data_source: Any, text: str, ground_truth: Any, extra: Mapping[str, Any] | None
    ) -> Sample:
        info = {key: from_array(value) for key, value in (extra or {}).items()}
        # A dotted name may be that of the data set's row, which verl has taken apart.
        row = {"extra_info": info, "reward_model": {"ground_truth": from_array(ground_truth)}}
        info |= {name: value for name in self._dotted if (value := column(row, name)) is not ABSENT}
        info["data_source"] = data_source
        prompt = info.pop("prompt", None)
        sample = Sample("" if prompt is None else prompt, text, from_array(ground_truth), info=info)
        return without("prompt", sample, self._needs_prompt, self._no_prompt) if prompt is None else sample

    async def _score(self, samples: list[Sample]) -> list[dict[str, float]]:
        scores = await run_async(self._scorer.score(samples))
        rewards, parts = self._numbers.rewards(samples, scores), self._numbers.parts.values(scores)
        return [
            self._result({"score": value} | {key: values[row] for key, values in parts.items()})
            for row, value in enumerate(rewards)
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self._pickled,)

    @cached_property
    def _pickled(self) -> bytes:
        import cloudpickle

        return cloudpickle.dumps(self._arguments)


@lru_cache(maxsize=8)
def _unpickled(arguments: bytes) -> _Adapter:
    """The `prime` manager sends it to a worker with every sample, and the reward is to start there once."""
    reward, skipped = pickle.loads(arguments)
    return _Adapter(reward, skipped, _Result)
