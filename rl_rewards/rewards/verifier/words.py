"""The English and Chinese vocabulary that extraction and parsing share, as regular expression fragments."""

import re
from itertools import pairwise

HAN = "\u4e00-\u9fff"  # Chinese characters, for use inside [...]
FUNCTION = "arcsin|arccos|arctan|sinh|cosh|tanh|sin|cos|tan|cot|sec|csc|log|ln|lg|exp|sqrt|abs"

# These common words are never a unit, nor a product of variables.
STOP_WORDS = (
    "is|are|was|were|be|been|has|have|had|do|does|did|will|would|can|cannot|could|may|might|must|should|"
    "equals?|gives?|makes?|an|the|this|that|these|those|which|who|it|its|we|he|she|they|you|me|my|our|go|there|"
    "and|or|nor|but|so|if|unless|as|because|since|then|thus|hence|therefore|when|where|while|though|although|"
    "of|in|on|at|to|by|for|from|with|after|before|than|except|up|ok|oh|no|not|never|maybe|perhaps|possibly|"
    "probably|alternatively|wrong|incorrect|wait|actually|mod|modulo"
)

MAYBE = r"\b(?:maybe|perhaps|possibly|alternatively)\b|也?可能是|也许是?"
ROMAN_NUMERAL = r"(?<=\))\s+I+\b"  # The I in "(E) I and II" is not option I.

# Mathematics in words, and the notation for each phrase.
SPOKEN = {
    r"no (?:real )?solutions?|(?:the )?empty set": r"\emptyset ",
    r"all real numbers|all reals": r"\reals ",
    r"(?:positive )?infinity|infinitely many|inf|oo": r"\infty ",
    r"(?:the )?square root of": r"\sqrt ",
    r"plus or minus": r"\pm ",
    r"negative(?= [\d$\\]| infinity| one| t[whe]| f[oi]| s[ie]| e[il]| nine)|minus": "-",
    r"plus": "+",
    r"(?:times|multiplied by)(?=\s+[\d$\\(])": "*",
    r"(?:divided by|(?:over|out of)(?! [\d,.]+ [a-z]{3}))(?=\s+[\d$\\(])": "/",  # not "$9 over 2 weeks"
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
_NUMBER_WORDS = {word: n for n, word in enumerate(_SMALL.split("|"))}
_NUMBER_WORDS |= {word: 10 * n for n, word in enumerate(_TENS.split("|"), start=2)}
_DENOMINATORS = {"half": 2, "halves": 2, "third": 3, "quarter": 4, "fourth": 4, "fifth": 5, "sixth": 6}
_DENOMINATORS |= {"seventh": 7, "eighth": 8, "ninth": 9, "tenth": 10, "hundredth": 100, "thousandth": 1000}

DENOMINATOR = f"(?:{'|'.join(_DENOMINATORS)})s?"
_BELOW_100 = rf"(?:(?:{_TENS})(?:[ -](?:{_SMALL})\b)?|(?!one of\b)(?:{_SMALL}))\b"
_BELOW_1000 = rf"{_BELOW_100}(?: hundred\b(?: (?:and )?{_BELOW_100})?)?"
# "twenty-one", "two thousand and five", "three quarters"
ENGLISH_NUMBER = (
    rf"{_BELOW_1000}(?: (?:thousand|million|billion)\b(?: (?:and )?{_BELOW_1000})?){{0,3}}"
    rf"(?:[ -]{DENOMINATOR}\b)?"
)

_CHINESE_DIGITS = {digit: n for n, digit in enumerate("零一二三四五六七八九")} | {"两": 2}
_CHINESE_PLACES = {"十": 10, "百": 100, "千": 1000}
CHINESE_NUMBER = f"[{''.join(_CHINESE_DIGITS | _CHINESE_PLACES)}]{{1,7}}"


def english_to_digits(spelled: str) -> str:
    """Write a match of `ENGLISH_NUMBER` in digits, or as a LaTeX fraction if it ends in a denominator."""
    total = 0
    group = 0  # the part below a thousand that is being read
    for word in re.findall("[a-z]+", spelled.lower()):
        if word in _NUMBER_WORDS:
            group += _NUMBER_WORDS[word]
        elif word == "hundred":
            group *= 100
        elif word in SCALES:
            total += group * SCALES[word]
            group = 0
        else:
            denominator = _DENOMINATORS.get(word) or _DENOMINATORS.get(word[:-1])
            if denominator:
                return rf"\frac{{{total + group}}}{{{denominator}}}"
    return str(total + group)


def chinese_to_digits(spelled: str) -> str:
    """Write a match of `CHINESE_NUMBER`, such as 二十五, in digits."""
    if _CHINESE_PLACES.keys().isdisjoint(spelled):  # The number is read digit by digit, as a year is.
        return "".join(str(_CHINESE_DIGITS[character]) for character in spelled)
    for first, second in pairwise(spelled):
        if _CHINESE_DIGITS.get(first) and second in _CHINESE_DIGITS:
            return spelled  # 三四十 is a range: "thirty or forty".
    total = 0
    digit = 0
    for character in spelled:
        if character in _CHINESE_PLACES:
            total += (digit or 1) * _CHINESE_PLACES[character]
            digit = 0
        else:
            digit = _CHINESE_DIGITS[character]
    last_place = _CHINESE_PLACES.get(spelled[-2:-1], 10) // 10  # 一百二 is 120, and 一百零二 is 102.
    return str(total + digit * last_place)
