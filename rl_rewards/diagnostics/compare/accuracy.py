"""How often each reward puts the better reply first. A tie is no win, and nor is a reply with no score."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal, NamedTuple

from rl_rewards.diagnostics.compare.store import Member, Store
from rl_rewards.diagnostics.stats import ClusteredMean, Interval

# What is compared: a preference row's replies; a group's right and wrong completions; or, where few have
# another of their prompt beside them, every right completion with every wrong one.
Basis = Literal["rows", "groups", "pooled"]


@dataclass(frozen=True)
class Accuracy:
    accuracy: float
    interval: Interval
    ties: float
    accuracy_where_scored: float | None  # without the comparisons in which a sample has no score


@dataclass(frozen=True)
class Difference:
    difference: float  # the first one's accuracy less the second's
    interval: Interval


@dataclass(frozen=True)
class Standings:
    basis: Basis
    count: int  # of rows, groups or completions
    chance: float  # the accuracy of random scores
    accuracies: list[Accuracy]
    differences: dict[tuple[int, int], Difference]


class Credit(NamedTuple):
    """Each is a share of the comparisons."""

    won: float
    tied: float
    scored: float


class Contest(NamedTuple):
    prompt: str
    weight: float
    chance: float
    credits: list[Credit]  # for each side


def measure_accuracy(store: Store, sides: int, subset: int | None = None) -> Standings | None:
    """None if there is no better and worse reply to compare."""
    where = "label IS NOT NULL" + ("" if subset is None else f" AND subset = {subset}")
    if not (basis := _basis(store, where)):
        return None
    classes = 2 if basis == "pooled" else 1
    chance = ClusteredMean()
    shares = [[ClusteredMean(classes) for _ in Credit._fields] for _ in range(sides)]
    gaps = {pair: ClusteredMean(classes) for pair in itertools.combinations(range(sides), 2)}
    for each in (_across_prompts if basis == "pooled" else _within_groups)(store, sides, where):
        chance.add(each.prompt, each.chance)
        for estimates, credit in zip(shares, each.credits, strict=True):
            for estimate, share in zip(estimates, credit, strict=True):
                estimate.add(each.prompt, share, each.weight)
        for (first, second), gap in gaps.items():
            gap.add(each.prompt, each.credits[first].won - each.credits[second].won, each.weight)
    accuracies = [
        Accuracy(won.mean, won.interval(), tied.mean, won.mean / scored.mean if scored.mean else None)
        for won, tied, scored in shares
    ]
    differences = {pair: Difference(gap.mean, gap.difference_interval()) for pair, gap in gaps.items()}
    return Standings(basis, chance.count, chance.mean, accuracies, differences)


def _basis(store: Store, where: str) -> Basis | None:
    [(labelled, right, alone, mixed, rows)] = store.query(
        "SELECT total(size), total(good), total(size = 1), total(good % size > 0), total(is_row) FROM ("
        "SELECT count(*) AS size, sum(label) AS good, max(is_preference) AS is_row "
        f"FROM samples WHERE {where} GROUP BY group_number)"
    )
    if right in (0, labelled):
        return None
    if rows and mixed:
        return "rows" if rows == mixed else "groups"
    return "groups" if mixed and 2 * alone <= labelled else "pooled"


def split(group: Sequence[Member], side: int) -> tuple[list[float | None], list[float | None]]:
    """One side's scores for the better replies, and for the worse."""
    better, worse = ([m.values[side] for m in group if m.facts.label == label] for label in (True, False))
    return better, worse


def _within_groups(store: Store, sides: int, where: str) -> Iterator[Contest]:
    for group in store.groups(where):
        if 0 < (better := sum(bool(member.facts.label) for member in group)) < len(group):
            facts = group[0].facts
            credit = _whole_row if facts.is_preference else _each_pair
            chance = 1 / math.comb(len(group), better) if facts.is_preference else 0.5
            yield Contest(facts.prompt, 1, chance, [credit(*split(group, side)) for side in range(sides)])


def _each_pair(better: list[float | None], worse: list[float | None]) -> Credit:
    pairs = [(a, b) for a in better if a is not None for b in worse if b is not None]
    total = len(better) * len(worse)
    return Credit(
        sum(a > b for a, b in pairs) / total, sum(a == b for a, b in pairs) / total, len(pairs) / total
    )


def _whole_row(chosen: list[float | None], rejected: list[float | None]) -> Credit:
    """A win needs every chosen reply above every rejected one."""
    high, low = ([value for value in values if value is not None] for values in (chosen, rejected))
    if len(high) + len(low) < len(chosen) + len(rejected):
        return Credit(0, 0, 0)
    return _each_pair([min(high)], [max(low)])


def _across_prompts(store: Store, sides: int, where: str) -> Iterator[Contest]:
    """Each completion against all that have the other label."""
    sizes = dict(store.query(f"SELECT label, count(*) FROM samples WHERE {where} GROUP BY label"))
    store.query("CREATE TABLE IF NOT EXISTS credits (side, label, value, won, tied, scored)")
    store.query("CREATE INDEX IF NOT EXISTS by_value ON credits (side, label, value)")
    store.query("DELETE FROM credits")
    for side in range(sides):
        for label, value, counts in _placements(store, side, where):
            shares = (count / sizes[not label] for count in counts)
            store.query("INSERT INTO credits VALUES (?, ?, ?, ?, ?, ?)", side, label, value, *shares)

    def credit(member: Member, side: int) -> Credit:
        found = store.query(
            "SELECT won, tied, scored FROM credits WHERE side = ? AND label = ? AND value = ?",
            *(side, member.facts.label, member.values[side]),
        )
        return Credit(*found.fetchone() or (0, 0, 0))

    for member in itertools.chain.from_iterable(store.groups(where)):
        credits = [credit(member, side) for side in range(sides)]
        yield Contest(member.facts.prompt, 1 / sizes[member.facts.label], 0.5, credits)


def _placements(store: Store, side: int, where: str) -> Iterator[tuple[bool, float, tuple[int, int, int]]]:
    """For each label and score: how many of the other label it is rightly apart from, ties, and meets."""
    counts = f"total(label), total(NOT label) FROM samples WHERE {where} AND value{side} IS NOT NULL"
    [(all_right, all_wrong)] = store.query(f"SELECT {counts}")
    right_above, wrong_below = all_right, 0
    for value, right, wrong in store.query(f"SELECT value{side}, {counts} GROUP BY 1 ORDER BY 1"):
        right_above -= right
        yield True, value, (wrong_below, wrong, all_wrong)
        yield False, value, (right_above, right, all_right)
        wrong_below += wrong


def prefer_longer(store: Store, sides: int, has_labels: bool) -> tuple[float | None, list[float | None]]:
    """How often the labels put the longer of two replies first, and how often each side does.

    With labels, only the pairs that they tell apart count. A side's ties are left out.
    """
    labels, *shares = (ClusteredMean() for _ in range(sides + 1))
    for group in store.groups("label IS NOT NULL" if has_labels else "1"):
        pairs = [
            (long, short)
            for long, short in itertools.permutations(group, 2)
            if long.facts.length > short.facts.length
            and (not has_labels or long.facts.label != short.facts.label)
        ]
        if pairs and has_labels:
            labels.add(None, fmean(bool(long.facts.label) for long, _ in pairs))
        for side, share in enumerate(shares):
            for a, b in ((long.values[side], short.values[side]) for long, short in pairs):
                if a is not None and b is not None and a != b:
                    share.add(None, a > b, 1 / len(pairs))
    return labels.mean_or_none, [share.mean_or_none for share in shares]
