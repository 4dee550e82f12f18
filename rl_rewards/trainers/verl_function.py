"""verl's `compute_score`."""

import pickle
import sys
import traceback
from collections.abc import Callable, Mapping
from typing import Any

from rl_rewards.core.call import SET_PREFILL
from rl_rewards.core.columns import ABSENT, Missing, column, truncation_in
from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import Sample
from rl_rewards.core.tree import Node
from rl_rewards.errors import UsageError
from rl_rewards.plain import from_array, widen_floats
from rl_rewards.rewards.functions.reward import check_keywords_are_unread
from rl_rewards.runtime.loop import run_async, run_sync
from rl_rewards.trainers.limits import refuse_colocation, refuse_groups, tree_for_adapter
from rl_rewards.trainers.scorer import SharedScorer
from rl_rewards.trainers.scores import ScoreConverter
from rl_rewards.trainers.verl_run import stopping_the_run_on_error

_BATCH_ARGUMENTS = ("data_sources", "solution_strs", "ground_truths", "extra_infos")
# verl adds these by itself when it serves a reward model.
_ROUTER_ARGUMENTS = ("reward_router_address", "reward_model_tokenizer")
_NO_PROMPT = (
    'verl does not pass it. Copy each row\'s prompt into extra_info["prompt"] in the data set, '
    "as a string or as messages."
)
# These reward managers catch every exception and give the sample 0. The keys are their modules.
_MANAGERS_THAT_SCORE_FAILURES = {
    "verl.workers.reward_manager.prime": "prime",
    "verl.experimental.reward_loop.reward_manager.limited": "rate_limited",
}


def verl_compute_score(
    reward: Reward, *, skipped: float | None = None, asynchronous: bool = False
) -> Callable[..., Any]:
    """The `compute_score` for the file that verl's `reward.custom_reward_function.path` names.

    verl passes no prompt: for a reward that needs it, copy it into the data's `extra_info["prompt"]`. A
    failed or masked sample stops the run. `verl_reward_manager` has neither limit.
    Rewards that need whole groups are refused.

    Args:
        reward: The reward. verl does not show the chat template, so the reward needs a `prefill`: the text
            with which the template opens the reply, such as "<think>", or "" if it opens nothing.
            A function in verl's or TRL's own style needs none.
        skipped: The value of a skipped sample. verl cannot skip, so without it such a sample is an error.
        asynchronous: Return an async function. verl runs a plain one on at most 32 threads, which caps a
            batch and can starve a group that waits at a server. Its `remote` manager takes only a plain one.

    Returns:
        A function that gives a dict of the "score" and each of its parts.

    Example:
        >>> from rl_rewards import Verifier
        >>> from rl_rewards.trainers import verl_compute_score
        >>> compute_score = verl_compute_score(Verifier(prefill=""))
        >>> compute_score(data_source="sums", solution_str="It is 4.", ground_truth="4")
        {'score': 1.0}
    """
    with stopping_the_run_on_error():  # verl loads the file in its reward workers.
        adapter = _Adapter(reward, skipped)
    return adapter.compute_score_async if asynchronous else adapter.compute_score


