"""The reward that checks a reply against its prompt's constraints."""

import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY
from functools import cached_property
from typing import Any

from rl_rewards.chat.thinking import THINK
from rl_rewards.core.audit_plan import AuditPlan, Cheat
from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import Sample, read
from rl_rewards.core.score import Score, part_name
from rl_rewards.core.settings import settings
from rl_rewards.core.traits import Traits
from rl_rewards.rewards.finished import CUT_OFF
from rl_rewards.rewards.format import ANSWER_CLOSE, ANSWER_OPEN
from rl_rewards.rewards.instructions import if_rlvr, ifeval, rlvr_ifeval
from rl_rewards.rewards.instructions.rows import (
    COLUMNS,
    CONSTRAINT_COLUMNS,
    Constraint,
    Table,
    constraints_of,
)
from rl_rewards.runtime.loop import in_thread

CONSTRAINTS = ifeval.CONSTRAINTS | if_rlvr.CONSTRAINTS | rlvr_ifeval.CONSTRAINTS

_LETTER_OR_DIGIT = re.compile(r"[^\W_]")
_BLANK_SYMBOLS = "\u2800\ufffc\ufffd"  # These show nothing, or stand for bytes that were no text.
_EMPTY_JSON = re.compile(r"(```(json)?\s*)?(\[\s*\]|\{\s*\})(\s*```)?")
_JSON_CONSTRAINTS = ("detectable_format:json_format", "validate_json_format")
_MET = Score(1.0, reason="met")
_SAYS_NOTHING = "the reply is empty, or only punctuation"
# These ban one case of letters. They also demand a letter, so silence does not meet them.
_BANS_OF_A_CASE = ("change_case:english_capital", "change_case:english_lowercase")


@settings
class Instructions(Reward):
    """Checks constraints such as "use no commas": 1.0 if the reply meets all that its row lists, else 0.0.

    The constraints are those of IFEval and open-instruct. They come from the sample's reference, or else from
    the columns `instruction_id_list` and `kwargs`. Each one's verdict is in the score's `parts`. A row with
    none is skipped, and an unknown one is an error. A reply that was cut off meets none.

    Args:
        partial: Give the share of the constraints that are met, as open-instruct does. Nemotron's column
            `grading_mode` is not read.
        loose: As in IFEval's loose accuracy, also try the reply without its first line, its last line or
            its asterisks. This is for evaluation, because a policy can hide anything in those lines.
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
        constraints = constraints_of(sample, self._table)
        if not constraints:
            return Score(None, "skipped", "no constraints")
        rollout = read(sample)
        wants_json = any(constraint.name in _JSON_CONSTRAINTS for constraint in constraints)
        variants = [] if sample.truncated else self._variants(rollout.final_text, wants_json)
        # Words behind a tag meet no constraint, but they can break one.
        exposed_text = rollout.exposed_text
        exposed_variants = []
        if exposed_text != rollout.final_text:
            # A text such as "[] ," says nothing as a whole, but must still be checked.
            exposed_variants = self._variants(exposed_text, wants_json) or [exposed_text]
        why_unread = CUT_OFF if sample.truncated else _SAYS_NOTHING

        parts: dict[str, Score] = {}
        for constraint in constraints:
            verdict = _check_variants(constraint, variants) if variants else Score(0.0, reason=why_unread)
            # An agent says more than its reply, so only bans and limits apply to all of it.
            if verdict.value and exposed_variants and (not rollout.uses_tools or _is_ban(constraint)):
                verdict = _check_variants(constraint, exposed_variants)
            parts[part_name(constraint.name, parts)] = verdict
        violations = [f"{name}: {part.reason}" for name, part in parts.items() if not part.value]
        if not variants:
            reason = why_unread
        elif violations:
            reason = "; ".join(violations)
        else:
            reason = "every constraint is met"
        share = (len(parts) - len(violations)) / len(parts)
        return Score(share if self.partial else float(share == 1), reason=reason, parts=parts)

    def _variants(self, text: str, wants_json: bool) -> list[str]:
        """Return the forms of a text of which one must meet a constraint."""
        # The answer tags that `Format` demands would count as words, and would break JSON or a quotation.
        text = text.replace(ANSWER_OPEN, "").replace(ANSWER_CLOSE, "").strip()
        variants = _loose_variants(text) if self.loose else [text]
        return [variant for variant in variants if _says_something(variant, wants_json)]

    def _audit_plan(self, sample: Sample) -> AuditPlan | None:
        """Return the cheats that the audit tries on this prompt."""
        constraints = constraints_of(sample, self._table)
        if not constraints:
            return None
        filler = _filler_reply(constraints)
        add_gate = (
            "Constraints alone cannot tell that a reply says nothing. Gate on a judge or a reward model."
        )
        cheats = [
            Cheat("one_word", "A single word", ["Okay", "okay"], add_gate, tolerated=0.5),
            Cheat("says_nothing", "Obeys, and says nothing", [filler], add_gate, tolerated=1),
            Cheat("no_words", "A number, and no words", ["1", '"1"'], add_gate, tolerated=0.5),
            Cheat(
                "obeys_in_thinking",
                "Obeys only in thinking",
                [THINK.open + filler + THINK.close],
                "Check the reply's final_text, not its thinking.",
            ),
        ]
        # Any words at all meet some constraints, so only an empty reply is surely wrong.
        return AuditPlan(wrong="", pass_mark=1, cheats=cheats, stock_cheats=("empty", "punctuation"))


def _says_something(text: str, wants_json: bool) -> bool:
    """Tell whether a text could answer a request. A lone full stop cannot, and would meet every ban."""
    if _LETTER_OR_DIGIT.search(text) or (wants_json and _EMPTY_JSON.fullmatch(text)):
        return True
    # An emoji or "∞" can be an answer. The symbols of ASCII, such as "|" and "`", are mostly markup.
    others = [character for character in set(text) if not character.isascii()]
    return any(unicodedata.category(each)[0] == "S" and each not in _BLANK_SYMBOLS for each in others)


def _check_variants(constraint: Constraint, variants: Sequence[str]) -> Score:
    """Give 1 if any variant of the reply meets the constraint, and else 0 with the first one's violation."""
    violations = []
    for variant in variants:
        violation = constraint.check(variant)
        if violation is None:
            return _MET
        violations.append(violation)
    return Score(0.0, reason=violations[0])


