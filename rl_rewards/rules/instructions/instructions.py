"""The reward that checks a reply against its prompt's constraints."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY
from functools import cached_property
from typing import Any

from rl_rewards.core.audit_plan import AuditPlan
from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score, part_name
from rl_rewards.core.settings import settings
from rl_rewards.core.traits import Traits
from rl_rewards.rules.format import ANSWER_CLOSE, ANSWER_OPEN
from rl_rewards.rules.instructions import if_rlvr, ifeval, rlvr_ifeval
from rl_rewards.rules.instructions.cheats import audit_plan
from rl_rewards.rules.instructions.rows import Constraint, Table, constraints_of
from rl_rewards.rules.instructions.text import LETTER
from rl_rewards.runtime.loop import in_thread

CONSTRAINTS = ifeval.CONSTRAINTS | if_rlvr.CONSTRAINTS | rlvr_ifeval.CONSTRAINTS

_MET = Score(1.0, reason="met")


@settings
class Instructions(Reward):
    """1.0 if the reply meets every constraint of its row, else 0.0. Skips a row that has none.

    `partial` gives the share that it meets. `loose` is IFEval's lenient reading. `constraints` adds
    your own by name: each is a function of the text and the row's arguments.
    """

    scope = "sample"

    partial: bool = False
    loose: bool = False
    _: KW_ONLY
    constraints: Mapping[str, Callable[..., Any]] | None = None

    @property
    def traits(self) -> Traits:
        return Traits(needs_reference=None, audit=self._audit_plan)

    @cached_property
    def _table(self) -> Table:
        return {**CONSTRAINTS, **(self.constraints or {})}

    async def evaluate(self, samples: Sequence[Sample]) -> list[Score]:
        return await in_thread(list, map(self._score, samples))

    def _score(self, sample: Sample) -> Score:
        if not (constraints := constraints_of(sample, self._table)):
            return Score(None, "skipped", "no constraints")
        # The tags that a format demands are no words, and would break JSON or a quotation.
        text = sample.final_text.replace(ANSWER_OPEN, "").replace(ANSWER_CLOSE, "").strip()
        texts = list(filter(LETTER.search, _loose_readings(text) if self.loose else [text]))
        parts: dict[str, Score] = {}
        for constraint in constraints:
            parts[part_name(constraint.name, parts)] = _verdict(constraint, texts)
        missed = [f"{name}: {part.reason}" for name, part in parts.items() if not part.value]
        reason = ("; ".join(missed) or "every constraint is met") if texts else "the reply has no words"
        met = len(parts) - len(missed)
        return Score(met / len(parts) if self.partial else float(not missed), reason=reason, parts=parts)

    def _audit_plan(self, sample: Sample) -> AuditPlan | None:
        constraints = constraints_of(sample, self._table)
        return audit_plan(constraints) if constraints else None


def _verdict(constraint: Constraint, texts: Sequence[str]) -> Score:
    misses = []
    for text in texts:
        if (miss := constraint.miss(text)) is None:
            return _MET
        misses.append(miss)
    return Score(0.0, reason=misses[0] if misses else "the reply has no words")


def _loose_readings(text: str) -> list[str]:
    """The reply, and it without its first line, its last or both; each also without asterisks."""
    rest = text.partition("\n")[2]
    cuts = [cut.strip() for cut in (text, rest, text.rpartition("\n")[0], rest.rpartition("\n")[0])]
    return list(dict.fromkeys([*cuts, *(cut.replace("*", "") for cut in cuts)]))
