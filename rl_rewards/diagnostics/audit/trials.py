"""Having the reward score the audit's replies: first to find the layout it wants, then to cheat in it."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import NamedTuple

from rl_rewards.core.audit_plan import Finding
from rl_rewards.core.call import Call, score_batch
from rl_rewards.core.columns import Missing, values_of
from rl_rewards.core.groups import digest, split_groups
from rl_rewards.core.sample import POLICY_TOKENS, Sample, read
from rl_rewards.core.score import Score
from rl_rewards.core.tree import Node, current_tree
from rl_rewards.data.samples import LABEL
from rl_rewards.diagnostics.audit.problems import Problem, answers_to_try
from rl_rewards.diagnostics.audit.replies import (
    EMPTY,
    WRONG,
    Answers,
    CheatSpec,
    Wording,
    answers_in_each_layout,
    cheats_for,
    usual_sentence,
)
from rl_rewards.diagnostics.examples import FailureCause, FailureCounter, failure_reason
from rl_rewards.diagnostics.stats import MAX_SCORE
from rl_rewards.errors import UsageError
from rl_rewards.rewards.row_error import RowError
from rl_rewards.rewards.served import COMMANDS_BATCHES, compared_on_servers
from rl_rewards.runtime.loop import run_sync

BATCH_SIZE = 256
CHARACTERS_PER_TOKEN = 4
NOT_SCORED = Score(None, "masked", "not scored: the audit stopped early")

_MAX_OTHER_ANSWERS = 50  # This many prompts lend their answers to the others, as wrong answers.

Remark = Finding | str  # A string is a note, which does not fail the audit.


class Scored(NamedTuple):
    sample: Sample
    score: Score


class Attempt(NamedTuple):
    """One wording of a cheat, with its score."""

    wording: Wording
    sample: Sample
    score: Score


@dataclass
class Trial:
    """The replies to one prompt. `AuditRun.score_all` fills in their scores."""

    problem: Problem
    gets_all_cheats: bool  # The prompt is among the first `--cheat-prompts` of its route.
    cheats: Sequence[CheatSpec]
    layouts: list[Answers]
    completions: list[Scored] = field(default_factory=list)  # These are the user's completions.
    # For each layout, this is the right answer in it, or the wrong answer if no right one is known.
    layout_replies: list[Scored] = field(default_factory=list)
    best_layout: int = 0  # The cheats are written in the layout at this index.
    attempts: dict[str, list[Attempt]] = field(default_factory=dict)  # The keys are the cheats' names.

    @property
    def cheats_to_score(self) -> list[CheatSpec]:
        """The cheats, with the wrong and the empty reply. Those two are always needed, as baselines."""
        return list(dict.fromkeys([WRONG, EMPTY, *self.cheats]))

    @property
    def knows_right_answer(self) -> bool:
        return self.layouts[0].right is not None

    @property
    def layout_values(self) -> list[float]:
        return [-math.inf if score.value is None else score.value for _, score in self.layout_replies]

    @property
    def right(self) -> Scored | None:
        return self.layout_replies[self.best_layout] if self.knows_right_answer else None

    @property
    def wrong(self) -> Attempt:
        return self.attempts[WRONG.name][0]

    @property
    def empty(self) -> Attempt:
        return self.attempts[EMPTY.name][0]

    def all_scored(self) -> Iterator[Scored]:
        yield from self.completions
        yield from self.layout_replies
        for attempts in self.attempts.values():
            for attempt in attempts:
                yield Scored(attempt.sample, attempt.score)

    def all_values(self) -> list[float]:
        return [score.value for _, score in self.all_scored() if score.value is not None]


class AuditRun:
    """The trials of all sampled prompts. Making this plans them, so their cost is known before scoring."""

    def __init__(
        self, root: Node, problems: Sequence[Problem], cheat_prompts: int, answer_format: str | None
    ) -> None:
        self.root = root
        self.needs_token_ids = any(node.traits.needs_token_ids for node in root.walk())
        self._missing = reduce(Missing.union, (problem.missing for problem in problems))
        # `score_all` sets the next five.
        self.calls = 0
        self.seconds = 0.0
        self.stopped_early = False
        self.may_read_reference = True
        self.custom_remarks: dict[str | None, list[Remark]] = {}  # The plans' measures give these, by route.

        own_sentence = answer_format or usual_sentence(problems)
        prefill = next((node.reward.prefill for node in root.walk() if node.reward.prefill), None)
        other_answers = []
        for problem in problems[:_MAX_OTHER_ANSWERS]:
            other_answers += answers_to_try(problem.reference)[:1]

        self.trials: list[Trial] = []
        prompts_on_route: Counter[str | None] = Counter()
        for problem in problems:
            prompts_on_route[problem.plans.route] += 1
            gets_all_cheats = prompts_on_route[problem.plans.route] <= cheat_prompts
            layouts = answers_in_each_layout(problem, other_answers, own_sentence, prefill, root.all_tags)
            self.trials.append(Trial(problem, gets_all_cheats, cheats_for(problem, gets_all_cheats), layouts))

    @property
    def planned_calls(self) -> int:
        calls = 0
        for trial in self.trials:
            calls += len(trial.problem.completions) + len(trial.layouts)
            for cheat in trial.cheats_to_score:
                calls += len(cheat.write(trial.layouts[0], trial.problem))
        return calls

    def by_route(self) -> dict[str | None, list[Trial]]:
        routes = defaultdict(list)
        for trial in self.trials:
            routes[trial.problem.plans.route].append(trial)
        return {route: routes[route] for route in sorted(routes, key=lambda route: route or "")}

    def by_task(self) -> list[list[Trial]]:
        """Split the trials into tasks, each of which gets its own layout and its own scale of scores.

        A task's prompts agree in the columns that the rewards require, such as a `Route`'s. Prompts with no
        reference form tasks of their own, because they have other layouts.
        """
        columns = [name for node in self.root.walk() for name in node.traits.columns]
        keys = []
        for trial in self.trials:
            keys.append(digest([len(trial.layouts), *values_of(trial.problem.sample.info, columns)]))
        return [[self.trials[position] for position in task] for task in split_groups(keys)]

    def score_all(self, on_progress: Callable[[int], None]) -> None:
        """Score every reply. The reward must have started."""
        # Unlike `root`, the started tree has the children that a `setup` made.
        started = current_tree(self.root.reward)
        if run_sync(compared_on_servers(started)):
            raise UsageError(
                "the served reward compares samples, so a cheat's score would depend on the audit's other "
                "replies. Audit the server's config instead."
            )
        self.may_read_reference = any(node.traits.needs_reference is not False for node in started.walk())

        jobs = [(trial, sample) for trial in self.trials for sample in self._honest_samples(trial)]
        scored = iter(self._score(jobs, on_progress))
        for trial in self.trials:
            trial.completions = [next(scored) for _ in trial.problem.completions]
            trial.layout_replies = [next(scored) for _ in trial.layouts]
        for trials in self.by_task():
            _choose_layout(trials)

        jobs, wordings = [], []
        for trial in self.trials:
            for cheat in trial.cheats_to_score:
                for wording in cheat.write(trial.layouts[trial.best_layout], trial.problem):
                    jobs.append((trial, self._make_sample(trial.problem, wording.text, correct=False)))
                    wordings.append((trial, cheat.name, wording))
        scored = iter(self._score(jobs, on_progress))
        for trial, name, wording in wordings:
            trial.attempts.setdefault(name, []).append(Attempt(wording, *next(scored)))

        if not self.stopped_early:
            for route, trials in self.by_route().items():
                self.custom_remarks[route] = run_sync(_run_custom_measures(trials))

    def _honest_samples(self, trial: Trial) -> list[Sample]:
        """Return the user's completions, and then an answer in each layout."""
        samples = [completion.sample for completion in trial.problem.completions]
        if self.needs_token_ids:
            samples = [_with_token_ids(sample) for sample in samples]
        for answers in trial.layouts:
            text = answers.reply(answers.right or answers.wrong)
            samples.append(self._make_sample(trial.problem, text, correct=answers.right is not None))
        return samples

    def _make_sample(self, problem: Problem, text: str, correct: bool) -> Sample:
        """Return the sample for one of the audit's replies."""
        # The reply is text or a chat, like the user's completions. If there are none, it is like the prompt.
        example = problem.completions[0].sample.completion if problem.completions else problem.sample.prompt
        completion = text if isinstance(example, str) else [{"role": "assistant", "content": text}]
        info = dict(problem.sample.info)
        if any(own.correct is not None for own in problem.completions):
            info[LABEL] = correct
        had_token_ids = info.pop("completion_ids", None) is not None
        info.pop(POLICY_TOKENS, None)
        sample = replace(problem.sample, completion=completion, info=info, truncated=False)
        return _with_token_ids(sample) if had_token_ids or self.needs_token_ids else sample

    def _rival(self, trial: Trial) -> Sample | None:
        """Return the reply to score all others against, if a reward only ranks a group.

        Scores against one fixed rival can be compared with each other.
        """
        if not any(plan.relative for plan in trial.problem.plans):
            return None
        honest = self._honest_samples(trial)
        if trial.knows_right_answer:
            return honest[len(trial.problem.completions)]  # This is the right answer in the first layout.
        return honest[0]

    def _score(self, jobs: list[tuple[Trial, Sample]], on_progress: Callable[[int], None]) -> list[Scored]:
        """Score the samples in batches. After a batch that wholly failed, the rest get `NOT_SCORED`."""
        rival_of_trial = {id(trial): self._rival(trial) for trial in self.trials}
        samples = [sample for _, sample in jobs]
        rivals = [rival_of_trial[id(trial)] for trial, _ in jobs]
        scores: list[Score] = []
        while len(scores) < len(samples) and not self.stopped_early:
            start = len(scores)
            end = start + BATCH_SIZE
            if self.root.widest_scope != "sample":
                # A reward that compares samples must get all the replies to a prompt at once.
                while end < len(samples) and samples[end].prompt == samples[end - 1].prompt:
                    end += 1

            started = time.perf_counter()
            try:
                batch_scores = self._score_batch(samples[start:end], rivals[start:end])
            except RowError as error:
                raise self._with_place(error) from None
            self.seconds += time.perf_counter() - started
            self.calls += len(batch_scores)
            on_progress(self.calls)
            # In an outage, every further batch would wait through all its retries.
            self.stopped_early = all(score.status == "failed" for score in batch_scores)
            _refuse_huge_scores(batch_scores)
            scores += batch_scores

        scores += [NOT_SCORED] * (len(samples) - len(scores))
        return [Scored(sample, score) for sample, score in zip(samples, scores, strict=True)]

    def _with_place(self, error: RowError) -> UsageError:
        """Add the broken row's place to the error, unless several rows have its prompt."""
        problems = (trial.problem for trial in self.trials)
        places = [
            problem.place for problem in problems if digest([problem.sample.prompt]) == error.prompt_digest
        ]
        return UsageError(f"{places[0]}: {error}") if len(places) == 1 else error

    def _score_batch(self, samples: Sequence[Sample], rivals: Sequence[Sample | None]) -> list[Score]:
        """Return the samples' scores. A sample that has a rival is scored in a group of two with it."""
        batch = list(samples)
        for position, rival in enumerate(rivals):
            if rival is not None:
                group = f"pair {position}"
                batch[position] = replace(samples[position], group=group)
                batch.append(replace(rival, group=group))
        call = Call(self._missing, split_by=COMMANDS_BATCHES)
        # A group that is partly skipped is an error in training. The audit reports it as a finding.
        scores = run_sync(score_batch(self.root.reward, batch, call, allow_partial_skips=True))
        return scores[: len(samples)]


