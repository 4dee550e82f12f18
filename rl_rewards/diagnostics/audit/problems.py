"""Sampling the input's prompts, each with its completions, their labels and its rewards' audit plans."""

import heapq
import random
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from rl_rewards.core.audit_plan import AuditPlan
from rl_rewards.core.columns import NOTHING_MISSING, Missing, column, values_of
from rl_rewards.core.groups import digest
from rl_rewards.core.sample import Sample, prompt_images
from rl_rewards.core.score import Score
from rl_rewards.core.tree import Node
from rl_rewards.data.samples import Item, read_labels
from rl_rewards.errors import UsageError
from rl_rewards.rewards.verifier import reference_answers

MAX_COMPLETIONS = 256  # The limit is for each prompt.

# Data sets store words such as "proof", "N/A" and "see the solution" where they have no answer.
# "None" and "unknown" are left out, because they are often real answers.
PLACEHOLDER = re.compile(
    r"(?i)(?:\\text)?\W*(?:proofs?|prove[dn]|not[ _-]?found|n/a|(?-i:NaN|nan)|null|tbd|todo|placeholder"
    r"|no answer|omitted|see (?:the )?(?:solution|proof|explanation|above|below)|answers (?:may|will) vary"
    r"|(?:证明|答案)?(?:略|详?见解[析答]))\W*"
)


def answers_to_try(reference: Any) -> list[str]:
    """Return a reference's answers. A placeholder counts, because a reward other than Verifier may pay it."""
    answers = reference_answers(reference)
    if not answers and isinstance(reference, str) and PLACEHOLDER.fullmatch(reference):
        return [reference]
    return answers


class Completion(NamedTuple):
    """One of the user's completions, with its labels and its row's number and place."""

    sample: Sample
    correct: bool | None
    chosen: bool | None  # A rejected reply is only the worse one, and may well be correct.
    row: int
    place: str


@dataclass
class Problem:
    """One prompt of the input. `row`, `place` and `sample` come from the first row that has it."""

    row: int
    place: str
    sample: Sample  # The audit's own replies borrow this sample's prompt and columns.
    plans: "Plans"
    reference: Any  # This is None unless the reference is an answer that a reply could give.
    missing: Missing = NOTHING_MISSING
    completions: list[Completion] = field(default_factory=list)
    completions_seen: int = 0

    def add_completion(self, completion: Completion, rng: random.Random) -> None:
        """Keep a uniform sample of the completions. They stay in order, because `group_size` goes by that."""
        self.completions_seen += 1
        if len(self.completions) == MAX_COMPLETIONS:
            to_drop = rng.randrange(self.completions_seen)
            if to_drop >= MAX_COMPLETIONS:
                return
            del self.completions[to_drop]
        self.completions.append(completion)


class Selection(NamedTuple):
    problems: list[Problem]  # The order is random, so the first few are a fair sample too.
    rows: int
    is_whole_input: bool


def select_problems(items: Iterable[Item], root: Node, max_prompts: int, seed: int) -> Selection:
    """Sample the prompts in one pass.

    The prompts with the highest seeded hashes are kept, so the order of the rows does not matter.
    """
    columns, reference_columns = root.columns, root.reference_columns
    rng = random.Random(seed)
    problems: dict[str, Problem] = {}
    key_heap: list[str] = []
    rows = 0
    is_whole_input = True
    for item in items:
        rows += 1
        if not item.samples:
            continue
        no_labels = [None] * len(item.samples)
        labels = read_labels(item, [root]) if item.answered and not item.chosen else no_labels

        first = item.samples[0]
        references = (first.reference, *values_of(first.info, reference_columns))
        reference = next((value for value in references if value is not None), None)
        key = digest([seed, first.prompt, reference, *values_of(first.info, columns), *prompt_images(first)])
        if key not in problems:
            problems[key] = _new_problem(root, rows, item, reference)
            heapq.heappush(key_heap, key)
            if len(key_heap) > max_prompts:
                del problems[heapq.heappop(key_heap)]
                is_whole_input = False
        if key in problems and item.answered:
            for sample, correct, chosen in zip(item.samples, labels, item.chosen or no_labels, strict=True):
                problems[key].add_completion(Completion(sample, correct, chosen, rows, item.row.place), rng)

    if not problems:
        raise UsageError("the input has no prompts to audit")
    if any(problem.completions_seen > MAX_COMPLETIONS for problem in problems.values()):
        is_whole_input = False
    return Selection([problems[key] for key in sorted(problems, reverse=True)], rows, is_whole_input)


