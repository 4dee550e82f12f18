"""The fields that a template can have, and the names that were probably meant for one."""

import difflib
import re
from collections.abc import Collection, Iterator

INFO = "info."
OF_A_RESPONSE = ("response", "transcript")
OF_A_PAIR = ("response_a", "response_b")
OF_A_ROW = ("question", "conversation", "reference")

_NAME = re.compile(r"\{(info\.[^{}\n]{1,200}|\w+)\}")
# Not the argument of a LaTeX command, as in \boxed{answer} or \frac{a}{b}.
_NAME_LIKE = re.compile(r"(?:\\[A-Za-z]+|[}^_])\{|\{( *[A-Za-z_][\w.\[\]'\"-]{0,80} *)\}")
_SYNONYMS = {
    "question": ("prompt", "problem", "query", "instruction", "input"),
    "conversation": ("messages", "history", "dialogue", "context"),
    "reference": ("answer", "solution", "label", "ground_truth", "gold", "expected", "target"),
    "response": ("completion", "output", "reply", "prediction", "generation"),
    "transcript": ("rollout", "trajectory"),
    "criterion": ("criteria", "rubric_item"),
}
_ELSEWHERE = {"criterion": "Rubric", "response_a": "Pairwise", "response_b": "Pairwise"}


def fields_in(template: str, known: Collection[str]) -> list[str]:
    names = dict.fromkeys(_NAME.findall(template))
    return [name for name in names if name in known or name.startswith(INFO)]


def fill(template: str, texts: dict[str, str]) -> str:
    """In one pass. Other braces are left alone."""
    return _NAME.sub(lambda match: texts.get(match[1], match[0]), template)


def strays_in(template: str, known: Collection[str]) -> list[str]:
    """What looks like a field, but is none."""
    fields = fields_in(template, known)
    return [name for name in dict.fromkeys(_NAME_LIKE.findall(template)) if name and name not in fields]


def near_misses(strays: Collection[str], known: Collection[str], columns: Collection[str]) -> Iterator[str]:
    """A warning for each stray that is close to a field's name, or is a column's."""
    for stray in strays:
        if advice := _advice(stray.strip(), known, columns):
            yield f"{{{stray}}} is not a field of the template, so the judge sees it as it is. {advice}"


def _advice(name: str, known: Collection[str], columns: Collection[str]) -> str | None:
    if name in _ELSEWHERE and name not in known:
        return f"It is filled only in the template of a {_ELSEWHERE[name]}."
    if name in columns and name not in known:
        return f"Did you mean {{{INFO}{name}}}?"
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
