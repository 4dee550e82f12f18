"""`reward(prompts=..., completions=..., **columns)`, as TRL and its kin call it."""

import time
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rl_rewards.core.outcomes import Outcome, batch_metrics, raise_failures, refuse_partial_skips
from rl_rewards.core.sample import Text
from rl_rewards.core.score import Score
from rl_rewards.core.trainer_samples import trainer_samples
from rl_rewards.runtime.loop import run_sync
from rl_rewards.runtime.ranks import with_ranks

if TYPE_CHECKING:
    from rl_rewards.core.reward import Reward

_MASKING = (
    "'{}' masked a sample and returned None for it. TRL leaves it out of training only if every reward "
    "function returns None: beside a second one, in OnlineDPO and before TRL 1.6, None counts as 0 and the "
    "failed sample can win. Pass one Sum as reward_funcs, or give Tolerate a low fallback."
)


def trainer_call(
    reward: "Reward", prompts: Sequence[Text], completions: Sequence[Text], columns: dict[str, Any]
) -> list[float | None]:
    log_metric, log_extra = columns.get("log_metric"), columns.get("log_extra")
    name = reward.__name__

    async def score_with_ranks() -> tuple[list[Score], list[Outcome]]:
        # A trainer that passes `log_metric` calls on every rank, so its metrics can cover whole groups.
        async with with_ranks(join=reward._takes_turns or log_metric is not None) as ranks:
            samples = trainer_samples(reward._column_reader(), prompts, completions, columns)
            scores = await reward._run(samples)
            raise_failures(name, samples, scores)
            gathered = await ranks.finish(reward._outcomes(samples, scores))
        return scores, [outcome for outcomes in gathered for outcome in outcomes]

    started = time.perf_counter()
    scores, outcomes = run_sync(score_with_ranks())
    seconds = time.perf_counter() - started
    refuse_partial_skips(name, outcomes)

    if log_metric:
        metrics = batch_metrics(outcomes, reward._part_paths(), reward._group_size) | {"seconds": seconds}
        for key, value in metrics.items():
            log_metric(f"rewards/{name}/{key}", value)
    if log_extra:
        log_extra(f"{name}/reason", [_printable(score) for score in scores])
    if any(score.status == "masked" for score in scores) and not getattr(reward, "_warned_of_masking", False):
        vars(reward)["_warned_of_masking"] = True
        warnings.warn(_MASKING.format(name), stacklevel=3)
    return [score.value for score in scores]


def _printable(score: Score) -> str:
    """A cell for the completions table. The status comes first, so a spreadsheet never sees a formula."""
    return f"{score.status}: {score.reason}".removesuffix(": ").encode(errors="replace").decode()