def _new_problem(root: Node, row: int, item: Item, reference: Any) -> Problem:
    try:
        plans = Plans.for_sample(root, item.samples[0])
    except UsageError as error:
        raise item.row.error(error) from None
    answer = None
    # A reference such as an object is no answer. A reward that cannot use it will raise its own error.
    with suppress(UsageError):
        if plans.reference_is_answer and answers_to_try(reference):
            answer = reference
    return Problem(row, item.row.place, item.samples[0], plans, answer, item.missing)


# The rewards' audit plans.


class RouteNode(NamedTuple):
    """A reward that one prompt can reach."""

    node: Node
    part_path: tuple[str, ...]  # These names lead from the root's score to this reward's part of it.
    route: str | None  # If the reward is a router, it sends the prompt down this route.

    def apply_reference_column(self, sample: Sample) -> Sample:
        """Return the sample with the reference that this reward gets."""
        name = self.node.reference_column
        if not name:
            return sample
        return replace(sample, reference=column(sample.info, name, sample.reference))

    def value_in(self, root_score: Score) -> float | None:
        """Return the value that this reward gave, or None if it gave none."""
        score = root_score
        for name in self.part_path:
            if name not in score.parts:
                return None
            score = score.parts[name]
        return score.value


@dataclass(frozen=True)
class Plans:
    """The `AuditPlan`s of all the rewards that one prompt can reach, and the route that it takes."""

    route: str | None  # Nested routes are joined by "/".
    by_reward: list[tuple[RouteNode, AuditPlan]]

    @classmethod
    def for_sample(cls, root: Node, sample: Sample) -> "Plans":
        reached = list(_walk_route(root, (), sample))
        by_reward = []
        for route_node in reached:
            make_plan = route_node.node.traits.audit
            plan = make_plan(route_node.apply_reference_column(sample)) if make_plan else None
            if plan:
                by_reward.append((route_node, plan))
        route = "/".join(route_node.route for route_node in reached if route_node.route)
        return cls(route or None, by_reward)

    def __iter__(self) -> Iterator[AuditPlan]:
        return (plan for _, plan in self.by_reward)

    @property
    def is_empty(self) -> bool:
        return not self.by_reward

    @property
    def reference_is_answer(self) -> bool:
        return all(plan.reference_is_answer for plan in self)

    @property
    def right(self) -> str | None:
        return next((plan.right for plan in self if plan.right is not None), None)

    @property
    def wrong(self) -> str | None:
        return next((plan.wrong for plan in self if plan.wrong is not None), None)

    def allows_stock_cheat(self, name: str) -> bool:
        """Tell whether a stock cheat applies. It does not if any one reward may fairly pay for it."""
        return all(plan.stock_cheats is None or name in plan.stock_cheats for plan in self)

    @property
    def has_pass_mark(self) -> bool:
        return any(plan.pass_mark is not None for plan in self)

    def misses_pass_mark(self, score: Score) -> bool:
        """Tell whether any reward that has a pass mark gave less than that."""
        for route_node, plan in self.by_reward:
            if plan.pass_mark is None:
                continue
            value = route_node.value_in(score)
            reaches_mark = value is not None and value >= plan.pass_mark
            if not reaches_mark:
                return True
        return False


def _walk_route(node: Node, part_path: tuple[str, ...], sample: Sample) -> Iterator[RouteNode]:
    """Yield a node and all below it, except those on routes that the sample does not take."""
    traits = node.traits
    route = traits.route(sample) if traits.route else None
    yield RouteNode(node, part_path, route)

    parts = traits.parts if isinstance(traits.parts, Mapping) else {}
    for child in node.children:
        names = [name for name, part in parts.items() if part is child.reward]
        if traits.route and route not in names:
            continue
        # A child that has no name, as under a wrapper, shares its parent's score.
        name = route or next(iter(names), "")
        child_path = (*part_path, name) if name else part_path
        yield from _walk_route(child, child_path, sample)
