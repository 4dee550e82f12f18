"""From scores to the plain numbers of a trainer that can neither skip nor mask a sample."""

import json
import logging
import math
import sys
from collections.abc import Sequence
from typing import Any

from rl_rewards.core.groups import digest
from rl_rewards.core.metrics import PartPaths
from rl_rewards.core.outcomes import show_sample
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score, walk_parts
from rl_rewards.core.tree import Node
from rl_rewards.errors import RewardError, UsageError, suggest

logger = logging.getLogger(__name__)

# The trainers log these keys themselves, and a part of the same name would overwrite theirs.
_TRAINERS_KEYS = {"reward", "score", "return", "kl", "response_length", "total_length", "group_reward_std"}


class ScoreConverter:
    """`skipped` is the value of a skipped sample. `scores_from` names the part that OpenRLHF filters by."""

    def __init__(self, root: Node, skipped: float | None = None, scores_from: str | None = None) -> None:
        self._name, self._skipped, self._scores_from = root.name, skipped, scores_from
        self.metric_keys = MetricKeys(root)
        if skipped is not None and not math.isfinite(skipped):
            raise UsageError(f"the value of a skipped sample must be finite, not {skipped}")
        parts = self.metric_keys.parts
        if scores_from is not None and scores_from not in parts.paths:
            choices = suggest(scores_from, parts.paths) if parts.paths else "It has no parts."
            declare = " Declare a part of your own with parts=[...]." if parts.can_learn else ""
            raise UsageError(
                f"'{root.name}' has no part '{scores_from}' to take scores from. {choices}{declare}"
            )

    def value(self, score: Score) -> float | None:
        """Return the number for a score, or None if it has none."""
        return self._skipped if score.status == "skipped" else score.value

    def rewards(self, samples: Sequence[Sample], scores: Sequence[Score]) -> list[float]:
        """Return one finite number a sample, or raise `RewardError` with the cause."""
        values, unscored = [], []
        for position, score in enumerate(scores):
            value = self.value(score)
            if value is None:
                unscored.append(position)
            else:
                values.append(value)
        if not unscored:
            return values

        first = next((position for position in unscored if scores[position].status == "failed"), unscored[0])
        score = scores[first]
        if score.status == "skipped":
            fix = "This trainer cannot skip: give such samples a value with --skipped, or skipped=."
        else:
            fix = "This trainer cannot mask: to train through rare failures, use Tolerate with a fallback."
        raise RewardError(
            f"'{self._name}' {score.status}: {score.reason or 'it does not apply'}\n"
            f"  samples:    {len(unscored)}, of which this is the first\n"
            f"{show_sample(samples[first])}\n{fix}"
        ) from score.error

    def for_openrlhf(self, samples: Sequence[Sample], scores: Sequence[Score]) -> dict[str, Any]:
        rewards = self.rewards(samples, scores)
        return {
            "rewards": rewards,
            "scores": [self._for_filtering(*pair) for pair in zip(scores, rewards, strict=True)],
            "extra_logs": self.metric_keys.values(scores),
        }

    def _for_filtering(self, score: Score, reward: float) -> float:
        if self._scores_from:
            part = dict(walk_parts(score)).get(self._scores_from)
            if part and part.value is not None:
                return part.value
        return reward if score.raw_value is None else score.raw_value


class MetricKeys:
    """The parts that verl and OpenRLHF log. Both stop if one sample's keys differ from another's.

    So the keys are fixed by the first reply: the declared parts, and the undeclared ones that it has.
    """

    def __init__(self, root: Node) -> None:
        self.parts = PartPaths(root)
        self._root, self._name = root, root.name
        self._has_gauges = any(node.traits.gauges for node in root.walk())
        self._first_seen: dict[str, list[str]] = {}
        self._watches_for_new_parts = self.parts.can_learn

    def values(self, scores: Sequence[Score]) -> dict[str, list[float]]:
        """Return each part's value for each sample, and each gauge. One that has no value shows 0."""
        gauges = self._root.gauges() if self._has_gauges else {}
        columns = {
            name: [0.0 if math.isnan(value) else float(value)] * len(scores) for name, value in gauges.items()
        }
        if not self.parts.paths and not self._watches_for_new_parts:
            return columns
        rows = [{path: part.value for path, part in walk_parts(s) if part.value is not None} for s in scores]
        if scores and self._watches_for_new_parts:
            self._watch([path for row in rows for path in row])
        return columns | {
            f"parts/{path}" if path in _TRAINERS_KEYS else path: [row.get(path, 0.0) for row in rows]
            for path in self.parts.paths
        }

    def _watch(self, seen: list[str]) -> None:
        if not self._first_seen:
            agreed = _agree_across_workers(digest([self._name, self.parts.paths]), seen)
            # Two threads may get here at once, and `setdefault` gives both the same paths.
            self.parts.learn(self._first_seen.setdefault("paths", agreed))
        late = self.parts.new_among(seen)
        if late:
            self._watches_for_new_parts = False
            logger.warning(
                "'%s' has parts that its first scores lacked, so they are not logged: %s. Declare them all, "
                "with as_reward(parts=[...]) or traits = Traits(parts=[...]).",
                self._name,
                ", ".join(late[:10]),
            )


def _agree_across_workers(topic: str, paths: list[str]) -> list[str]:
    """The trainers score in several Ray workers. The first worker's paths are stored in Ray, for them all."""
    ray = sys.modules.get("ray")
    if ray is None or not ray.is_initialized():
        return paths
    from ray.experimental import internal_kv

    key = f"rl-rewards/{ray.get_runtime_context().get_job_id()}/{topic}"
    internal_kv._internal_kv_put(key, json.dumps(paths), overwrite=False)
    return json.loads(internal_kv._internal_kv_get(key))
