"""Parses the words after a number: a unit of measure, or the name of the things that were counted."""

import re
from collections import Counter
from fractions import Fraction
from typing import NamedTuple

from rl_rewards.rewards.verifier.parse.notation import GREEK
from rl_rewards.rewards.verifier.parse.tree import Node, node, number
from rl_rewards.rewards.verifier.words import DENOMINATOR, FUNCTION, HAN, SCALES, STOP_WORDS

# Each entry is a unit's symbol followed by its other names. Plurals need not be listed.
_UNIT_NAMES = """
    m meter metre 米, cm centimeter centimetre 厘米, mm millimeter millimetre 毫米, um micrometer micron,
    km kilometer kilometre 千米 公里, nm nanometer, dm decimeter 分米, in inch inches, ft foot feet, yd yard,
    mi mile, acre, ha hectare, g gram 克, kg kilogram kilo 千克 公斤, mg milligram, ug microgram, lb pound £,
    oz ounce, ton tonne 吨, L l liter litre 升, mL ml milliliter millilitre 毫升, gal gallon, s sec second 秒,
    ms millisecond, us, ns, min minute 分钟, h hr hour 小时, day 天, week 周, month, yr year 年, N newton, kN,
    J joule, kJ, cal calorie, kcal, eV, keV, MeV, W watt, kW, MW, mW, kWh, V volt, mV, kV, A amp ampere, mA,
    ohm, Hz hertz, kHz, MHz, GHz, Pa pascal, kPa, MPa, atm, mol mole, M molar, K kelvin, C celsius centigrade,
    F fahrenheit, uF, rad radian, dollar usd $, cent ¢, euro eur €, yuan 元 ¥, KB, MB, GB, TB,
    ng, Rs, MBps, kB, Kb, kb, Mb, Gb, kbps, Mbps, Gbps, bpm, mpg,
    tsp, tbsp, qt, px, hp, lx, Nm, Ah, mAh, Wb, Bq, Gy, Sv,
    T tesla, mT, uT, mH, pF, nF, mC, uC, nC, uA, uV, kohm, Mohm, MJ, mJ, GW, Wh, GeV, TeV, erg, dyn dyne, dB,
    GPa, mmHg, psi, bar, torr, mmol, umol, mM, uM, uL, ppm, rpm, amu, pm, Å angstrom,
    AU, pc parsec, kpc, Mpc, ly
"""
_SYMBOLS = {name: names.split()[0] for names in _UNIT_NAMES.split(",") for name in names.split()}
# The relative sizes of everyday units that measure the same thing.
_SIZES: tuple[dict[str, int], ...] = (
    {"s": 1, "min": 60, "h": 3600, "day": 86_400, "week": 604_800},
    {"month": 1, "yr": 12},
    {"mm": 1, "cm": 10, "m": 1000, "km": 10**6},
    {"in": 1, "ft": 12, "yd": 36, "mi": 63_360},
    {"mg": 1, "g": 1000, "kg": 10**6},
    {"oz": 1, "lb": 16},
    {"mL": 1, "L": 1000},
    {"cent": 1, "dollar": 100},
)
_EXPANSIONS = {
    "mph": "mi/h",
    "kph": "km/h",
    "kmph": "km/h",
    "cc": "cm^3",
    "平方": "square ",
    "立方": "cubic ",
}
_POWERS = {"square": 2, "sq": 2, "cubic": 3, "cu": 3}
_IGNORED_WORDS = {"unit", "fl", "each", "total", "left", "long", "old", "th", "st", "nd", "rd", "个"}
# These words change the meaning of the number before them, so they cannot be dropped as a unit can.
_NOT_A_UNIT = re.compile(
    rf"{STOP_WORDS}|{GREEK}|(?:{FUNCTION}|pi)[xyz]?|abcd?|xyz|below|above|root|power"
    rf"|(?!quarters|halves){DENOMINATOR}|(?:{'|'.join(SCALES)})s?"
    r"|.*(?:[或不非到至万亿半]|以[上下]|分之).*"
)
_DESCRIPTION = re.compile(  # the "of rice" in "5 kg of rice"
    r"(?:\s(?:of|in|to|from|for|on|with|above|below)|(?<=[a-z])\s+than)\s+(?!zero)[A-Za-z]{3}[A-Za-z\s]*$"
)
_RATE = re.compile(r"[A-Za-z]{2,4}\s*/\s*(?:s|h|min|day|[dm]?L|kg|mol)")  # Gb/s, IU/mL
# Either "per", or a word with an optional exponent such as s^{-1}
_UNIT_PART = re.compile(rf"(/|\bper\b|每)|([A-Za-z]+|[{HAN}]+|[$€£¥¢Å])(?:\.?\s*\^\s*\{{?\s*(-?\d))?")


