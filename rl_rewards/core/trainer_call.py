"""`reward(prompts=..., completions=..., **columns)`, as TRL and its kin call it."""

import time
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from rl_rewards.chat.quoting import well_formed
from rl_rewards.core.base import BaseReward
from rl_rewards.core.outcomes import Outcome, batch_metrics, outcomes, raise_failures, refuse_partial_skips
from rl_rewards.core.parts import PartPaths
from rl_rewards.core.running import Caller, run
from rl_rewards.core.sample import Sample, Text
from rl_rewards.core.score import Score
from rl_rewards.core.trainer_logs import TrainerLogs, current_logs
from rl_rewards.core.trainer_samples import trainer_samples
from rl_rewards.core.tree import Tree
from rl_rewards.runtime.loop import run_sync
from rl_rewards.runtime.ranks import with_ranks

_MASKING = (
    "'{}' masked a sample and returned None for it. TRL leaves it out of training only if every reward "
    "function returns None: beside a second one, in OnlineDPO and before TRL 1.6, None counts as 0 and the "
    "failed sample can win. Pass one Sum as reward_funcs, or give Tolerate a low fallback."
)


class _Report(NamedTuple):
    """What each rank tells the others at the end of a call."""

    outcomes: list[Outcome]
    usage: Counter[str]
    logs: Any


class TrainerCalls:
    """One reward's calls, and what is remembered from each to the next."""

    def __init__(self) -> None:
        self._parts: PartPaths | None = None
        self._warned_of_masking = False

    def answer(
        self,
        reward: BaseReward,
        prompts: Sequence[Text],
        completions: Sequence[Text],
        columns: dict[str, Any],
    ) -> list[float | None]:
        _, scores = self.score(reward, prompts, completions, columns)
        if not self._warned_of_masking and any(score.status == "masked" for score in scores):
            self._warned_of_masking = True
            warnings.warn(_MASKING.format(reward.__name__), stacklevel=3)
        return [score.value for score in scores]

    def score(
        self,
        reward: BaseReward,
        prompts: Sequence[Text],
        completions: Sequence[Text],
        columns: dict[str, Any],
    ) -> tuple[list[Sample], list[Score]]:
        log_metric, log_extra = columns.get("log_metric"), columns.get("log_extra")
        tree, logs = Tree(reward), TrainerLogs(columns.get("trainer_state"))

        async def score_with_ranks() -> tuple[list[Sample], list[Score], list[_Report]]:
            current_logs.set(logs)
            # A trainer that passes `log_metric` calls on every rank, so its metrics can cover whole groups.
            async with with_ranks(join=tree.takes_turns or log_metric is not None) as ranks:
                samples = trainer_samples(tree, prompts, completions, columns)
                before = tree.counters()
                scores = await run(tree, samples, Caller())
                raise_failures(tree.name, samples, scores)
                mine = _Report(
                    outcomes(tree, samples, scores), tree.counters() - before, logs.summary(len(samples))
                )
                return samples, scores, await ranks.finish(mine)

        started = time.perf_counter()
        samples, scores, gathered = run_sync(score_with_ranks())
        seconds = time.perf_counter() - started
        all_outcomes = [outcome for report in gathered for outcome in report.outcomes]
        refuse_partial_skips(tree.name, all_outcomes)

        logs.pass_on([report.logs for report in gathered], log_metric, log_extra)
        if log_metric:
            used = {f"usage/{name}": sum(r.usage[name] for r in gathered) for name in tree.counters()}
            for key, value in (self._metrics(tree, all_outcomes) | used | {"seconds": seconds}).items():
                log_metric(f"rewards/{tree.name}/{key}", value)
        if log_extra:
            log_extra(f"{tree.name}/reason", [_printable(score) for score in scores])
        return samples, scores

    def _metrics(self, tree: Tree, all_outcomes: Sequence[Outcome]) -> dict[str, float]:
        # Learnt from all ranks' scores: TRL gathers each key, so one that a rank lacks would hang it.
        self._parts = self._parts or PartPaths(tree)
        self._parts.learn(path for outcome in all_outcomes for path in outcome.values)
        return batch_metrics(all_outcomes, self._parts.paths, tree.group_size)


def _printable(score: Score) -> str:
    """A cell for the completions table. The status comes first, so a spreadsheet never sees a formula."""
    return well_formed(f"{score.status}: {score.reason}".removesuffix(": "), "?")
