"""What follows a number: a unit of measure, or the things that were counted."""

import re
from collections import Counter
from typing import NamedTuple

from rl_rewards.rules.verifier.parse.tree import Node, node, number
from rl_rewards.rules.verifier.words import FUNCTION, GRAMMAR, HAN, PART, SCALES

# Each unit's symbol, then its other names. Plurals are understood.
_TABLE = """
    m meter metre 米, cm centimeter centimetre 厘米, mm millimeter millimetre 毫米, um micrometer micron,
    km kilometer kilometre 千米 公里, nm nanometer, dm decimeter 分米, in inch inches, ft foot feet, yd yard,
    mi mile, acre, ha hectare, g gram 克, kg kilogram kilo 千克 公斤, mg milligram, ug microgram, lb pound £,
    oz ounce, ton tonne 吨, L l liter litre 升, mL ml milliliter millilitre 毫升, gal gallon, s sec second 秒,
    ms millisecond, us, ns, min minute 分钟, h hr hour 小时, day 天, week 周, month, yr year 年, N newton, kN,
    J joule, kJ, cal calorie, kcal, eV, keV, MeV, W watt, kW, MW, mW, kWh, V volt, mV, kV, A amp ampere, mA,
    ohm, Hz hertz, kHz, MHz, GHz, Pa pascal, kPa, MPa, atm, mol mole, M molar, K kelvin, C celsius centigrade,
    F fahrenheit, uF, rad radian, dollar usd $, cent ¢, euro eur €, yuan 元 ¥, KB, MB, GB,
    T tesla, mT, uT, mH, pF, nF, mC, uC, nC, uA, uV, kohm, Mohm, MJ, mJ, GW, Wh, GeV, TeV, erg, dyn dyne, dB,
    GPa, mmHg, psi, bar, torr, mmol, umol, mM, uM, uL, ppm, rpm, amu, pm, Å angstrom,
    AU, pc parsec, kpc, Mpc, ly
"""
_SYMBOLS = {name: names.split()[0] for names in _TABLE.split(",") for name in names.split()}
_COMPOUNDS = {"mph": "mi/h", "kph": "km/h", "kmph": "km/h", "cc": "cm^3", "平方": "square ", "立方": "cubic "}
_POWERS = {"square": 2, "sq": 2, "cubic": 3, "cu": 3}
_FILLER = {"unit", "each", "total", "left", "long", "old", "th", "st", "nd", "rd", "个"}
# After a number, these change what it means.
_NO_UNIT = re.compile(
    rf"(?:{GRAMMAR}|{PART}|(?:{FUNCTION}|pi)[xyz]?|{'|'.join(SCALES)}|abcd?|xyz|below|above|root|power)s?"
    r"|.*(?:[或不非到至万亿半]|以[上下]|分之).*"
)
_PIECE = re.compile(rf"(/|\bper\b|每)|([A-Za-z]+|[{HAN}]+|[$€£¥¢Å])(?:\.?\s*\^\s*\{{?\s*(-?\d))?")


class Unit(NamedTuple):
    """Known units with their powers, as in m/s^2, and any other words, as in "red apples"."""

    measure: frozenset[tuple[str, int]] = frozenset()
    nouns: frozenset[str] = frozenset()

    def agrees_with(self, other: "Unit") -> bool:
        return self.measure == other.measure and (self.nouns <= other.nouns or other.nouns <= self.nouns)

    @property
    def factor(self) -> Node | None:
        """The number that it also stands for: 35% is 0.35, and 30° is pi/6."""
        return _FACTORS.get(self.measure)


PERCENT, DEGREE = Unit(frozenset({("%", 1)})), Unit(frozenset({("°", 1)}))
_FACTORS = {
    PERCENT.measure: node("/", number(1), number(100)),
    DEGREE.measure: node("/", node("pi"), number(180)),
}


def read_unit(text: str, nouns_allowed: bool = True) -> Unit | None:
    """None if the text is something else, such as variables or the rest of a sentence."""
    text = re.sub(r"\b(?:mph|km?ph|cc)\b|[平立]方", lambda name: _COMPOUNDS[name[0]], text)
    text = re.sub(r"\s(?:of|in|to)\s+[a-z]{3}[a-z\s]*$", "", text)  # 5 kg of rice
    powers: Counter[str] = Counter()
    nouns, sign, power = set(), 1, 1
    for per, word, exponent in _PIECE.findall(text):
        lower = word.lower() if len(word) > 2 else word  # but mW is not MW
        singular = lower.removesuffix("s") if len(word) > 2 else word
        if per:
            sign = -1
        elif lower in _POWERS:
            power = _POWERS[lower]
        elif symbol := _SYMBOLS.get(word) or _SYMBOLS.get(lower) or _SYMBOLS.get(singular):
            powers[symbol] += sign * power * int(exponent or 1)
            power = 1
        elif singular in _FILLER:
            continue
        elif not nouns_allowed or _NO_UNIT.fullmatch(word.lower()) or not _is_noun(word):
            return None
        else:
            nouns.add(re.sub("(?:ie|y|e)$", "", singular))
    return Unit(frozenset(powers.items()), frozenset(nouns))


def _is_noun(word: str) -> bool:
    return not word.isascii() or (len(word) > 2 and bool(re.search("[aeiouyAEIOU]|[A-Z]s$", word)))
