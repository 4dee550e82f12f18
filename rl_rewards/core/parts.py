"""Which parts of the scores a trainer is told of."""

from collections.abc import Iterable

from rl_rewards.core.tree import Tree

MAX_LEARNT = 64  # a name can come from a completion, and each is a curve in the trainer's logs


class PartPaths:
    """The declared `paths`, and those learnt from the scores of rewards that declare none."""

    def __init__(self, tree: Tree) -> None:
        found = list(tree.part_paths())
        self.paths = [path for path, declared in found if declared]
        self._open_prefixes = tuple(start for start, declared in found if not declared)
        self._most = len(self.paths) + MAX_LEARNT

    @property
    def can_learn(self) -> bool:
        return bool(self._open_prefixes)

    def may_have(self, path: str) -> bool:
        return path in self.paths or (bool(path) and path.startswith(self._open_prefixes))

    def new_among(self, seen: Iterable[str]) -> list[str]:
        return sorted(filter(self.may_have, set(seen).difference(self.paths)))

    def learn(self, seen: Iterable[str]) -> None:
        self.paths = [*self.paths, *self.new_among(seen)][: self._most]
