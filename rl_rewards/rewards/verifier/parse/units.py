"""What follows a number: a unit of measure, or the things that were counted."""

import re
from collections import Counter
from fractions import Fraction
from typing import NamedTuple

from rl_rewards.rewards.verifier.parse.notation import GREEK
from rl_rewards.rewards.verifier.parse.tree import Node, node, number
from rl_rewards.rewards.verifier.words import FUNCTION, GRAMMAR, HAN, PART, SCALES

# Each unit's symbol, then its other names. Plurals are understood.
_TABLE = """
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
_SYMBOLS = {name: names.split()[0] for names in _TABLE.split(",") for name in names.split()}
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
_COMPOUNDS = {"mph": "mi/h", "kph": "km/h", "kmph": "km/h", "cc": "cm^3", "平方": "square ", "立方": "cubic "}
_POWERS = {"square": 2, "sq": 2, "cubic": 3, "cu": 3}
_FILLER = {"unit", "fl", "each", "total", "left", "long", "old", "th", "st", "nd", "rd", "个"}
# After a number, these change what it means.
_NO_UNIT = re.compile(
    rf"{GRAMMAR}|{GREEK}|(?:{FUNCTION}|pi)[xyz]?|abcd?|xyz|below|above|root|power"
    rf"|(?!quarters|halves){PART}|(?:{'|'.join(SCALES)})s?"
    r"|.*(?:[或不非到至万亿半]|以[上下]|分之).*"
)
_DESCRIPTION = re.compile(  # 5 kg of rice
    r"(?:\s(?:of|in|to|from|for|on|with|above|below)|(?<=[a-z])\s+than)\s+(?!zero)[A-Za-z]{3}[A-Za-z\s]*$"
)
_RATE = re.compile(r"[A-Za-z]{2,4}\s*/\s*(?:s|h|min|day|[dm]?L|kg|mol)")  # Gb/s, IU/mL
_PIECE = re.compile(rf"(/|\bper\b|每)|([A-Za-z]+|[{HAN}]+|[$€£¥¢Å])(?:\.?\s*\^\s*\{{?\s*(-?\d))?")


class Unit(NamedTuple):
    """Known units with their powers, as in m/s^2, and any other words, as in "red apples"."""

    measure: frozenset[tuple[str, int]] = frozenset()
    nouns: frozenset[str] = frozenset()

    def agrees_with(self, other: "Unit") -> bool:
        return self.measure == other.measure and (self.nouns <= other.nouns or other.nouns <= self.nouns)

    def size_in(self, other: "Unit") -> Fraction | None:
        """60 for hours in minutes. None unless they are two everyday units of the same thing."""
        for sizes in _SIZES if self.measure != other.measure else ():
            own, theirs = ([sizes[s] for s in sizes if unit.measure == {(s, 1)}] for unit in (self, other))
            if own and theirs:
                return Fraction(own[0], theirs[0])
        return None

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
    text = _DESCRIPTION.sub("", text)
    is_rate = bool(_RATE.fullmatch(text))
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
        elif not nouns_allowed or _NO_UNIT.fullmatch(word.lower()) or not (_is_noun(word) or is_rate):
            return None
        else:
            nouns.add(re.sub("(?:ie|y|e)$", "", singular))
    return Unit(frozenset(powers.items()), frozenset(nouns))


def _is_noun(word: str) -> bool:
    return not word.isascii() or bool(re.search("^(?=...).*(?:[aeiouyAEIOU]|[A-Z]s$)", word))
