"""Which route a prompt takes, and what the rewards on it say about auditing it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from rl_rewards.core.audit_plan import AuditPlan
from rl_rewards.core.columns import column
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.core.tree import Node


class Stop(NamedTuple):
    """A reward that a prompt can reach."""

    tree: Node
    path: tuple[str, ...]  # to its score among the parts, as far as they are declared
    reference_column: str | None
    route: str | None  # the one that it sends the prompt down

    def as_seen(self, sample: Sample) -> Sample:
        if not self.reference_column:
            return sample
        return replace(sample, reference=column(sample.info, self.reference_column, sample.reference))

    def own_value(self, score: Score) -> float | None:
        for name in self.path:
            if name not in score.parts:
                return None
            score = score.parts[name]
        return score.value


@dataclass(frozen=True)
class Plans:
    """Those of all the rewards that a prompt reaches, as one."""

    route: str | None
    each: list[tuple[Stop, AuditPlan]]

    @classmethod
    def of(cls, tree: Node, sample: Sample) -> "Plans":
        stops = list(_stops(Stop(tree, (), None, None), sample))
        asked = ((stop, ask(stop.as_seen(sample))) for stop in stops if (ask := stop.tree.traits.audit))
        route = "/".join(stop.route for stop in stops if stop.route)
        return cls(route or None, [(stop, plan) for stop, plan in asked if plan])

    @property
    def reference_is_answer(self) -> bool:
        return all(plan.reference_is_answer for _, plan in self.each)

    @property
    def right(self) -> str | None:
        return next((plan.right for _, plan in self.each if plan.right is not None), None)

    @property
    def wrong(self) -> str | None:
        return next((plan.wrong for _, plan in self.each if plan.wrong is not None), None)

    def allow(self, stock_cheat: str) -> bool:
        """Not if any reward may fairly pay for it."""
        return all(plan.stock_cheats is None or stock_cheat in plan.stock_cheats for _, plan in self.each)

    def passes(self, score: Score) -> bool | None:
        """Whether each reward with a pass mark gave it. None if none has one."""
        marks = [(s.own_value(score), plan.pass_mark) for s, plan in self.each if plan.pass_mark is not None]
        return all(value is not None and value >= mark for value, mark in marks) if marks else None


def _stops(stop: Stop, sample: Sample) -> Iterator[Stop]:
    tree, traits = stop.tree, stop.tree.traits
    route = traits.route(sample) if traits.route else None
    stop = Stop(tree, stop.path, tree.reward.reference_column or stop.reference_column, route)
    yield stop
    parts = traits.parts if isinstance(traits.parts, Mapping) else {}
    for child in tree.children:
        names = [name for name, part in parts.items() if part is child.reward]
        if not traits.route or route in names:
            name = route or next(iter(names), "")
            yield from _stops(
                stop._replace(tree=child, path=(*stop.path, name) if name else stop.path), sample
            )
