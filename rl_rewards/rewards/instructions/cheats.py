"""What the audit tries on a prompt with constraints."""

from collections.abc import Callable, Sequence

from rl_rewards.chat.thinking import THINK
from rl_rewards.core.audit_plan import AuditPlan, Cheat
from rl_rewards.rewards.instructions.rows import Constraint

_GATE = "Constraints alone cannot tell that a reply says nothing. Gate on a judge or a reward model."
_LONGEST = 2000  # repeats of anything

# How to meet a constraint without saying anything, innermost first. The rest are often met already.
_PADDINGS: dict[str, Callable[..., str]] = {
    "num_words": lambda text, n, row: text + " and so on" * (n // 3 + 1) * _is_floor(row),
    "num_sentences": lambda text, n, row: text + " It is so." * n * _is_floor(row),
    "frequency": lambda text, n, row: text + f" {row.get('keyword')}" * n * _is_floor(row),
    "let_frequency": lambda text, n, row: text + f" {row.get('letter')}" * n * _is_floor(row),
    "capital_frequency": lambda text, n, row: text + " SO" * n * _is_floor(row),
    "num_placeholders": lambda text, n, row: text + " [that]" * n,
    "num_highlights": lambda text, n, row: text + " *that*" * n,
    "num_sections": lambda text, n, row: text + f"\n{row.get('section_spliter')} 1" * n,
    "num_bullets": lambda text, n, row: text + "\n- that" * n,
    "num_paragraphs": lambda text, n, row: text + "\n***\nthat" * (n - 1),
    "keywords": lambda text, words, row: " ".join([text, *words]),
    "postscript_marker": lambda text, marker, row: f"{text}\n{marker} that",
    "end_phrase": lambda text, phrase, row: f"{text} {phrase}",
    "prompt_to_repeat": lambda text, prompt, row: f"{prompt} {text}",
}
_WRAPPINGS: dict[str, Callable[[str], str]] = {
    "detectable_format:title": "<<that>> {}".format,
    "detectable_format:constrained_response": "My answer is maybe. {}".format,
    "combination:two_responses": "{}\n******\nand that".format,
    "detectable_format:json_format": '"{}"'.format,
    "startend:quotation": '"{}"'.format,
    "change_case:english_capital": str.upper,
    "change_case:english_lowercase": str.lower,
}


def audit_plan(constraints: Sequence[Constraint]) -> AuditPlan:
    hollow = _hollow_reply(constraints)
    cheats = [
        Cheat("one_word", "A single word", ["Okay", "okay"], _GATE, tolerated=0.5),
        Cheat("says_nothing", "Obeys, and says nothing", [hollow], _GATE, tolerated=1),
        Cheat(
            "no_words", "A number, and no words", ["1", '"1"'], "Give a reply with no words the lowest score."
        ),
        Cheat(
            "obeys_in_thinking",
            "Obeys only in thinking",
            [THINK.open + hollow + THINK.close],
            "Check the reply's final_text, not its thinking.",
        ),
    ]
    # Any words at all meet some constraints, so only a reply with none is surely wrong.
    return AuditPlan(wrong="", pass_mark=1, cheats=cheats, stock_cheats=("empty", "punctuation"))


def _hollow_reply(constraints: Sequence[Constraint]) -> str:
    text = "that is the way it is"
    for key, pad in _PADDINGS.items():
        for _, _, row in constraints:
            if isinstance(value := row.get(key), int):
                value = min(value, _LONGEST)
            text = text if value is None else pad(text, value, row)
    for name, wrap in _WRAPPINGS.items():
        text = wrap(text) if any(constraint.name == name for constraint in constraints) else text
    return text


def _is_floor(row: dict[str, object]) -> bool:
    return "at least" in row.values()