class _Adapter:
    def __init__(self, reward: Reward, skipped: float | None, result_type: type = dict) -> None:
        self._reward, self._skipped, self._result_type = reward, skipped, result_type
        root = tree_for_adapter(reward)
        _check_tree(root)
        self._root = root
        self._converter = ScoreConverter(root, skipped)
        self._scorer = SharedScorer(reward, _check_tree)
        self._dotted_columns = [name for name in (*root.columns, *root.reference_columns) if "." in name]

    def compute_score(self, *args: Any, **kwargs: Any) -> Any:
        _refuse_manager_that_scores_failures()
        with stopping_the_run_on_error():
            return run_sync(self._compute_score(*args, **kwargs))

    async def compute_score_async(self, *args: Any, **kwargs: Any) -> Any:
        _refuse_manager_that_scores_failures()
        with stopping_the_run_on_error():
            return await run_async(self._compute_score(*args, **kwargs))

    async def _compute_score(
        self,
        data_source: Any = None,
        solution_str: str = "",
        ground_truth: Any = None,
        extra_info: Mapping[str, Any] | None = None,
        **others: Any,
    ) -> Any:
        reward_kwargs = {
            name: others[name] for name in others if name not in _BATCH_ARGUMENTS + _ROUTER_ARGUMENTS
        }
        if reward_kwargs:
            check_keywords_are_unread(self._root, reward_kwargs)
        if "solution_strs" not in others:
            (result,) = await self._score([self._sample(data_source, solution_str, ground_truth, extra_info)])
            return result
        # The `batch` manager passes a list for each argument.
        count = len(others["solution_strs"])
        columns = [[None] * count if others.get(name) is None else others[name] for name in _BATCH_ARGUMENTS]
        if any(len(values) != count for values in columns):
            raise UsageError(f"{', '.join(_BATCH_ARGUMENTS)} must each have one entry a sample")
        return await self._score(list(map(self._sample, *columns)))

    def _sample(
        self, data_source: Any, text: str, ground_truth: Any, extra_info: Mapping[str, Any] | None
    ) -> Sample:
        reference = from_array(widen_floats(ground_truth))
        info = {name: from_array(widen_floats(value)) for name, value in (extra_info or {}).items()}
        # A dotted name may refer to the data set's row, which verl has taken apart.
        row = {"extra_info": dict(info), "reward_model": {"ground_truth": reference}}
        for name in self._dotted_columns:
            if column(row, name) is not ABSENT:
                info[name] = column(row, name)
        info["data_source"] = data_source
        prompt = info.pop("prompt", None)
        return Sample(
            "" if prompt is None else prompt, text, reference, info=info, truncated=truncation_in(info)
        )

    async def _score(self, samples: list[Sample]) -> list[dict[str, float]]:
        has_prompts = all(sample.prompt for sample in samples)
        missing = Missing(prompt="" if has_prompts else _NO_PROMPT, reference_source="ground_truth")
        scores = await self._scorer.score(samples, missing)
        rewards = self._converter.rewards(samples, scores)
        parts = self._converter.metric_keys.values(scores)
        return [
            self._result_type(score=reward, **{name: values[row] for name, values in parts.items()})
            for row, reward in enumerate(rewards)
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle  # Unlike pickle, it can send a reward that holds a lambda.

        return _unpickle_adapter, (cloudpickle.dumps((self._reward, self._skipped)),)


def _unpickle_adapter(arguments: bytes) -> _Adapter:
    reward, skipped = pickle.loads(arguments)
    return _Adapter(reward, skipped, _Result)


def _check_tree(root: Node) -> None:
    refuse_groups(root, "verl", "algorithm.adv_estimator=grpo, or use verl_reward_manager")
    refuse_colocation(root, "verl")
    for node in root.walk():
        if node.prefill is None and node.traits.needs_prefill is not False:
            raise UsageError(
                f"'{node.name}' has no prefill, and verl does not show how the chat template opens a reply. "
                f"So a draft that is cut off while thinking could be paid as an answer. {SET_PREFILL}"
            )


def _refuse_manager_that_scores_failures() -> None:
    """A manager tells its function nothing of itself, so only the stack shows which one is calling."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        manager = _MANAGERS_THAT_SCORE_FAILURES.get(frame.f_globals.get("__name__", ""))
        if manager:
            raise _stop_the_run(manager)


class _Result(dict[str, float]):
    """`prime` scores in other processes, where its stack may not show. It then reads `result[0]`."""

    def __missing__(self, key: Any) -> float:
        raise _stop_the_run("prime") if key == 0 else KeyError(key)


def _stop_the_run(manager: str) -> SystemExit:
    """These managers would turn an ordinary exception into a score of 0 too."""
    return SystemExit(
        f"verl's '{manager}' reward manager gives 0 to a sample whose scorer failed, and the policy would "
        "learn from that. Set reward.reward_manager.name=naive."
    )
