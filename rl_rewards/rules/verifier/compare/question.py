"""An answer that is equal to the reference only because it is the question over again."""

import re

_CALCULATION = re.compile(
    r"[\w)}](?:[-+*/×÷^]|\\times|\\cdot|\\div)(?!\{\\(?:text|math|circ)|\\(?:text|math|circ))[\w({\\]|\d!|\d[a-z].*[<>=]"
)
_FRACTION = re.compile(r"-?\d+/\d+")


def restates(answer: str, reference: str, question: str) -> bool:
    """True of "3 + 4" for "What is 3 + 4?" and of "(x+1)^2" for "Expand (x+1)^2"."""
    answer = _squeezed(answer)
    if not _CALCULATION.search(answer[:200]) or answer not in _squeezed(question):
        return False
    if _FRACTION.fullmatch(answer) and not reference.lstrip("-").isdigit():
        return False
    return _symbols(answer) not in map(_symbols, [reference, *reference.split("=")])


def _squeezed(text: str) -> str:
    return "".join(text.replace("$", "").split())


def _symbols(text: str) -> list[str]:
    """Its digits and variables, which are the same in x + 1 and 1 + x."""
    return sorted(re.findall(r"[\da-zA-Z]", re.sub(r"\\[a-zA-Z]+", "", text)))
