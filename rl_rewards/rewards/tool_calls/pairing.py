"""Pairing expected calls with those made. `fits[i]` lists the calls that would do for expected call i."""

from collections.abc import Sequence


def in_any_order(fits: Sequence[Sequence[int]]) -> dict[int, int]:
    """A largest pairing, from each call made to an expected one, by augmenting paths."""
    pairs: dict[int, int] = {}

    def place(expected: int, tried: set[int]) -> bool:
        for call in sorted(fits[expected], key=pairs.__contains__):
            if call not in tried:
                tried.add(call)
                if call not in pairs or place(pairs[call], tried):
                    pairs[call] = expected
                    return True
        return False

    for expected in range(len(fits)):
        place(expected, set())
    return pairs


def in_order(fits: Sequence[Sequence[int]]) -> dict[int, int]:
    """A largest pairing in which both keep their order."""
    chains: list[dict[int, int]] = [{}]  # for each length, the pairing that ends on the earliest call
    for expected, calls in enumerate(fits):
        for length, chain in reversed(list(enumerate(chains))):
            last = next(reversed(chain), -1)
            if (call := next((call for call in calls if call > last), None)) is None:
                continue
            if length + 1 == len(chains):
                chains.append(chain | {call: expected})
            elif call < next(reversed(chains[length + 1])):
                chains[length + 1] = chain | {call: expected}
    return chains[-1]
