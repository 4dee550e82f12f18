"""The fields that a template can have, and the names that were probably meant for one."""

import difflib
import re
from collections.abc import Collection, Mapping
from typing import Any

from rl_rewards.core.columns import ABSENT, column

INFO = "info."
OF_A_RESPONSE = ("response", "transcript")
OF_A_PAIR = ("response_a", "response_b")
OF_A_ROW = ("question", "conversation", "reference")

# Examples: `response`, `info.topic`, `Correct Answer` and `row['topic']`, but not `"a": 1`.
_NAME = r"""info\.[^{}\n]{1,200} | [ ]*[^\W\d][\w .\[\]'"-]{0,80}"""
_PLACEHOLDER = re.compile(rf"(?<!\{{)(?P<open>\{{+)(?P<name>{_NAME})(?P<close>\}}+)", re.VERBOSE)
# This matches the text before a LaTeX argument, as in \boxed{x}, \sqrt[3]{x}, x^{n} and \frac{1}{n}.
_BEFORE_LATEX_ARGUMENT = re.compile(r"(\\[A-Za-z]+\*?(\[\w*\])?|[}^_])\Z")
_SYNONYMS = {
    "question": ("prompt", "problem", "query", "instruction", "input"),
    "conversation": ("messages", "history", "dialogue", "context"),
    "reference": ("answer", "solution", "label", "ground_truth", "gold", "expected", "target"),
    "response": ("completion", "output", "reply", "prediction", "generation"),
    "transcript": ("rollout", "trajectory"),
    "criterion": ("criteria", "rubric_item"),
}
_ELSEWHERE = {"criterion": "Rubric", "response_a": "Pairwise", "response_b": "Pairwise"}


class Template:
    """A template, split at its fields.

    `{name}` is a field, `{{name}}` is the literal text `{name}`, and `{{{name}}}` is a field inside literal
    braces. All other braces stay as they are, so JSON and LaTeX need no escapes.
    """

    def __init__(self, text: str, known_fields: Collection[str]) -> None:
        self._known_fields = known_fields
        self._parts: list[tuple[str, str]] = []  # Each part is a literal text and the field after it.
        self._unknown_names: list[str] = []  # These look like fields, but are none.

        literal = ""
        position = 0
        is_latex = False
        for match in _PLACEHOLDER.finditer(text):
            before = text[position : match.start()]
            position = match.end()
            if before:  # Otherwise this is one more argument of the same command, as in \frac{a}{b}.
                is_latex = bool(_BEFORE_LATEX_ARGUMENT.search(before[-40:]))
            opening, name, closing = match.groups()
            depth = min(len(opening), len(closing))
            is_field = name in known_fields or name.startswith(INFO)
            if depth == 2:
                literal += before + match[0][1:-1]
            elif is_field:
                dropped = min(depth, 2)
                self._parts.append((literal + before + opening[dropped:], name))
                literal = closing[dropped:]
            else:
                literal += before + match[0]
                if depth > 1 or not is_latex:
                    self._unknown_names.append(name)
        self._ending = literal + text[position:]
        self.fields = list(dict.fromkeys(field for _, field in self._parts))

    def fill(self, texts: Mapping[str, str]) -> str:
        """Return the template with its fields filled. Braces inside the inserted texts are never expanded."""
        return "".join([literal + texts[field] for literal, field in self._parts]) + self._ending

    def near_misses(self) -> str:
        """Describe the names in braces that are close to a field's name. Return "" if there is none."""
        messages = []
        for name in dict.fromkeys(self._unknown_names):
            advice = _advice(name.strip(), self._known_fields)
            if advice:
                messages.append(_not_a_field(name, advice))
        return " ".join(messages)

    def named_column(self, info: Mapping[str, Any]) -> str:
        """Describe the first name in braces that is one of these columns. Return "" if there is none."""
        for name in self._unknown_names:
            if column(info, name.strip()) is not ABSENT:
                return _not_a_field(name, f"Did you mean {{{INFO}{name.strip()}}}?")
        return ""


def _not_a_field(name: str, advice: str) -> str:
    braced = "{" + name + "}"
    return (
        f"{braced} is not a field, so the judge would see it unfilled. {advice} "
        f"For the literal text {braced}, write {{{braced}}}."
    )


def _advice(name: str, known: Collection[str]) -> str | None:
    if name in _ELSEWHERE and name not in known:
        return f"It is filled only in the template of a {_ELSEWHERE[name]}."
    if inside := re.fullmatch(
        r"(?:\w*info|row|columns?)[.\[]['\"]?([^\]'\"]+)['\"]?\]?", name, re.IGNORECASE
    ):
        return f"Did you mean {{{INFO}{inside[1]}}}?"
    meanings = {word: field for field in known for word in (field, *_SYNONYMS.get(field, ()))}
    words = name.lower().split("_")
    close = difflib.get_close_matches(name.lower(), meanings, n=1, cutoff=0.8) or [
        w for w in words if w in known
    ]
    return f"Did you mean {{{meanings[close[0]]}}}?" if close else None
