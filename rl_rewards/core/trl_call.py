"""TRL's call, `reward(prompts=..., completions=..., **columns)`, from its arguments to its metrics."""

from __future__ import annotations

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence, Sized
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from rl_rewards.chat.clues import row_has_tools
from rl_rewards.chat.messages import as_messages, has_other_speakers
from rl_rewards.chat.quoting import replace_surrogates
from rl_rewards.chat.thinking import left_open
from rl_rewards.chat.tokenizers import Policy
from rl_rewards.core.call import SET_PREFILL, Call, score_batch, start_for
from rl_rewards.core.columns import ColumnReader, Missing, truncation_in
from rl_rewards.core.markup import check_template
from rl_rewards.core.metrics import PartPaths, TrainerLogs, batch_metrics
from rl_rewards.core.outcomes import (
    Outcome,
    check_skips,
    failure_error,
    outcomes,
    show_sample,
    with_group_means,
)
from rl_rewards.core.sample import EVALUATION, POLICY_TOKENS, Sample, Text
from rl_rewards.core.score import Score
from rl_rewards.core.tree import Node, build, current_tree
from rl_rewards.core.trl_trainer import TrlTrainer, find_trainer
from rl_rewards.errors import RewardError, UsageError
from rl_rewards.runtime.loop import CallersThread, run_sync
from rl_rewards.runtime.ranks import trainer_ranks

if TYPE_CHECKING:
    from rl_rewards.core.reward import Reward


class _RankReport(NamedTuple):
    """What each rank tells the others at the end of a call."""

    outcomes: list[Outcome]
    usage: Counter[str]
    logged_metrics: list[tuple[str, float]]
    logged_columns: list[str]  # These have a value for each of the rank's samples.
    messages: Sequence[Any] = ()  # There is one from each reward that has the trait `to_ranks`.


class ScoredBatch(NamedTuple):
    samples: list[Sample]
    scores: list[Score]
    all_outcomes: list[Outcome]  # These cover every rank. They are left out if no other rank takes part.

    def with_group_means(self, root: Node, values: Sequence[float | None]) -> list[float | None]:
        own = outcomes(root, self.samples, self.scores)
        return with_group_means(values, own, self.all_outcomes or own)


class TrlCalls:
    """Answers a trainer's calls of one started reward, and remembers which parts it logs."""

    def __init__(self, root: Node) -> None:
        self.root = root
        # These are the traits of the rewards that send a message to the other ranks after each call.
        self.talkers = [node.traits for node in root.walk_local() if node.traits.to_ranks]
        self._reader = ColumnReader(root)
        self._parts = PartPaths(root)
        self._call_count = 0
        self._has_checked_template = False

    def read(
        self,
        prompts: Sequence[Text],
        completions: Sequence[Text],
        columns: Mapping[str, Any],
        trainer: TrlTrainer | None,
    ) -> tuple[list[Sample], Missing]:
        """Turn the call's arguments into samples. `columns` has all the other arguments."""
        if isinstance(prompts, str) or isinstance(completions, str):
            raise UsageError("prompts and completions must be lists, with one entry a sample")
        if trainer:
            columns = trainer.with_exact_floats(columns)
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
        environments = per_sample.pop("environments", None) or [None] * len(completions)

        samples, missing = [], Missing()
        for position, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
            row = {name: values[position] for name, values in per_sample.items()} | shared
            # A data set's own column may describe another reply, so the trainer's word comes first.
            truncated = trainer.was_truncated(_ids_in(row)) if trainer else None
            if truncated is None:
                truncated = truncation_in(row)
            sample, missing_from_row = self._reader.sample(
                prompt, completion, row, truncated=truncated, environment=environments[position]
            )
            samples.append(sample)
            missing = missing.union(missing_from_row)
        return (self._with_trainers_facts(samples, trainer) if trainer else samples), missing

    def _with_trainers_facts(self, samples: Sequence[Sample], trainer: TrlTrainer) -> list[Sample]:
        self._call_count += 1
        groups = trainer.groups(len(samples), self._call_count)
        if trainer.normalizes_each_reward and not trainer.has_other_rewards:
            _refuse_lone_sum(self.root)
        policy = trainer.policy(self.root.all_tags)
        if policy:
            samples = [self._as_generated(sample, policy) for sample in samples]
            self._check_template(samples, policy, trainer)

        completed, is_evaluating = [], trainer.is_evaluating
        for position, sample in enumerate(samples):
            ids = _ids_in(sample.info)
            info = {**sample.info, EVALUATION: True} if is_evaluating else sample.info
            count = trainer.policy_tokens(ids)
            if count is None and ids and policy and has_other_speakers(sample.completion):
                count = policy.count_written(as_messages(sample.completion, "assistant"))
            if count is not None:
                info = {**info, POLICY_TOKENS: count}
            group = groups[position] if groups and sample.group is None else sample.group
            completed.append(replace(sample, group=group, info=info))
        return completed

    def _as_generated(self, sample: Sample, policy: Policy) -> Sample:
        """Add what only the trainer's template and token ids show: the prefill, and tags lost in decoding."""
        completion = policy.as_generated(sample.prompt, sample.completion, _ids_in(sample.info))
        prefill, tags = policy.opening(sample.prompt)
        if isinstance(sample.prompt, str) and not (self.root.sets_prefill or left_open(sample.prompt)):
            prefill = ""  # No template is applied to a plain prompt, so it shows all that the policy saw.
        return replace(sample, completion=completion, prefill=prefill, tags=tags.as_setting())

    def _check_template(self, samples: Sequence[Sample], policy: Policy, trainer: TrlTrainer) -> None:
        if policy.template_error and self.root.lacks_prefill:
            raise UsageError(
                f"'{self.root.name}' could not render the trainer's chat template to see how it opens "
                f"a reply ({policy.template_error}). {SET_PREFILL}"
            )
        if not self._has_checked_template and any(not isinstance(s.prompt, str) for s in samples):
            has_tools = any(row_has_tools(sample.info) for sample in samples)
            check_template(self.root, policy.render, has_tools, trainer.parses_replies)
            self._has_checked_template = True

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
            metrics |= self.root.gauges()
            metrics["seconds"] = seconds
            for path, node in self._parts.nodes.items():
                metrics[f"seconds/{path}"] = logs.seconds_in(node)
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
    is_from_trainer = "completion_ids" in columns or "log_metric" in columns
    trainer = find_trainer(columns) if is_from_trainer else None
    batch = score_for_trainer(reward, prompts, completions, columns, is_trl_call=True, trainer=trainer)
    values = [score.value for score in batch.scores]
    masked = [position for position, score in enumerate(batch.scores) if score.status == "masked"]
    if not masked:
        return values

    if trainer and trainer.is_online_dpo:
        # It counts None as 0, and picks a winner even from a tie.
        raise RewardError(
            f"'{reward.__name__}' masked a sample: {batch.scores[masked[0]].reason}\n"
            f"{show_sample(batch.samples[masked[0]])}\n"
            "This trainer cannot mask: to train through rare failures, use Tolerate with a fallback."
        )
    if trainer and trainer.has_other_rewards and not trainer.normalizes_each_reward:
        return batch.with_group_means(current_tree(reward), values)
    return values


