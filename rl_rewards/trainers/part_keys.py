"""The parts that verl and OpenRLHF log. Both stop if one sample's keys differ from another's."""

import json
import logging
import sys
from collections.abc import Sequence

from rl_rewards.core.groups import digest
from rl_rewards.core.parts import PartPaths
from rl_rewards.core.score import Score, walk_parts
from rl_rewards.core.tree import Tree

logger = logging.getLogger(__name__)

# The trainers log these themselves, and a part of the same name would overwrite theirs.
_TRAINERS_KEYS = {"reward", "score", "return", "kl", "response_length", "total_length", "group_reward_std"}


class SteadyParts:
    """The keys are fixed by the first reply: the declared parts, and the undeclared ones that it has."""

    def __init__(self, tree: Tree) -> None:
        self.known = PartPaths(tree)
        self._name = tree.name
        self._settled: dict[str, list[str]] = {}
        self._watching = self.known.can_learn

    def values(self, scores: Sequence[Score]) -> dict[str, list[float]]:
        """A part that gave no value shows 0."""
        found = [{p: part.value for p, part in walk_parts(s) if part.value is not None} for s in scores]
        paths = self._paths([path for values in found for path in values]) if scores else self.known.paths
        return {
            f"parts/{path}" if path in _TRAINERS_KEYS else path: [values.get(path, 0.0) for values in found]
            for path in paths
        }

    def _paths(self, seen: list[str]) -> list[str]:
        if not self._watching:
            return self.known.paths
        if not self._settled:
            first = self._settled.setdefault("first", _agreed(digest([self._name, self.known.paths]), seen))
            self.known.learn(first)
        if late := self.known.new_among(seen):
            self._watching = False
            logger.warning(
                "'%s' has parts that its first scores lacked, so they are not logged: %s. Declare them all, "
                "with as_reward(parts=[...]) or traits = Traits(parts=[...]).",
                *(self._name, ", ".join(late[:10])),
            )
        return self.known.paths


def _agreed(topic: str, paths: list[str]) -> list[str]:
    """The trainers score in several Ray workers. The first one's paths are stored in Ray, for them all."""
    ray = sys.modules.get("ray")
    if ray is None or not ray.is_initialized():
        return paths
    from ray.experimental import internal_kv

    key = f"rl-rewards/{ray.get_runtime_context().get_job_id()}/{topic}"
    internal_kv._internal_kv_put(key, json.dumps(paths), overwrite=False)
    return json.loads(internal_kv._internal_kv_get(key))
