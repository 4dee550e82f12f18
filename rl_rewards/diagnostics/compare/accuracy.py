"""Measuring how often each reward scores the better reply higher. A tie is no win, nor is a missing score."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Literal, NamedTuple

from rl_rewards.diagnostics.compare.store import SampleStore, StoredSample
from rl_rewards.diagnostics.ranking import (
    NO_SHARES,
    Shares,
    chance_of_row,
    rank_across_prompts,
    rank_pairs,
    rank_row,
)
from rl_rewards.diagnostics.stats import ClusteredMean, Interval

# The basis says which replies are compared:
# - "rows": the chosen and the rejected replies of each preference row.
# - "groups": the right and the wrong completions of each group.
# - "pooled": every right completion with every wrong one. This suits input with mostly lone completions.
Basis = Literal["rows", "groups", "pooled"]


@dataclass(frozen=True)
class Accuracy:
    """One reward's accuracy. The fields are keys in the JSON file."""

    accuracy: float
    interval: Interval
    ties: float
    accuracy_where_scored: float | None  # This leaves out the comparisons in which a sample has no score.
    all_rows: "Accuracy | None" = None  # This is the "pooled" figure, beside one that is within groups.


@dataclass(frozen=True)
class Difference:
    """One reward's accuracy minus another's. The fields are keys in the JSON file."""

    difference: float
    interval: Interval
    all_rows: "Difference | None" = None


@dataclass(frozen=True)
class AllRows:
    """What the figures over all labelled rows rest on. The fields are keys in the JSON file."""

    count: int  # This counts the completions that are labelled correct or wrong.
    in_mixed_groups: int  # Only these count within groups, because only their groups have both labels.


@dataclass(frozen=True)
class Accuracies:
    """The accuracies of all rewards, on the whole input or on one subset."""

    basis: Basis
    count: int  # This counts rows, groups or completions, depending on the basis.
    chance: float  # Random scores would get this accuracy.
    by_reward: list[Accuracy]
    differences: dict[tuple[int, int], Difference]  # The keys are pairs of reward indices.
    all_rows: "AllRows | None" = None


class _Observation(NamedTuple):
    """How the rewards fared on one row, group or completion, depending on the basis."""

    prompt_key: str
    chance: float
    shares_by_reward: list[Shares]
    # These two are set only for a completion.
    weight: float = 1.0
    label: bool | None = None


def measure_accuracy(
    store: SampleStore, is_relative: Sequence[bool], subset: int | None = None
) -> Accuracies | None:
    """Return the rewards' accuracies, or None if the labels do not include a better and a worse reply.

    `is_relative` says of each reward whether it only ranks within a group.
    """
    where = "label IS NOT NULL"
    if subset is not None:
        where += f" AND subset = {subset}"
    basis = _choose_basis(store, where)
    if basis is None:
        return None
    accuracies = _measure(store, len(is_relative), where, basis)
    return _with_all_rows(accuracies, store, is_relative, where) if basis == "groups" else accuracies


def _with_all_rows(
    within: Accuracies, store: SampleStore, is_relative: Sequence[bool], where: str
) -> Accuracies:
    """Add the pooled figures, which also count the groups whose completions are all right or all wrong."""
    where += " AND NOT is_preference"  # A rejected reply is only the worse of its row, and may be correct.
    [(labelled, right, in_mixed_groups)] = store.query(f"""
        SELECT total(size), total(better), total(size * (0 < better AND better < size))
        FROM (SELECT count(*) AS size, sum(label) AS better FROM samples WHERE {where} GROUP BY group_number)
    """)
    if right in (0, labelled):
        return within
    pooled = _measure(store, len(is_relative), where, "pooled")

    # A relative reward's scores mean nothing outside their group, so it gets no pooled figure.
    by_reward = [
        own if is_relative[reward] else replace(own, all_rows=pooled.by_reward[reward])
        for reward, own in enumerate(within.by_reward)
    ]
    differences = {
        pair: own
        if any(is_relative[reward] for reward in pair)
        else replace(own, all_rows=pooled.differences[pair])
        for pair, own in within.differences.items()
    }
    all_rows = AllRows(pooled.count, int(in_mixed_groups))
    return replace(within, by_reward=by_reward, differences=differences, all_rows=all_rows)


def _measure(store: SampleStore, reward_count: int, where: str, basis: Basis) -> Accuracies:
    observe = _compare_across_prompts if basis == "pooled" else _compare_within_groups
    rewards = range(reward_count)
    chance = ClusteredMean()
    won = [ClusteredMean() for _ in rewards]
    tied = [ClusteredMean() for _ in rewards]
    scored = [ClusteredMean() for _ in rewards]
    leads = {pair: ClusteredMean() for pair in itertools.combinations(rewards, 2)}
    for prompt_key, own_chance, shares, weight, label in observe(store, reward_count, where):
        chance.add(prompt_key, own_chance)
        for reward in rewards:
            won[reward].add(prompt_key, shares[reward].won, weight, label)
            tied[reward].add(prompt_key, shares[reward].tied, weight, label)
            scored[reward].add(prompt_key, shares[reward].scored, weight, label)
        for (first, second), lead in leads.items():
            lead.add(prompt_key, shares[first].won - shares[second].won, weight, label)

    by_reward = []
    for reward in rewards:
        accuracy, share_scored = won[reward].mean, scored[reward].mean
        accuracy_where_scored = accuracy / share_scored if share_scored else None
        by_reward.append(Accuracy(accuracy, won[reward].interval(), tied[reward].mean, accuracy_where_scored))
    differences = {pair: Difference(lead.mean, lead.difference_interval()) for pair, lead in leads.items()}
    return Accuracies(basis, chance.count, chance.mean, by_reward, differences)


