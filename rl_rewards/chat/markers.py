"""A quick look for markers, which most texts do not have."""

import re
from collections.abc import Iterable
from itertools import groupby


class Markers:
    """One pattern for each first character, since `re` is many times faster with a fixed start."""

    def __init__(self, markers: Iterable[str]) -> None:
        groups = groupby(sorted(markers, reverse=True), key=lambda marker: marker[0])
        self._patterns = [(first, re.compile("|".join(map(re.escape, group)))) for first, group in groups]

    def found_in(self, text: str) -> list[str]:
        found = []
        for first, pattern in self._patterns:
            if first in text:
                found += pattern.findall(text, text.index(first))
        return found
