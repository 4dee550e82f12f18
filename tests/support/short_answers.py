"""Made-up questions with aliases, and ordinary answers to them, on which ShortAnswer must equal its peers."""

import random

_FIRST = ("Marie", "New", "Lake", "Royal", "Johann", "Mount", "St.", "North", "Anne-Marie", "12", "1,200")
_MIDDLE = ("", "", "of", "of the", "van", "Grand", "Sebastian", "King's", "U.S.")
_LAST = ("Curie", "York", "Victoria", "Society", "Bach", "Everest", "O'Neill", "Sea", "1972", "miles")
_SPELLINGS = (str, str, str.lower, str.upper, "the {}".format, "{}.".format, '"{}"'.format, " {} ".format)


def questions(count, group_size, seed=0):
    """Yield (aliases, answer), with `group_size` answers to each of `count` questions."""
    rng = random.Random(seed)

    def name():
        return " ".join(filter(None, map(rng.choice, (_FIRST, _MIDDLE, _LAST))))

    for _ in range(count):
        aliases = [name() for _ in range(rng.choice((1, 1, 2, 3, 12)))]
        for _ in range(group_size):
            right = rng.choice(aliases)
            answer = rng.choice((right, right, right.split()[-1], f"young {right}", name(), name()))
            yield aliases, rng.choice(_SPELLINGS)(answer)