def score_for_trainer(
    reward: Reward,
    prompts: Sequence[Text],
    completions: Sequence[Text],
    columns: Mapping[str, Any],
    *,
    is_trl_call: bool,
    trainer: TrlTrainer | None = None,
) -> ScoredBatch:
    """Score one rank's share of a step, and log its metrics. A failure on any rank raises on all."""
    started = time.perf_counter()
    logs = TrainerLogs(columns.get("trainer_state"))
    # A trainer that passes `log_metric` calls on every rank, so the metrics can cover whole groups.
    has_metrics = columns.get("log_metric") is not None
    is_on_every_rank = has_metrics or bool(trainer and trainer.is_swift)
    # A function may use what belongs to the trainer's thread, such as a database connection.
    callers_thread = CallersThread() if threading.current_thread() is threading.main_thread() else None
    ranks = None
    try:
        calls = _start(reward, prompts, completions, columns, trainer)
        root = calls.root
        talkers = calls.talkers
        if is_on_every_rank or root.syncs_ranks or (talkers and trainer and trainer.is_online_dpo):
            ranks = trainer_ranks()
        has_other_ranks = ranks is not None and ranks.size > 1
        samples, missing = calls.read(prompts, completions, columns, trainer)
        usage_before = root.counters() if has_metrics else Counter()
        call = Call(
            missing,
            is_trl_call=is_trl_call,
            trainer_logs=logs,
            ranks=ranks,
            callers_thread=callers_thread,
            has_other_ranks=has_other_ranks,
        )
        # With other ranks, the skips are checked below, on whole groups.
        scores = run_sync(
            score_batch(reward, samples, call, allow_partial_skips=ranks is not None), callers_thread
        )
        if any(score.status == "failed" for score in scores):
            raise failure_error(root.name, samples, scores)

        filled = [key for key, values in logs.extras.items() if len(values) == len(samples)]
        reports = [_RankReport([], Counter(), logs.metrics, filled)]
        if ranks is not None:
            usage = root.counters() - usage_before
            messages = [traits.to_ranks() for traits in talkers if has_other_ranks and traits.to_ranks]
            report = _RankReport(outcomes(root, samples, scores), usage, logs.metrics, filled, messages)
            reports = run_sync(ranks.finish(report))
    except Exception as error:
        if ranks is None and (is_on_every_rank or _syncs_ranks(reward)):
            ranks = trainer_ranks()
        if ranks is not None:
            run_sync(ranks.announce(error))
        raise

    for position, traits in enumerate(talkers):
        if has_other_ranks and traits.from_ranks:
            traits.from_ranks([report.messages[position] for report in reports])
    batch = ScoredBatch(samples, scores, [outcome for report in reports for outcome in report.outcomes])
    if batch.all_outcomes:
        check_skips(root.name, batch.all_outcomes)
    calls.log(reports, batch, time.perf_counter() - started, logs, columns)
    return batch


def _start(
    reward: Reward,
    prompts: Sequence[Text],
    completions: Sequence[Text],
    columns: Mapping[str, Any],
    trainer: TrlTrainer | None,
) -> TrlCalls:
    """Start the reward if this is its first call, and return what answers its calls."""
    lifetime = reward._reward_lifetime
    root = lifetime.root
    if root is None:
        samples, missing = TrlCalls(build(reward)).read(prompts, completions, columns, trainer)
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


def _refuse_lone_sum(root: Node) -> None:
    """TRL would normalise the total, where GDPO normalises each of its parts."""
    for node in root.walk():
        if node.traits.adds_parts and len(node.children) > 1:
            raise UsageError(
                f"multi_objective_aggregation='normalize_then_sum' normalises each reward function, but "
                f"'{node.name}' has added its parts up already, which turns GDPO off. "
                "For the same advantages, "
                'use Normalize(Sum({"a": Normalize(a), "b": Normalize(b)}), by="batch") with '
                "multi_objective_aggregation='sum_then_normalize' and scale_rewards='none'. "
                "Or pass the parts to TRL as a list."
            )


def _ids_in(row: Mapping[str, Any]) -> list[int]:
    ids = row.get("completion_ids")
    return ids if isinstance(ids, list) else []
