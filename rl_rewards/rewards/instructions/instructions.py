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
from rl_rewards.rewards.format import ANSWER_CLOSE, ANSWER_OPEN
from rl_rewards.rewards.instructions import if_rlvr, ifeval, rlvr_ifeval
from rl_rewards.rewards.instructions.cheats import audit_plan
from rl_rewards.rewards.instructions.rows import (
    COLUMNS,
    CONSTRAINT_COLUMNS,
    Constraint,
    Table,
    constraints_of,
)
from rl_rewards.rewards.instructions.text import LETTER
from rl_rewards.runtime.loop import in_thread

CONSTRAINTS = ifeval.CONSTRAINTS | if_rlvr.CONSTRAINTS | rlvr_ifeval.CONSTRAINTS

_MET = Score(1.0, reason="met")


@settings
class Instructions(Reward):
    """Checks constraints such as "use no commas": 1.0 if the reply meets all that its row lists, else 0.0.

    The constraints are those of IFEval and open-instruct. They come from the sample's reference, or else from
    the columns `instruction_id_list` and `kwargs`. Each one's verdict is in the score's `parts`. A row with
    none is skipped, and an unknown one is an error.

    Args:
        partial: Give the share of the constraints that are met.
        loose: As in IFEval's loose accuracy, also try the reply without its first line, its last line or
            its asterisks.
        constraints: Your own, by name. Each is a function of the reply's text and the row's arguments, and
            returns True or None if it is met, and else False or a sentence on what was missed.

    Example:
        >>> from rl_rewards import Instructions, Sample
        >>> row = {"instruction_id_list": ["punctuation:no_comma"], "kwargs": [{}]}
        >>> samples = [Sample("Greet me with no commas.", reply, info=row) for reply in ("Hi!", "Hi, you!")]
        >>> [score.value for score in Instructions().score(samples)]
        [1.0, 0.0]
    """

    scope = "sample"

    partial: bool = False
    loose: bool = False
    _: KW_ONLY
    constraints: Mapping[str, Callable[..., Any]] | None = None

    @property
    def traits(self) -> Traits:
        return Traits(
            needs_reference=True,
            instead_of_reference=CONSTRAINT_COLUMNS,
            row_columns=COLUMNS,
            audit=self._audit_plan,
        )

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
