"""Which replies of a group meet, and each one's chance against those that it did not meet."""

import random
from collections.abc import Mapping

Pair = tuple[int, int]

_SWEEPS = 100


def schedule(count: int, most_pairs: int) -> list[Pair]:
    """All pairs, or else as many as give each reply the same number of rivals, two at least.

    The replies stand in a circle, and each meets those at a few distances from it.
    """
    if count * (count - 1) // 2 <= most_pairs:
        return [(first, second) for first in range(count) for second in range(first + 1, count)]
    rivals = 2 * most_pairs // count
    distances = [1, *random.Random(count).sample(range(2, (count + 1) // 2), rivals // 2 - 1)]
    pairs = [(first, (first + distance) % count) for distance in distances for first in range(count)]
    across = range(count // 2 if rivals % 2 and count % 2 == 0 else 0)
    return pairs + [(first, first + count // 2) for first in across]


def all_chances(count: int, judged: Mapping[Pair, float]) -> list[list[float]]:
    """Each reply's chance of beating each, given that of the first over the second in some pairs.

    For the rest it follows from ratings whose gaps best fit the judged pairs. So weak rivals earn nothing.
    """
    leads: list[dict[int, float]] = [{} for _ in range(count)]
    for (first, second), chance in judged.items():
        leads[first][second], leads[second][first] = chance - 0.5, 0.5 - chance
    ratings = [0.0] * count
    for _ in range(_SWEEPS if len(judged) < count * (count - 1) // 2 else 0):
        for reply, own in enumerate(leads):
            ratings[reply] = sum(ratings[rival] + lead for rival, lead in own.items()) / max(len(own), 1)
    return [
        [min(max(0.5 + own.get(rival, rating - ratings[rival]), 0), 1) for rival in range(count)]
        for own, rating in zip(leads, ratings, strict=True)
    ]
