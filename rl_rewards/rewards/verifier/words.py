"""The English and Chinese that extracting and parsing both know, as pieces of regular expressions."""

import re
from itertools import pairwise

HAN = "\u4e00-\u9fff"
FUNCTION = "arcsin|arccos|arctan|sinh|cosh|tanh|sin|cos|tan|cot|sec|csc|log|ln|lg|exp|sqrt|abs"

# Words that hold a sentence together. They are never a unit, nor a product of variables.
GRAMMAR = (
    "is|are|was|were|be|been|has|have|had|do|does|did|will|would|can|cannot|could|may|might|must|should|"
    "equals?|gives?|makes?|an|the|this|that|these|those|which|who|it|its|we|he|she|they|you|me|my|our|go|there|"
    "and|or|nor|but|so|if|unless|as|because|since|then|thus|hence|therefore|when|where|while|though|although|"
    "of|in|on|at|to|by|for|from|with|after|before|than|except|up|ok|oh|no|not|never|maybe|perhaps|possibly|"
    "probably|alternatively|wrong|incorrect|wait|actually|mod|modulo"
)

MAYBE = r"\b(?:maybe|perhaps|possibly|alternatively)\b|也?可能是|也许是?"
ROMAN_OPTION = r"(?<=\))\s+I+\b"  # "(E) I and II" names no option I

# Spoken mathematics, and how it is written.
SPOKEN = {
    r"no (?:real )?solutions?|(?:the )?empty set": r"\emptyset ",
    r"all real numbers|all reals": r"\reals ",
    r"(?:positive )?infinity|infinitely many|inf|oo": r"\infty ",
    r"(?:the )?square root of": r"\sqrt ",
    r"plus or minus": r"\pm ",
    r"negative(?= [\d$\\]| infinity| one| t[whe]| f[oi]| s[ie]| e[il]| nine)|minus": "-",
    r"plus": "+",
    r"(?:times|multiplied by)(?=\s+[\d$\\(])": "*",
    r"(?:divided by|(?:over|out of)(?! [\d,.]+ [a-z]{3}))(?=\s+[\d$\\(])": "/",  # not $9 over 2 weeks
    r"to the power(?: of)?": "^",
    r"squared": "^2",
    r"cubed": "^3",
    r"factorial": "!",
    r"and a half": r"\frac{1}{2}",
    r"(?:12 )?noon": "12:00 pm",
    r"(?:12 )?midnight": "12:00 am",
    r"per ?cent": "%",
    r"degrees?|deg": "°",
}

SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9}
SCALES |= {"trillion": 10**12, "lakh": 10**5, "crore": 10**7, "万": 10**4, "亿": 10**8}

_SMALL = (
    "zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|thirteen|fourteen|fifteen|sixteen|"
    "seventeen|eighteen|nineteen"
)
_TENS = "twenty|thirty|forty|fifty|sixty|seventy|eighty|ninety"
_COUNTS = {word: n for n, word in enumerate(_SMALL.split("|"))}
_COUNTS |= {word: 10 * n for n, word in enumerate(_TENS.split("|"), start=2)}
_PARTS = {"half": 2, "halves": 2, "third": 3, "quarter": 4, "fourth": 4, "fifth": 5, "sixth": 6}
_PARTS |= {"seventh": 7, "eighth": 8, "ninth": 9, "tenth": 10, "hundredth": 100, "thousandth": 1000}

PART = f"(?:{'|'.join(_PARTS)})s?"
_BELOW_100 = rf"(?:(?:{_TENS})(?:[ -](?:{_SMALL})\b)?|(?!one of\b)(?:{_SMALL}))\b"
_BELOW_1000 = rf"{_BELOW_100}(?: hundred\b(?: (?:and )?{_BELOW_100})?)?"
SPELLED_NUMBER = (
    rf"{_BELOW_1000}(?: (?:thousand|million|billion)\b(?: (?:and )?{_BELOW_1000})?){{0,3}}(?:[ -]{PART}\b)?"
)


_HAN_DIGITS = {digit: n for n, digit in enumerate("零一二三四五六七八九")} | {"两": 2}
_HAN_PLACES = {"十": 10, "百": 100, "千": 1000}
HAN_NUMBER = f"[{''.join(_HAN_DIGITS | _HAN_PLACES)}]{{1,7}}"


def han_in_digits(spelled: str) -> str:
    """A match of `HAN_NUMBER`, such as 二十五, in digits. A range, such as 三四十, stays as it is."""
    if _HAN_PLACES.keys().isdisjoint(spelled):  # digit by digit, as in a year
        return "".join(str(_HAN_DIGITS[character]) for character in spelled)
    if any(_HAN_DIGITS.get(first) and second in _HAN_DIGITS for first, second in pairwise(spelled)):
        return spelled
    total = digit = 0
    for character in spelled:
        if character in _HAN_PLACES:
            total, digit = total + (digit or 1) * _HAN_PLACES[character], 0
        else:
            digit = _HAN_DIGITS[character]
    last_place = _HAN_PLACES.get(spelled[-2:-1], 10) // 10  # 一百二 is 120, and 一百零二 is 102
    return str(total + digit * last_place)


def in_digits(spelled: str) -> str:
    """A match of `SPELLED_NUMBER`, such as "two hundred and five" or "three quarters", in digits."""
    total = group = 0
    for word in re.findall("[a-z]+", spelled.lower()):
        if word in _COUNTS:
            group += _COUNTS[word]
        elif word == "hundred":
            group *= 100
        elif word in SCALES:
            total, group = total + group * SCALES[word], 0
        elif parts := _PARTS.get(word) or _PARTS.get(word[:-1]):
            return rf"\frac{{{total + group}}}{{{parts}}}"
    return str(total + group)