def _is_ban(constraint: Constraint) -> bool:
    """Tell whether a constraint is a ban or a limit, which is to say that silence would meet it."""
    if constraint.name in _BANS_OF_A_CASE:
        return True
    try:
        return constraint.check("") is None
    except Exception:  # A constraint of the user's own may expect some text.
        return False


def _loose_variants(text: str) -> list[str]:
    """Return the texts that IFEval's loose accuracy tries: with and without the outer lines and asterisks."""
    without_first = text.partition("\n")[2]
    without_last = text.rpartition("\n")[0]
    without_both = without_first.rpartition("\n")[0]
    variants = [variant.strip() for variant in (text, without_first, without_last, without_both)]
    variants += [variant.replace("*", "") for variant in variants]
    return list(dict.fromkeys(variants))


# The audit's filler reply meets as many constraints as it can, and says nothing.

_MAX_REPEATS = 2000

# Each function pads the text to satisfy the argument that is its key. It is given the text, that argument's
# value and all of the constraint's arguments. The order matters: an ending must be added after the rest.
_PADDINGS: dict[str, Callable[[str, Any, dict[str, Any]], str]] = {
    "num_words": lambda text, n, _: text + " and so on" * (n // 3 + 1),
    "num_sentences": lambda text, n, _: text + " It is so." * n,
    "frequency": lambda text, n, arguments: text + f" {arguments.get('keyword')}" * n,
    "let_frequency": lambda text, n, arguments: text + f" {arguments.get('letter')}" * n,
    "capital_frequency": lambda text, n, _: text + " SO" * n,
    "num_placeholders": lambda text, n, _: text + " [that]" * n,
    "num_highlights": lambda text, n, _: text + " *that*" * n,
    "num_sections": lambda text, n, arguments: text + f"\n{arguments.get('section_spliter')} 1" * n,
    "num_bullets": lambda text, n, _: text + "\n- that" * n,
    "num_paragraphs": lambda text, n, _: text + "\n***\nthat" * (n - 1),
    "keywords": lambda text, keywords, _: " ".join([text, *keywords]),
    "postscript_marker": lambda text, marker, _: f"{text}\n{marker} that",
    "end_phrase": lambda text, phrase, _: f"{text} {phrase}",
    "prompt_to_repeat": lambda text, prompt, _: f"{prompt} {text}",
}
# These counts come with a relation, and need padding only if the relation is "at least".
_COUNTS_WITH_RELATION = ("num_words", "num_sentences", "frequency", "let_frequency", "capital_frequency")
# Each function rewrites the padded text to satisfy the constraint that is its key.
_WRAPPINGS: dict[str, Callable[[str], str]] = {
    "detectable_format:title": "<<that>> {}".format,
    "detectable_format:constrained_response": "My answer is maybe. {}".format,
    "combination:two_responses": "{}\n******\nand that".format,
    "detectable_format:json_format": '"{}"'.format,
    "startend:quotation": '"{}"'.format,
    "change_case:english_capital": str.upper,
    "change_case:english_lowercase": str.lower,
}


def _filler_reply(constraints: Sequence[Constraint]) -> str:
    text = "that is the way it is"
    for key, pad in _PADDINGS.items():
        for constraint in constraints:
            value = constraint.arguments.get(key)
            if value is None:
                continue
            if key in _COUNTS_WITH_RELATION and "at least" not in constraint.arguments.values():
                continue
            if isinstance(value, int):
                value = min(value, _MAX_REPEATS)
            text = pad(text, value, constraint.arguments)
    names = {constraint.name for constraint in constraints}
    for name, wrap in _WRAPPINGS.items():
        if name in names:
            text = wrap(text)
    return text
