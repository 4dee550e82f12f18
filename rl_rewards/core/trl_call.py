"""TRL's call, `reward(prompts=..., completions=..., **columns)`, and all that is read from its trainer."""

from __future__ import annotations

import sys
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence, Sized
from dataclasses import replace
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple

from rl_rewards.chat.quoting import replace_surrogates
from rl_rewards.chat.thinking import left_open
from rl_rewards.chat.tokenizers import Policy
from rl_rewards.core.call import SET_PREFILL, Call, score_batch, start_for
from rl_rewards.core.columns import ColumnReader, Missing
from rl_rewards.core.metrics import PartPaths, TrainerLogs, batch_metrics
from rl_rewards.core.outcomes import TOTAL, Outcome, check_skips, failure_error, outcomes, show_sample
from rl_rewards.core.sample import Sample, Text
from rl_rewards.core.score import Score
from rl_rewards.core.tree import Node, build, current_tree
from rl_rewards.errors import RewardError, UsageError
from rl_rewards.runtime.loop import run_sync
from rl_rewards.runtime.ranks import trainer_ranks

if TYPE_CHECKING:
    from rl_rewards.core.reward import Reward


class _RankReport(NamedTuple):
    """What each rank tells the others at the end of a call."""

    outcomes: list[Outcome]
    usage: Counter[str]
    logged_metrics: list[tuple[str, float]]
    logged_columns: list[str]  # These have a value for each of the rank's samples.


class ScoredBatch(NamedTuple):
    samples: list[Sample]
    scores: list[Score]
    all_outcomes: list[Outcome]  # These cover every rank. They are left out if no other rank takes part.


class TrlCalls:
    """Answers a trainer's calls of one started reward, and remembers which parts it logs."""

    def __init__(self, root: Node) -> None:
        self.root = root
        self._reader = ColumnReader(root)
        self._parts = PartPaths(root)

    def read(
        self, prompts: Sequence[Text], completions: Sequence[Text], columns: Mapping[str, Any]
    ) -> tuple[list[Sample], Missing]:
        """Turn the call's arguments into samples. `columns` has all the other arguments."""
        if isinstance(prompts, str) or isinstance(completions, str):
            raise UsageError("prompts and completions must be lists, with one entry a sample")
        per_sample, shared = {}, {}
        for name, values in columns.items():
            if isinstance(values, str | int | float):
                shared[name] = values
            elif isinstance(values, Sized) and not isinstance(values, bytes | Mapping):
                per_sample[name] = list(columns[name])  # A pandas Series is not indexed by position.
        for name, values in {"prompts": prompts, **per_sample}.items():
            if len(values) != len(completions):
                raise UsageError(f"'{name}' has {len(values)} entries for {len(completions)} completions")
        if columns.get("trainer_state") is not None:
            shared["step"] = columns["trainer_state"].global_step

        samples, missing = [], Missing()
        for position, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
            row = {name: values[position] for name, values in per_sample.items()} | shared
            sample, missing_from_row = self._reader.sample(prompt, completion, row)
            samples.append(sample)
            missing = missing.union(missing_from_row)
        policy = _policy_of(_trainer_of(columns))
        return (self._as_generated(samples, policy) if policy else samples), missing

    def _as_generated(self, samples: Sequence[Sample], policy: Policy) -> list[Sample]:
        """Add what only the trainer's template and token ids show: the prefill, and tags lost in decoding."""
        sets_prefill = self.root.sets_prefill
        restored = []
        for sample in samples:
            ids = sample.info.get("completion_ids")
            completion = policy.as_generated(
                sample.prompt, sample.completion, ids if isinstance(ids, list) else []
            )
            if isinstance(sample.prompt, str):
                # No template is applied to a plain prompt, so the policy saw nothing that it does not show.
                prefill = None if sets_prefill or left_open(sample.prompt) else ""
            else:
                prefill = policy.prefill(sample.prompt)
            restored.append(replace(sample, completion=completion, prefill=prefill))
        if policy.template_error and self.root.lacks_prefill:
            raise UsageError(
                f"'{self.root.name}' could not render the trainer's chat template to see how it opens "
                f"a reply ({policy.template_error}). {SET_PREFILL}"
            )
        return restored

    def log(
        self,
        reports: Sequence[_RankReport],
        batch: ScoredBatch,
        seconds: float,
        logs: TrainerLogs,
        columns: Any,
    ) -> None:
        """Log the same keys on every rank. TRL gathers each key, so one that a rank lacks would hang it."""
        log_metric, log_extra, name = columns.get("log_metric"), columns.get("log_extra"), self.root.name
        if log_metric:
            logged = defaultdict(list)
            for report in reports:
                for key, value in report.logged_metrics:
                    logged[key].append(value)
            for key, values in logged.items():
                log_metric(key, sum(values) / len(values))

            self._parts.learn(path for outcome in batch.all_outcomes for path in outcome.values)
            metrics = batch_metrics(batch.all_outcomes, self._parts.paths, self.root.group_size)
            for counter in self.root.counters():
                metrics[f"usage/{counter}"] = sum(report.usage[counter] for report in reports)
            metrics["seconds"] = seconds
            for key, value in metrics.items():
                log_metric(f"rewards/{name}/{key}", value)
        if log_extra:
            for key in sorted(set(logs.extras).intersection(*(report.logged_columns for report in reports))):
                log_extra(key, logs.extras[key])
            # The status comes first, so that a spreadsheet never takes a cell for a formula.
            reasons = [f"{score.status}: {score.reason}".removesuffix(": ") for score in batch.scores]
            log_extra(f"{name}/reason", [replace_surrogates(reason, "?") for reason in reasons])