class Unit(NamedTuple):
    """The words after a number."""

    measure: frozenset[tuple[str, int]] = frozenset()  # known units with their powers, as in m/s^2
    nouns: frozenset[str] = frozenset()  # the stems of all other words, as in "red apples"

    def agrees_with(self, other: "Unit") -> bool:
        """Return whether both measure the same thing. "Apples" agrees with "red apples"."""
        return self.measure == other.measure and (self.nouns <= other.nouns or other.nouns <= self.nouns)

    def size_in(self, other: "Unit") -> Fraction | None:
        """Return the conversion factor between two different everyday units: 60 for hours in minutes."""
        if self.measure == other.measure:
            return None
        for sizes in _SIZES:
            by_measure = {frozenset({(symbol, 1)}): size for symbol, size in sizes.items()}
            if self.measure in by_measure and other.measure in by_measure:
                return Fraction(by_measure[self.measure], by_measure[other.measure])
        return None

    @property
    def factor(self) -> Node | None:
        """The number that the unit stands for, if any: 1/100 for percent, and pi/180 for degrees."""
        return _FACTORS.get(self.measure)


PERCENT = Unit(frozenset({("%", 1)}))
DEGREE = Unit(frozenset({("°", 1)}))
_FACTORS = {
    PERCENT.measure: node("/", number(1), number(100)),
    DEGREE.measure: node("/", node("pi"), number(180)),
}


def parse_unit(text: str, nouns_allowed: bool = True) -> Unit | None:
    """Return the unit, or None if the text is something else, such as variables or the rest of a sentence."""
    text = re.sub(r"\b(?:mph|km?ph|cc)\b|[平立]方", lambda name: _EXPANSIONS[name[0]], text)
    text = _DESCRIPTION.sub("", text)
    is_rate = bool(_RATE.fullmatch(text))
    powers: Counter[str] = Counter()
    nouns = set()
    sign = 1  # -1 after "per"
    power = 1  # 2 after "square"
    for per, word, exponent in _UNIT_PART.findall(text):
        lower = singular = word
        if len(word) > 2:  # A short symbol is read as written: mW is not MW, and ms is no plural.
            lower = word.lower()
            singular = lower.removesuffix("s")
        symbol = _SYMBOLS.get(word) or _SYMBOLS.get(lower) or _SYMBOLS.get(singular)
        if per:
            sign = -1
        elif lower in _POWERS:
            power = _POWERS[lower]
        elif symbol:
            powers[symbol] += sign * power * int(exponent or 1)
            power = 1
        elif singular in _IGNORED_WORDS:
            continue
        elif nouns_allowed and not _NOT_A_UNIT.fullmatch(word.lower()) and (is_rate or _is_noun(word)):
            nouns.add(re.sub("(?:ie|y|e)$", "", singular))  # "Berry" and "berries" get the same stem.
        else:
            return None
    return Unit(frozenset(powers.items()), frozenset(nouns))


def _is_noun(word: str) -> bool:
    """Tell a noun from a product of variables. A noun has three letters and a vowel, or is like "CDs"."""
    return not word.isascii() or bool(re.search("^(?=...).*(?:[aeiouyAEIOU]|[A-Z]s$)", word))
