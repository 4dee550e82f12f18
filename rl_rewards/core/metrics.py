"""What a trainer's logs are told: rates, the means of parts, and what functions written for TRL log."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from rl_rewards.core.groups import is_flat, split_groups
from rl_rewards.core.outcomes import TOTAL, Outcome
from rl_rewards.core.score import STATUSES
from rl_rewards.core.tree import Node

MAX_LEARNT_PARTS = 64  # A part's name can come from a completion, and each becomes a curve in the logs.


def batch_metrics(batch: Sequence[Outcome], paths: Iterable[str], group_size: int | None) -> dict[str, float]:
    """Return the rates and the parts' means. The keys depend on `paths` alone. An empty mean is NaN."""
    statuses = Counter(outcome.statuses[TOTAL] for outcome in batch)
    metrics = {f"rate/{status}": statuses[status] / max(len(batch), 1) for status in STATUSES}
    metrics["rate/tolerated"] = _mean(["failed" in outcome.statuses.values() for outcome in batch])
    metrics["rate/truncated"] = _mean(
        [outcome.truncated for outcome in batch if outcome.truncated is not None]
    )

    flat_groups = []
    for group in split_groups((outcome.group for outcome in batch), group_size):
        flat_groups.append(is_flat(_values([batch[position] for position in group], TOTAL)))
    metrics["rate/flat_groups"] = _mean(flat_groups)

    for path in paths:
        metrics[f"parts/{path}"] = _mean(_values(batch, path))
    return metrics


def _values(batch: Iterable[Outcome], path: str) -> list[float]:
    return [outcome.values[path] for outcome in batch if path in outcome.values]


def _mean(values: Sequence[float]) -> float:
    return fmean(values) if values else math.nan


class PartPaths:
    """The parts to log: the declared ones, and those seen in the scores of rewards that declare none."""

    def __init__(self, root: Node) -> None:
        found = list(_declared_parts(root, ""))
        self.paths = [path for path, is_part in found if is_part]
        self.nodes = dict(_part_nodes(root, ""))  # These are the parts that a reward of their own fills.
        self._open_prefixes = tuple(prefix for prefix, is_part in found if not is_part)
        self._max_paths = len(self.paths) + MAX_LEARNT_PARTS

    @property
    def can_learn(self) -> bool:
        return bool(self._open_prefixes)

    def new_among(self, seen: Iterable[str]) -> list[str]:
        unknown = set(seen).difference(self.paths, [TOTAL])
        return sorted(path for path in unknown if path.startswith(self._open_prefixes))

    def learn(self, seen: Iterable[str]) -> None:
        self.paths = [*self.paths, *self.new_among(seen)][: self._max_paths]


def _declared_parts(node: Node, prefix: str) -> Iterator[tuple[str, bool]]:
    """Yield (path, True) for each declared part, and (prefix, False) for each reward that declares none."""
    parts = node.traits.parts
    if parts is None:
        yield prefix, False
        return
    for name in parts:
        if name:
            yield prefix + name, True
        child = node.descendants.get(id(parts[name])) if isinstance(parts, Mapping) else None
        if child:
            yield from _declared_parts(child, f"{prefix}{name}/" if name else prefix)


def _part_nodes(node: Node, prefix: str) -> Iterator[tuple[str, Node]]:
    parts = node.traits.parts
    for name, reward in parts.items() if isinstance(parts, Mapping) else ():
        child = node.descendants.get(id(reward))
        if child and name:
            yield prefix + name, child
        if child:
            yield from _part_nodes(child, f"{prefix}{name}/" if name else prefix)


@dataclass(eq=False)
class TrainerLogs:
    """Collects what functions pass to `log_metric` and `log_extra`, which every rank must call alike."""

    state: Any = None  # This is the trainer's `trainer_state`.
    metrics: list[tuple[str, float]] = field(default_factory=list)
    extras: dict[str, list[Any]] = field(default_factory=dict)
    # These are when each node first began and last ended. One that scores groups runs many times at once.
    spans: dict[Node, tuple[float, float]] = field(default_factory=dict)

    def seconds_in(self, node: Node) -> float:
        began, ended = self.spans.get(node, (0.0, 0.0))
        return ended - began

    def log_metric(self, name: str, value: float) -> None:
        self.metrics.append((name, float(value)))

    def log_extra(self, column: str, values: Sequence[Any]) -> None:
        self.extras[column] = list(values)
