"""A seeded sample of the input's prompts, each with its completions and their labels."""

import heapq
import random
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rl_rewards.core.columns import NOTHING_MISSING, Missing, values_of
from rl_rewards.core.groups import digest
from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import Sample
from rl_rewards.core.tree import Node, build
from rl_rewards.data.labels import LABEL, read_labels
from rl_rewards.data.samples import Item
from rl_rewards.diagnostics.audit.plans import Plans
from rl_rewards.errors import UsageError
from rl_rewards.rewards.verifier import reference_answers

MAX_COMPLETIONS = 256  # of one prompt


class Completion(NamedTuple):
    sample: Sample
    correct: bool | None
    chosen: bool | None  # a rejected reply is only the worse one, and may well be correct
    row: int
    place: str


@dataclass
class Problem:
    row: int  # where it first appears
    place: str
    sample: Sample  # the audit's own replies borrow its prompt and columns
    plans: Plans
    reference: Any  # None unless it is an answer
    missing: Missing = NOTHING_MISSING
    completions: list[Completion] = field(default_factory=list)
    offered: int = 0

    def offer(self, completion: Completion, rng: random.Random) -> None:
        """Reservoir sampling that keeps the order, which `group_size` goes by."""
        self.offered += 1
        if len(self.completions) == MAX_COMPLETIONS:
            if (leaving := rng.randrange(self.offered)) >= MAX_COMPLETIONS:
                return
            del self.completions[leaving]
        self.completions.append(completion)

    def labelled(self, correct: bool) -> list[Sample]:
        return [completion.sample for completion in self.completions if completion.correct is correct]


class Selection(NamedTuple):
    problems: list[Problem]  # in random order, so that the first few are a sample too
    rows: int
    complete: bool


def select(items: Iterable[Item], reward: Reward, most: int, seed: int) -> Selection:
    """Keeps the prompts whose seeded hashes are highest: one pass, and the same ones in any row order."""
    tree = build(reward)
    routes, references = tree.columns, tree.reference_columns
    problems: dict[str, Problem] = {}
    lots: list[str] = []
    rng, rows, complete = random.Random(seed), 0, True
    for item in items:
        rows += 1
        if not item.samples:
            continue
        first = item.samples[0]
        unknown = [None] * len(item.samples)
        has_labels = item.answered and not item.chosen and LABEL not in references
        labels = read_labels(item) if has_labels else unknown
        candidates = (first.reference, *values_of(first.info, references))
        reference = next((value for value in candidates if value is not None), None)
        lot = digest([seed, first.prompt, reference, *values_of(first.info, routes), *first.images])
        if lot not in problems:
            problems[lot] = _problem(tree, rows, item, reference)
            heapq.heappush(lots, lot)
            if len(lots) > most:
                del problems[heapq.heappop(lots)]
                complete = False
        if lot in problems and item.answered:
            for sample, label, chosen in zip(item.samples, labels, item.chosen or unknown, strict=True):
                problems[lot].offer(Completion(sample, label, chosen, rows, item.row.place), rng)
    if not problems:
        raise UsageError("the input has no prompts to audit")
    complete = complete and all(problem.offered <= MAX_COMPLETIONS for problem in problems.values())
    return Selection([problems[lot] for lot in sorted(lots, reverse=True)], rows, complete)


def _problem(tree: Node, number: int, item: Item, reference: Any) -> Problem:
    try:
        plans = Plans.of(tree, item.samples[0])
    except UsageError as error:
        raise item.row.error(error) from None
    answer = None
    with suppress(UsageError):  # such as an object: if a reward minds, it will say so itself
        answer = reference if plans.reference_is_answer and reference_answers(reference) else None
    return Problem(number, item.row.place, item.samples[0], plans, answer, item.missing)
