"""Measuring how often each reward scores the better reply higher. A tie is no win, nor is a missing score."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal, NamedTuple

from rl_rewards.diagnostics.compare.store import SampleStore, StoredSample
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


@dataclass(frozen=True)
class Difference:
    """One reward's accuracy minus another's. The fields are keys in the JSON file."""

    difference: float
    interval: Interval


@dataclass(frozen=True)
class Accuracies:
    """The accuracies of all rewards, on the whole input or on one subset."""

    basis: Basis
    count: int  # This counts rows, groups or completions, depending on the basis.
    chance: float  # Random scores would get this accuracy.
    by_reward: list[Accuracy]
    differences: dict[tuple[int, int], Difference]  # The keys are pairs of reward indices.


class _Shares(NamedTuple):
    """The shares of some comparisons that a reward won, that it tied, and in which it scored both replies."""

    won: float
    tied: float
    scored: float


_NOT_SCORED = _Shares(0, 0, 0)


class _Observation(NamedTuple):
    """How the rewards fared on one row, group or completion, depending on the basis."""

    prompt_key: str
    weight: float
    chance: float
    shares_by_reward: list[_Shares]


def measure_accuracy(store: SampleStore, reward_count: int, subset: int | None = None) -> Accuracies | None:
    """Return the rewards' accuracies, or None if the labels do not include a better and a worse reply."""
    where = "label IS NOT NULL"
    if subset is not None:
        where += f" AND subset = {subset}"
    basis = _choose_basis(store, where)
    if basis is None:
        return None
    if basis == "pooled":
        observations, classes = _compare_across_prompts(store, reward_count, where), 2
    else:
        observations, classes = _compare_within_groups(store, reward_count, where), 1

    rewards = range(reward_count)
    chance = ClusteredMean()
    won = [ClusteredMean(classes) for _ in rewards]
    tied = [ClusteredMean(classes) for _ in rewards]
    scored = [ClusteredMean(classes) for _ in rewards]
    leads = {pair: ClusteredMean(classes) for pair in itertools.combinations(rewards, 2)}
    for prompt_key, weight, own_chance, shares in observations:
        chance.add(prompt_key, own_chance)
        for reward in rewards:
            won[reward].add(prompt_key, shares[reward].won, weight)
            tied[reward].add(prompt_key, shares[reward].tied, weight)
            scored[reward].add(prompt_key, shares[reward].scored, weight)
        for (first, second), lead in leads.items():
            lead.add(prompt_key, shares[first].won - shares[second].won, weight)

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
        better_count = sum(bool(sample.meta.label) for sample in group)
        pair_count = better_count * (len(group) - better_count)
        if pair_count == 0:
            continue
        meta = group[0].meta
        shares_by_reward = []
        for reward in range(reward_count):
            better, worse = scores_by_label(group, reward)
            if not meta.is_preference:
                shares = _compare_pairs(better, worse, pair_count)
            elif len(better) + len(worse) == len(group):
                # A preference row is won only if every chosen reply outscores every rejected one.
                shares = _compare_pairs([min(better)], [max(worse)], pair_count=1)
            else:
                shares = _NOT_SCORED
            shares_by_reward.append(shares)
        chance = 1 / math.comb(len(group), better_count) if meta.is_preference else 0.5
        yield _Observation(meta.prompt_key, 1, chance, shares_by_reward)


def _compare_pairs(better: Sequence[float], worse: Sequence[float], pair_count: int) -> _Shares:
    """Compare each better reply with each worse one. `pair_count` includes the pairs that lack a score."""
    pairs = list(itertools.product(better, worse))
    won = sum(better_score > worse_score for better_score, worse_score in pairs)
    tied = sum(better_score == worse_score for better_score, worse_score in pairs)
    return _Shares(won / pair_count, tied / pair_count, len(pairs) / pair_count)


def _compare_across_prompts(store: SampleStore, reward_count: int, where: str) -> Iterator[_Observation]:
    """Compare each completion with all completions that have the other label.

    The outcome depends only on the completion's label and score, so it is worked out once for each pair.
    """
    label_counts = dict(store.query(f"SELECT label, count(*) FROM samples WHERE {where} GROUP BY label"))
    store.query("CREATE TABLE IF NOT EXISTS shares (reward, label, value, won, tied, scored)")
    store.query("CREATE INDEX IF NOT EXISTS by_value ON shares (reward, label, value)")
    store.query("DELETE FROM shares")
    for reward in range(reward_count):
        for label, value, counts in _count_wins_by_score(store, reward, where):
            shares = [count / label_counts[not label] for count in counts]
            store.query("INSERT INTO shares VALUES (?, ?, ?, ?, ?, ?)", reward, label, value, *shares)

    look_up = "SELECT won, tied, scored FROM shares WHERE reward = ? AND label = ? AND value = ?"
    for group in store.groups(where):
        for _, meta, values in group:
            shares_by_reward = []
            for reward in range(reward_count):
                row = store.query(look_up, reward, meta.label, values[reward]).fetchone()
                shares_by_reward.append(_Shares(*row) if row else _NOT_SCORED)
            yield _Observation(meta.prompt_key, 1 / label_counts[meta.label], 0.5, shares_by_reward)


def _count_wins_by_score(
    store: SampleStore, reward: int, where: str
) -> Iterator[tuple[bool, float, tuple[int, int, int]]]:
    """For each label and score, count such a completion's won, tied and scored comparisons."""
    scored_samples = f"samples WHERE {where} AND value{reward} IS NOT NULL"
    [(all_right, all_wrong)] = store.query(f"SELECT total(label), total(NOT label) FROM {scored_samples}")
    ascending = store.query(
        f"SELECT value{reward}, total(label), total(NOT label) FROM {scored_samples} GROUP BY 1 ORDER BY 1"
    )
    right_above, wrong_below = all_right, 0
    for value, right_here, wrong_here in ascending:
        right_above -= right_here
        yield True, value, (wrong_below, wrong_here, all_wrong)
        yield False, value, (right_above, right_here, all_right)
        wrong_below += wrong_here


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