def _choose_basis(store: SampleStore, where: str) -> Basis | None:
    [(labelled, better, lone_samples, mixed_groups, preference_rows)] = store.query(f"""
        SELECT total(size), total(better), total(size = 1), total(0 < better AND better < size), total(is_row)
        FROM (
            SELECT count(*) AS size, sum(label) AS better, max(is_preference) AS is_row
            FROM samples WHERE {where} GROUP BY group_number
        )
    """)
    if better in (0, labelled):
        return None
    if not mixed_groups:  # No group has both labels.
        return "pooled"
    if preference_rows == mixed_groups:
        return "rows"
    if preference_rows or 2 * lone_samples <= labelled:
        return "groups"
    return "pooled"


def scores_by_label(group: Sequence[StoredSample], reward: int) -> tuple[list[float], list[float]]:
    """Return one reward's scores for the better replies and for the worse. Missing scores are left out."""
    better, worse = [], []
    for sample in group:
        value = sample.values[reward]
        if value is None:
            continue
        if sample.meta.label:
            better.append(value)
        else:
            worse.append(value)
    return better, worse


def _compare_within_groups(store: SampleStore, reward_count: int, where: str) -> Iterator[_Observation]:
    for group in store.groups(where):
        better = [sample.values for sample in group if sample.meta.label]
        worse = [sample.values for sample in group if not sample.meta.label]
        if not better or not worse:
            continue
        meta = group[0].meta
        rank = rank_row if meta.is_preference else rank_pairs
        shares_by_reward = [
            rank([values[reward] for values in better], [values[reward] for values in worse])
            for reward in range(reward_count)
        ]
        chance = chance_of_row(len(better), len(worse)) if meta.is_preference else 0.5
        yield _Observation(meta.prompt_key, chance, shares_by_reward)


def _compare_across_prompts(store: SampleStore, reward_count: int, where: str) -> Iterator[_Observation]:
    """Compare each completion with all completions that have the other label.

    The outcome depends only on the completion's label and score, so it is worked out once for each pair.
    """
    labelled = _count_labels(store, where)
    store.query("CREATE TABLE IF NOT EXISTS shares (reward, label, value, won, tied, scored)")
    store.query("CREATE INDEX IF NOT EXISTS by_value ON shares (reward, label, value)")
    store.query("DELETE FROM shares")
    for reward in range(reward_count):
        has_score = f"{where} AND value{reward} IS NOT NULL"
        ascending = store.query(
            f"SELECT value{reward}, label, count(*) FROM samples WHERE {has_score} GROUP BY 1, 2 ORDER BY 1"
        )
        for value, label, shares in rank_across_prompts(ascending, _count_labels(store, has_score), labelled):
            store.query("INSERT INTO shares VALUES (?, ?, ?, ?, ?, ?)", reward, label, value, *shares)

    look_up = "SELECT won, tied, scored FROM shares WHERE reward = ? AND label = ? AND value = ?"
    for group in store.groups(where):
        for _, _, meta, values in group:
            shares_by_reward = []
            for reward in range(reward_count):
                row = store.query(look_up, reward, meta.label, values[reward]).fetchone()
                shares_by_reward.append(Shares(*row) if row else NO_SHARES)
            label = bool(meta.label)
            yield _Observation(meta.prompt_key, 0.5, shares_by_reward, 1 / labelled[label], label)


def _count_labels(store: SampleStore, where: str) -> Counter[bool]:
    rows = store.query(f"SELECT label, count(*) FROM samples WHERE {where} GROUP BY label")
    return Counter({bool(label): count for label, count in rows})


def measure_length_bias(
    store: SampleStore, reward_count: int, has_labels: bool
) -> tuple[float | None, list[float | None]]:
    """Return how often the labels prefer the longer of two replies, and how often each reward does.

    With labels, only the pairs whose labels differ count. A reward's ties are left out.
    """
    by_labels = ClusteredMean()
    by_reward = [ClusteredMean() for _ in range(reward_count)]
    for group in store.groups("label IS NOT NULL" if has_labels else "1"):
        pairs = [(a, b) for a, b in itertools.permutations(group, 2) if a.meta.length > b.meta.length]
        if has_labels:
            pairs = [
                (longer, shorter) for longer, shorter in pairs if longer.meta.label != shorter.meta.label
            ]
            if pairs:
                by_labels.add(None, fmean(bool(longer.meta.label) for longer, _ in pairs))
        for reward, share in enumerate(by_reward):
            for longer, shorter in pairs:
                longer_score, shorter_score = longer.values[reward], shorter.values[reward]
                if longer_score is not None and shorter_score is not None and longer_score != shorter_score:
                    share.add(None, longer_score > shorter_score, weight=1 / len(pairs))
    return by_labels.mean_or_none, [share.mean_or_none for share in by_reward]