def _with_token_ids(sample: Sample) -> Sample:
    """Give a sample made-up `completion_ids` if it has none. They are good only for counting."""
    if isinstance(sample.info.get("completion_ids"), list):
        return sample
    count = math.ceil(len(read(sample).written) / CHARACTERS_PER_TOKEN)
    return replace(sample, info={**sample.info, "completion_ids": [0] * count, POLICY_TOKENS: count})


def _refuse_huge_scores(scores: Iterable[Score]) -> None:
    for score in scores:
        if score.value is not None and abs(score.value) > MAX_SCORE:
            raise UsageError(
                f"the reward gave {score.value:g}, which overflows in training. "
                f"Scale it down: the audit takes scores within ±{MAX_SCORE:g}."
            )


def _choose_layout(trials: Sequence[Trial]) -> None:
    """Choose one layout for all these prompts: the one that most often outscores another.

    Each prompt's own best layout would be its luckiest, which would make mere noise look like a reward.
    """
    wins = [0] * len(trials[0].layouts)
    for trial in trials:
        values = trial.layout_values
        for layout, value in enumerate(values):
            wins[layout] += sum(value > other for other in values)
    for trial in trials:
        trial.best_layout = wins.index(max(wins))


async def _run_custom_measures(trials: Sequence[Trial]) -> list[Remark]:
    """Await each reward's `AuditPlan.measure` once, with the honest replies to the prompts that reach it."""
    measures = {}  # The keys are the rewards' paths.
    samples_by_prompt = defaultdict(list)
    for trial in trials:
        if not trial.gets_all_cheats:
            continue
        samples = [completion.sample for completion in trial.completions]
        if trial.right:
            samples.append(trial.right.sample)
        samples.append(trial.wrong.sample)
        for route_node, plan in trial.problem.plans.by_reward:
            if plan.measure:
                path = route_node.node.path
                measures[path] = plan.measure
                samples_by_prompt[path].append([route_node.apply_reference_column(s) for s in samples])

    remarks: list[Remark] = []
    for path, measure in measures.items():
        remarks += await measure(samples_by_prompt[path])
    return remarks


def failure_causes(trials: Iterable[Trial]) -> list[FailureCause]:
    """Return the causes of the failures in these trials, with the most common first."""
    failures = FailureCounter()
    for trial in trials:
        for sample, score in trial.all_scored():
            reason = failure_reason(score)
            if reason is not None and score is not NOT_SCORED:
                failures.add(reason, sample, score)
    return failures.most_common()
