"""Formatting numbers and untrusted text for a terminal or a page."""

import re

from rl_rewards.errors import clip

Line = tuple[str, str | None]  # A line of terminal output, and its rich style.

# These are the control characters, lone surrogates, and the characters that reorder or hide nearby text.
_INVISIBLE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def visible(text: str) -> str:
    """Escape the characters that a terminal or a browser would act on, or could not encode."""
    return _INVISIBLE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str, limit: int) -> str:
    """Clip a text and join its lines."""
    return visible(" ".join(clip(text, limit).split()))


def quote_ending(completion: str) -> str:
    """Quote as much of a completion's end as fits on a line."""
    if len(completion) > 90:
        completion = "..." + completion[-87:]
    return repr(completion)


def percent(rate: float | None, precise: bool = False) -> str:
    """Format a rate. A rare event is never rounded to 0%, nor a near certainty to 100%."""
    if rate is None:
        return "–"
    if 0 < rate < 0.001:
        return "<0.1%"
    if 0.999 < rate < 1:
        return ">99.9%"
    if precise or 0 < rate < 0.1 or 0.99 < rate < 1:
        return f"{rate:.1%}"
    return f"{rate:.0%}"


def number(value: float | None) -> str:
    if value is None:
        return "–"
    if 100 <= abs(value) < 1e9:
        return f"{value:,.0f}"
    return f"{value + 0.0:.3g}"  # Adding 0.0 turns -0.0 into 0.0.


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