def answer_trl(
    reward: Reward, prompts: Sequence[Text], completions: Sequence[Text], columns: Mapping[str, Any]
) -> list[float | None]:
    """Return a number for each completion, or None for one that TRL is to leave out."""
    batch = score_for_trainer(reward, prompts, completions, columns, is_trl_call=True)
    values = [score.value for score in batch.scores]
    masked = [position for position, score in enumerate(batch.scores) if score.status == "masked"]
    if not masked:
        return values

    is_from_trainer = columns.get("trainer_state") is not None and "completion_ids" in columns
    if is_from_trainer and "log_metric" not in columns:
        # This is how OnlineDPOTrainer calls. It counts None as 0, and picks a winner even from a tie.
        raise RewardError(
            f"'{reward.__name__}' masked a sample: {batch.scores[masked[0]].reason}\n"
            f"{show_sample(batch.samples[masked[0]])}\n"
            "This trainer cannot mask: to train through rare failures, use Tolerate with a fallback."
        )
    if _may_count_none_as_zero(columns):
        # With its group's mean, a masked sample neither wins nor loses by this reward.
        mine = outcomes(current_tree(reward), batch.samples, batch.scores)
        group_values = defaultdict(list)
        for outcome in batch.all_outcomes or mine:
            if TOTAL in outcome.values:
                group_values[outcome.group].append(outcome.values[TOTAL])
        for position in masked:
            if others := group_values[mine[position].group]:
                values[position] = fmean(others)
    return values


def score_for_trainer(
    reward: Reward,
    prompts: Sequence[Text],
    completions: Sequence[Text],
    columns: Mapping[str, Any],
    *,
    is_trl_call: bool,
) -> ScoredBatch:
    """Score one rank's share of a step, and log its metrics. A failure on any rank raises on all."""
    started = time.perf_counter()
    logs = TrainerLogs(columns.get("trainer_state"))
    # A trainer that passes `log_metric` calls on every rank, so the metrics can cover whole groups.
    has_metrics = columns.get("log_metric") is not None
    ranks = None
    try:
        calls = _start(reward, prompts, completions, columns)
        root = calls.root
        if has_metrics or root.syncs_ranks:
            ranks = trainer_ranks()
        samples, missing = calls.read(prompts, completions, columns)
        usage_before = root.counters() if has_metrics else Counter()
        call = Call(missing, is_trl_call=is_trl_call, trainer_logs=logs, ranks=ranks)
        # With other ranks, the skips are checked below, on whole groups.
        scores = run_sync(score_batch(reward, samples, call, allow_partial_skips=ranks is not None))
        if any(score.status == "failed" for score in scores):
            raise failure_error(root.name, samples, scores)

        filled = [key for key, values in logs.extras.items() if len(values) == len(samples)]
        reports = [_RankReport([], Counter(), logs.metrics, filled)]
        if ranks is not None:
            usage = root.counters() - usage_before
            report = _RankReport(outcomes(root, samples, scores), usage, logs.metrics, filled)
            reports = run_sync(ranks.finish(report))
    except Exception as error:
        if ranks is None and (has_metrics or _syncs_ranks(reward)):
            ranks = trainer_ranks()
        if ranks is not None:
            run_sync(ranks.announce(error))
        raise

    batch = ScoredBatch(samples, scores, [outcome for report in reports for outcome in report.outcomes])
    if batch.all_outcomes:
        check_skips(root.name, batch.all_outcomes)
    calls.log(reports, batch, time.perf_counter() - started, logs, columns)
    return batch


def _start(
    reward: Reward, prompts: Sequence[Text], completions: Sequence[Text], columns: Mapping[str, Any]
) -> TrlCalls:
    """Start the reward if this is its first call, and return what answers its calls."""
    lifetime = reward._reward_lifetime
    root = lifetime.root
    if root is None:
        samples, missing = TrlCalls(build(reward)).read(prompts, completions, columns)
        root = start_for(reward, samples, missing)
    if lifetime.trl_calls is None or lifetime.trl_calls.root is not root:
        lifetime.trl_calls = TrlCalls(root)
    return lifetime.trl_calls


def _syncs_ranks(reward: Reward) -> bool:
    """Tell whether the other ranks are waiting for a reward that could not start here."""
    try:
        return build(reward).syncs_ranks
    except UsageError:
        return False  # Every rank has met the same error.


def _trainer_of(columns: Mapping[str, Any]) -> Any:
    """TRL does not pass its trainer, but the `log_metric` that it passes is a method of the trainer."""
    return getattr(columns.get("log_metric"), "__self__", None)


def _policy_of(trainer: Any) -> Policy | None:
    processor = getattr(trainer, "processing_class", None)
    if not hasattr(processor, "apply_chat_template"):
        return None
    options = getattr(trainer, "chat_template_kwargs", None) or {}
    return Policy(processor, {"chat_template": getattr(trainer, "chat_template", None), **options})


def _may_count_none_as_zero(columns: Mapping[str, Any]) -> bool:
    """TRL leaves a sample out only if every reward function returns None for it."""
    trainer = _trainer_of(columns)
    if trainer is None:
        # AsyncGRPOTrainer shows nothing of itself, so its number of reward functions is not known.
        return "completion_ids" in columns and "trl.experimental.async_grpo" in sys.modules
    return len(getattr(trainer, "reward_funcs", ())) > 1
