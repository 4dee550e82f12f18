"""Making untrusted text fit to show."""

import re

# Controls, lone surrogates, and the characters that reorder or hide the text around them.
_INVISIBLE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def visible(text: str) -> str:
    """With escapes in place of what a terminal or a browser would act on, or could not encode."""
    return _INVISIBLE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def clip(text: str, limit: int) -> str:
    """The start and the end of a long text: an answer is usually at the end."""
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]} [... {len(text) - 2 * half:,} more characters ...] {text[-half:]}"


def percent(rate: float | None, precise: bool = False) -> str:
    """Never rounds a rare event to 0%, or a near certainty to 100%."""
    if rate is None:
        return "–"
    if 0 < rate < 0.001 or 0.999 < rate < 1:
        return "<0.1%" if rate < 0.5 else ">99.9%"
    return f"{rate:.1%}" if precise or 0 < rate < 0.1 or 0.99 < rate < 1 else f"{rate:.0%}"


def number(value: float | None) -> str:
    if value is None:
        return "–"
    return f"{value:,.0f}" if 100 <= abs(value) < 1e9 else f"{value + 0.0:.3g}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
