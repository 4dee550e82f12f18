"""A quick look for markers, which most texts have few or none of."""

import re
from collections.abc import Iterable, Iterator

# `str.find` hops to the next place of one character far faster than `re` walks there, but each hop has a
# cost of its own. So a text gets one hop for this many characters, and `re` does the rest.
_CHARACTERS_A_HOP = 2000


class Markers:
    """It has one pattern for each first character, since `re` is many times faster with a fixed start."""

    def __init__(self, markers: Iterable[str]) -> None:
        ordered = sorted(markers, reverse=True)  # a marker comes before one that is only its start
        self._patterns = [
            (first, re.compile("|".join(re.escape(marker) for marker in ordered if marker[0] == first)))
            for first in sorted({marker[0] for marker in ordered})
        ]

    def found_in(self, text: str) -> Iterator[str]:
        """Those in the text, lazily and in no useful order."""
        for first, pattern in self._patterns:
            if first not in text:
                continue
            position = -1
            for _ in range(len(text) // _CHARACTERS_A_HOP):
                if (position := text.find(first, position + 1)) < 0:
                    break
                if match := pattern.match(text, position):
                    yield match[0]
            else:
                yield from pattern.findall(text, position + 1)
