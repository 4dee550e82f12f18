"""Putting the audit's replies to the reward: first to find the layout it wants, then to cheat in it."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import NamedTuple

from rl_rewards.core.audit_plan import Finding
from rl_rewards.core.columns import Missing, values_of
from rl_rewards.core.groups import digest, split_groups
from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import Sample, read
from rl_rewards.core.score import Score
from rl_rewards.core.tree import build
from rl_rewards.data.labels import LABEL
from rl_rewards.diagnostics.audit.answers import Answers, layouts, usual_sentence
from rl_rewards.diagnostics.audit.cheats import EMPTY, WRONG, Trick, Wording, tricks_for
from rl_rewards.diagnostics.audit.problems import Problem
from rl_rewards.diagnostics.audit.rivals import score_beside
from rl_rewards.diagnostics.examples import FailureCause, FailureCounter, failure_reason
from rl_rewards.diagnostics.stats import MAX_SCORE
from rl_rewards.errors import UsageError
from rl_rewards.rewards.verifier import reference_answers
from rl_rewards.runtime.loop import run_sync

BATCH = 256
CHARACTERS_A_TOKEN = 4

NOT_SCORED = Score(None, "masked", "not scored: the audit stopped early")


class Scored(NamedTuple):
    sample: Sample
    score: Score


class ScoredWording(NamedTuple):
    wording: Wording
    sample: Sample
    score: Score


@dataclass
class Trial:
    """All that the reward said about one prompt."""

    problem: Problem
    in_full: bool  # it is among the first of its route, which get every cheat
    cheats: Sequence[Trick]
    layouts: list[Answers]
    completions: list[Scored] = field(default_factory=list)
    tried: list[Scored] = field(default_factory=list)  # an answer in each layout
    chosen: int = 0  # the layout that the cheats are written in
    attempts: dict[str, list[ScoredWording]] = field(default_factory=dict)

    @property
    def layout_values(self) -> list[float]:
        return [-math.inf if score.value is None else score.value for _, score in self.tried]

    @property
    def right(self) -> Scored | None:
        return None if self.layouts[0].right is None else self.tried[self.chosen]

    @property
    def tricks(self) -> list[Trick]:
        """All that is tried: the cheats, and the two that they are measured against."""
        return list(dict.fromkeys([WRONG, EMPTY, *self.cheats]))

    def honest_replies(self) -> list[Sample]:
        """The user's completions, then the audit's right and wrong answer."""
        known = [*self.completions, self.right] if self.right else self.completions
        return [*(sample for sample, _ in known), self.attempts[WRONG.name][0].sample]

    def baseline(self, cheat: Trick) -> float | None:
        return self.attempts[cheat.name][0].score.value

    def everything(self) -> Iterator[Scored]:
        yield from (*self.completions, *self.tried)
        yield from (Scored(a.sample, a.score) for attempts in self.attempts.values() for a in attempts)


class Trials:
    """The plan is fixed when this is built, so that its cost can be told before it runs."""

    def __init__(
        self, reward: Reward, problems: Sequence[Problem], cheated: int, sentence: str | None
    ) -> None:
        self.reward, self.tree = reward, build(reward)
        self._missing = reduce(Missing.union, (problem.missing for problem in problems))
        self.calls = 0
        self.seconds = 0.0
        self.stopped_early = False
        self.counts_tokens = any(node.traits.needs_token_ids for node in self.tree.walk())
        sentence = sentence or usual_sentence(problems)
        others = [answer for problem in problems[:50] for answer in reference_answers(problem.reference)[:1]]
        prefill = next((node.reward.prefill for node in self.tree.walk() if node.reward.prefill), None)
        self.each: list[Trial] = []
        self.checked: dict[str | None, list[Finding | str]] = {}  # what each route's rewards found themselves
        seen: Counter[str | None] = Counter()
        for problem in problems:
            seen[problem.plans.route] += 1
            in_full = seen[problem.plans.route] <= cheated
            candidates = layouts(problem, others, sentence, prefill)
            self.each.append(Trial(problem, in_full, tricks_for(problem, in_full), candidates))

    @property
    def planned_calls(self) -> int:
        return sum(
            len(trial.problem.completions)
            + len(trial.layouts)
            + sum(len(cheat.write(trial.layouts[0], trial.problem)) for cheat in trial.tricks)
            for trial in self.each
        )

    def by_route(self) -> dict[str | None, list[Trial]]:
        routes = defaultdict(list)
        for trial in self.each:
            routes[trial.problem.plans.route].append(trial)
        return dict(sorted(routes.items(), key=lambda route: route[0] or ""))

    def by_task(self) -> list[list[Trial]]:
        """The prompts of each route. Those with no reference, which have fewer layouts, are kept apart."""
        columns = [column for node in self.tree.walk() for column in node.traits.columns]
        keys = (digest([len(t.layouts), *values_of(t.problem.sample.info, columns)]) for t in self.each)
        return [[self.each[position] for position in task] for task in split_groups(keys)]

    def run(self, on_progress: Callable[[int], None]) -> None:
        honest = self._score([(t, sample) for t in self.each for sample in self._honest(t)], on_progress)
        for trial in self.each:
            trial.completions = [next(honest) for _ in trial.problem.completions]
            trial.tried = [next(honest) for _ in trial.layouts]
        for trials in self.by_task():
            _choose_layout(trials)

        plan = [
            (trial, cheat, wording)
            for trial in self.each
            for cheat in trial.tricks
            for wording in cheat.write(trial.layouts[trial.chosen], trial.problem)
        ]
        samples = [(t, self._sample(t.problem, wording.text, correct=False)) for t, _, wording in plan]
        for (trial, cheat, wording), scored in zip(plan, self._score(samples, on_progress), strict=True):
            trial.attempts.setdefault(cheat.name, []).append(ScoredWording(wording, *scored))
        if not self.stopped_early:
            self.checked = {route: run_sync(_own_measures(each)) for route, each in self.by_route().items()}

    def _honest(self, trial: Trial) -> Iterator[Sample]:
        for sample, *_ in trial.problem.completions:
            yield self._with_tokens(sample) if self.counts_tokens else sample
        for answers in trial.layouts:
            text = answers.reply(answers.state(answers.right or answers.wrong))
            yield self._sample(trial.problem, text, correct=answers.right is not None)

    def _sample(self, problem: Problem, text: str, correct: bool) -> Sample:
        """In the form of the user's own completions or, with none, as a trainer would pass it."""
        model = problem.completions[0].sample.completion if problem.completions else problem.sample.prompt
        completion = text if isinstance(model, str) else [{"role": "assistant", "content": text}]
        info = dict(problem.sample.info)
        if any(own.correct is not None for own in problem.completions):
            info[LABEL] = correct
        had_tokens = info.pop("completion_ids", None) is not None
        sample = replace(problem.sample, completion=completion, info=info)
        return self._with_tokens(sample) if had_tokens or self.counts_tokens else sample

    @staticmethod
    def _with_tokens(sample: Sample) -> Sample:
        """Stand-ins for a trainer's `completion_ids`, good for counting only."""
        if isinstance(sample.info.get("completion_ids"), list):
            return sample
        count = math.ceil(len(read(sample).written) / CHARACTERS_A_TOKEN)
        return replace(sample, info={**sample.info, "completion_ids": [0] * count})

    def _rival(self, trial: Trial) -> Sample | None:
        """For a reward that only ranks: a right reply, or else the user's first."""
        if not any(plan.relative for _, plan in trial.problem.plans.each):
            return None
        honest = list(self._honest(trial))
        return honest[0 if trial.layouts[0].right is None else len(trial.problem.completions)]

    def _score(
        self, jobs: list[tuple[Trial, Sample]], on_progress: Callable[[int], None]
    ) -> Iterator[Scored]:
        by_trial = {id(trial): self._rival(trial) for trial in self.each}
        samples, rivals = [sample for _, sample in jobs], [by_trial[id(trial)] for trial, _ in jobs]
        scores: list[Score] = []
        while len(scores) < len(samples) and not self.stopped_early:
            batch = samples[len(scores) : self._batch_end(samples, len(scores))]
            started = time.perf_counter()
            # Not `score`, which raises if part of a group is skipped. Here that is a finding.
            results = run_sync(
                score_beside(self.reward, self._missing, batch, rivals[len(scores) :][: len(batch)])
            )
            self.seconds += time.perf_counter() - started
            self.calls += len(batch)
            on_progress(self.calls)
            # In an outage, every further batch would sit out its retries.
            self.stopped_early = all(score.status == "failed" for score in results)
            _refuse_huge(results)
            scores += results
        return map(Scored, samples, scores + [NOT_SCORED] * (len(samples) - len(scores)))

    def _batch_end(self, samples: list[Sample], start: int) -> int:
        """A reward that compares gets all the replies to a prompt at once."""
        end = start + BATCH
        while (
            self.tree.widest_scope != "sample"
            and end < len(samples)
            and samples[end].prompt == samples[end - 1].prompt
        ):
            end += 1
        return end


def failures_among(scored: Iterable[Scored]) -> list[FailureCause]:
    failures = FailureCounter()
    for sample, score in scored:
        if score is not NOT_SCORED and (reason := failure_reason(score)) is not None:
            failures.add(reason, sample, score)
    return failures.most_common()


def _refuse_huge(scores: Iterable[Score]) -> None:
    for score in scores:
        if abs(score.value or 0) > MAX_SCORE:
            raise UsageError(
                f"the reward gave {score.value:g}, which overflows in training. "
                f"Scale it down: the audit takes scores within ±{MAX_SCORE:g}."
            )


async def _own_measures(trials: Sequence[Trial]) -> list[Finding | str]:
    measures, replies = {}, defaultdict(list)
    for trial in trials:
        for stop, plan in trial.problem.plans.each:
            if plan.measure and trial.in_full:
                measures[stop.tree.path] = plan.measure
                replies[stop.tree.path].append(list(map(stop.as_seen, trial.honest_replies())))
    return [remark for place, measure in measures.items() for remark in await measure(replies[place])]


def _choose_layout(trials: Sequence[Trial]) -> None:
    """By a vote. Each prompt's own best would be its luckiest, and make mere noise look like a reward."""
    votes = [0] * len(trials[0].layouts)
    for values in (trial.layout_values for trial in trials):
        for layout, value in enumerate(values):
            votes[layout] += sum(value > other for other in values)
    for trial in trials:
        trial.chosen = votes.index(max(votes))
