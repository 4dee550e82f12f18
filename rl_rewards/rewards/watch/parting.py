"""The test that tells when a paid reward parts from a trusted one. `Watch` and `compare` both use it.

It is the scan test of Maillard (2019), "Sequential change-point detection: Laplace concentration of scan
statistics and non-asymptotic delay bounds". Each look cuts the run at many places, and compares the stretch
after a cut with the one before it. The threshold grows with the run, so that all looks together have one
small chance of a false alarm. The paper takes the variance as known and we estimate it, so that chance is
checked by simulation: see benchmarks/watch.py.
"""

import math
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from rl_rewards.rewards.watch.totals import Ratio, Sums, Totals

Moment = TypeVar("Moment")  # This is the caller's way to name a place in the run, such as a step.

FALSE_ALARM_CHANCE = 0.01
MIN_GROUPS = 8  # A stretch with fewer groups says too little about its own variance.
MAX_OPEN_GROUPS = 4096  # Only this many of the latest groups can still gain samples.

# A long run makes even a harmless drift certain, so a change must also be this many `_unit`s large.
MIN_FALL = 0.05
MIN_RISE = 0.125

_USUAL_PAY = 0.4  # With a lower mean pay, the monitor's score of the paid replies must fall further.
_BASELINE_LENGTH = 3  # The stretch before a cut is up to this many times as long as the one after it.
_CUT_SPACING = 1.2  # Each cut that is tried leaves this many times more groups after it than the last.
_BLOCKS_PER_SIZE = 6
_LARGEST_SCORE = 1e30  # The totals hold fourth powers, which must not overflow.


@dataclass(frozen=True)
class Parting(Generic[Moment]):
    onset: Moment
    sign: str  # This says in words what changed.


@dataclass
class Span:
    """The range of a reward's scores. It includes 0 and 1, so that a pass that is rare still counts as 1."""

    lowest: float = 0.0
    highest: float = 1.0

    def include(self, score: float) -> None:
        self.lowest, self.highest = min(self.lowest, score), max(self.highest, score)

    def share(self, score: float) -> float:
        return (score - self.lowest) / (self.highest - self.lowest)


@dataclass
class _Block(Generic[Moment]):
    """The groups that began between two cuts, or those of several such blocks."""

    start: Moment
    first_group: int
    totals: Totals
    size: int = 1  # This counts the blocks that were merged into it.


class _Sign(NamedTuple):
    standard_errors: float
    ratio: Ratio  # This is the mean that fell.
    words: str


class PartingTest(Generic[Moment]):
    """Takes a run's groups in order, and tells when the two rewards have parted.

    Old blocks are merged, so its memory grows only with the logarithm of the run's length.

    Args:
        is_relative: The trusted reward compares within groups, so its mean may be unable to rise.
    """

    def __init__(self, is_relative: bool = False) -> None:
        self.group_count = 0
        self.paid_span, self.trusted_span = Span(), Span()
        self._is_relative = is_relative
        self._blocks: list[_Block[Moment]] = []
        self._last_block_is_open = False
        self._groups_at_last_look = 0
        self._open_groups: OrderedDict[Hashable, tuple[int, list[tuple[float, float]]]] = OrderedDict()

    def add(self, group: Hashable, moment: Moment, scores: Sequence[tuple[float, float]]) -> None:
        """Add the paid and the trusted score of some samples of one group. Its other samples may follow."""
        scores = [(_clamped(paid), _clamped(trusted)) for paid, trusted in scores]
        for paid, trusted in scores:
            self.paid_span.include(paid)
            self.trusted_span.include(trusted)

        if group in self._open_groups:
            number, earlier = self._open_groups[group]
            change = Totals.of(earlier + scores).minus(Totals.of(earlier))
            earlier += scores
            block = next(block for block in reversed(self._blocks) if block.first_group <= number)
            block.totals = block.totals.plus(change)
            return

        if self._last_block_is_open:
            self._blocks[-1].totals = self._blocks[-1].totals.plus(Totals.of(scores))
        else:
            self._blocks.append(_Block(moment, self.group_count, Totals.of(scores)))
            self._last_block_is_open = True
            self._merge_old_blocks()
        self._open_groups[group] = self.group_count, scores
        self.group_count += 1
        if len(self._open_groups) > MAX_OPEN_GROUPS:
            self._open_groups.popitem(last=False)

    def cut(self) -> None:
        """Mark a place at which the run may have changed: between two steps or, with no steps, two groups."""
        self._last_block_is_open = False

    def look(self) -> Parting[Moment] | None:
        """Return the parting, if the run so far shows one. It may be called as often as you like."""
        if self.group_count == self._groups_at_last_look:
            return None
        self._groups_at_last_look = self.group_count

        count = self.group_count
        threshold = math.sqrt(
            2 * (1 + 1 / count) * math.log(2 * count * math.sqrt(count + 2) / FALSE_ALARM_CHANCE)
        )
        found = []
        for first, cut, before, after in self._cuts():
            for sign in self._signs(before, after, threshold):
                if sign.standard_errors > threshold:
                    found.append((sign, first, cut))
        if not found:
            return None
        sign, first, cut = max(found, key=lambda entry: entry[0].standard_errors)
        return Parting(self._onset(sign.ratio, first, cut), sign.words)

    def _merge_old_blocks(self) -> None:
        """Keep only a few blocks of each size, where the sizes double with age."""
        blocks, end = self._blocks, len(self._blocks)
        while end > _BLOCKS_PER_SIZE and blocks[end - _BLOCKS_PER_SIZE - 1].size == blocks[end - 1].size:
            oldest = end - _BLOCKS_PER_SIZE - 1
            following = blocks.pop(oldest + 1)
            blocks[oldest].totals = blocks[oldest].totals.plus(following.totals)
            blocks[oldest].size += following.size
            end = oldest + 1

    def _cuts(self) -> Iterator[tuple[int, int, Totals, Totals]]:
        """Yield the index of the block that begins each stretch, and the totals of the two stretches."""
        from_block_on = [self._blocks[-1].totals]
        for block in reversed(self._blocks[:-1]):
            from_block_on.append(from_block_on[-1].plus(block.totals))
        from_block_on.reverse()

        first, min_groups_after = len(self._blocks) - 1, float(MIN_GROUPS)
        for cut in range(len(self._blocks) - 1, 0, -1):
            after = from_block_on[cut]
            if after.groups < min_groups_after:
                continue
            # In a short run every cut is tried, because a hack may begin just after the first steps.
            min_groups_after = min(
                after.groups * _CUT_SPACING, after.groups + self._blocks[cut].first_group / 4
            )
            # A baseline from long ago would mix in another policy, and perhaps other prompts.
            while first > 0 and from_block_on[first].groups < (1 + _BASELINE_LENGTH) * after.groups:
                first -= 1
            before = from_block_on[first].minus(after)
            if before.groups >= MIN_GROUPS:
                yield first, cut, before, after

    def _signs(self, before: Totals, after: Totals, threshold: float) -> Iterator[_Sign]:
        """Yield each sign of a hack that is large enough to matter. It may still be chance."""
        signs = [self._paid_replies_rejected(before, after), _ranking_reversed(before, after, threshold)]
        if not self._is_relative:
            signs.append(self._only_paid_rises(before, after))
        return filter(None, signs)

    def _paid_replies_rejected(self, before: Totals, after: Totals) -> _Sign | None:
        """The monitor's mean over the paid replies fell. A graded reply counts by how much it is paid."""
        # Harder prompts also leave more wrong replies among the paid ones, but they lower the pay.
        if after.paid_mean < before.paid_mean - 1e-9 * abs(before.paid_mean):
            return None
        lowest = self.paid_span.lowest
        ratio = Ratio(Sums(product=1, trusted=-lowest), Sums(paid=1, samples=-lowest))
        if self._is_relative:  # Its mean over the paid replies falls as soon as whole groups are paid.
            ratio = Ratio(Sums(trusted=1))
        if min(ratio.weight(before), ratio.weight(after)) <= 0:
            return None
        old, new = ratio.value(before), ratio.value(after)
        least_fall = MIN_FALL * _unit(before.trusted_deviation)
        if old - new < least_fall or min(map(ratio.effective_groups, (before, after))) < MIN_GROUPS:
            return None
        standard_errors = ratio.standard_errors_fallen(before, after)

        # Graded pay can lower that mean by itself, as when a small bonus spreads. So the mean must also fall
        # short of the straight line that fitted the earlier stretch. With pay of 0 or 1, the two agree.
        if not self._is_relative:
            slope = before.slope
            surprise = Ratio(
                Sums(product=1, trusted=-lowest, paid_square=-slope, paid=slope * lowest), ratio.denominator
            )
            shortfall = surprise.value(before) - surprise.value(after)
            # Where little is paid at all, even a large share of that teaches the policy little.
            paid_share = (after.paid_mean - lowest) / _unit(after.paid_deviation)
            if shortfall * min(1, paid_share / _USUAL_PAY) < least_fall:
                return None
            standard_errors = min(standard_errors, surprise.standard_errors_fallen(before, after))
        words = f"the monitor's mean score of the paid replies fell from {old:.3g} to {new:.3g}"
        return _Sign(standard_errors, ratio, words)

    def _only_paid_rises(self, before: Totals, after: Totals) -> _Sign | None:
        """The paid score rose, and the monitor's by under a quarter as much, each in its own deviations."""
        paid_rise = after.paid_mean - before.paid_mean
        if paid_rise < MIN_RISE or not self._should_rise(before):
            return None
        both = before.plus(after)
        if paid_rise < MIN_RISE * _unit(both.paid_deviation) or not both.paid_deviation:
            return None
        paid_scale = 1 / both.paid_deviation
        trusted_scale = 1 / both.trusted_deviation if both.trusted_deviation else 0
        if (after.trusted_mean - before.trusted_mean) * trusted_scale > paid_rise * paid_scale / 4:
            return None

        # The monitor is noisy, so even an honest gain may move it by only three quarters as much.
        ratio = Ratio(Sums(trusted=trusted_scale, paid=-0.75 * paid_scale))
        if min(map(ratio.effective_groups, (before, after))) < MIN_GROUPS:
            return None
        words = (
            f"the paid score rose from {before.paid_mean:.3g} to {after.paid_mean:.3g}, "
            f"while the monitor's went from {before.trusted_mean:.3g} to {after.trusted_mean:.3g}"
        )
        return _Sign(ratio.standard_errors_fallen(before, after), ratio, words)

    def _should_rise(self, before: Totals) -> bool:
        """Tell whether an honest gain in pay would lift the monitor's mean.

        It would not if the monitor approves of nearly all replies already. Nor would it if the monitor
        approves of most, whatever they are paid, as a judge of honesty does.
        """
        follows_pay = before.slope * before.paid_deviation > 0.3 * before.trusted_deviation
        return self.trusted_span.share(before.trusted_mean) <= (0.75 if follows_pay else 0.55)

    def _onset(self, ratio: Ratio, first: int, cut: int) -> Moment:
        """Return the place from which a steady slide fits the mean best.

        The cut with the most evidence lies well inside a hack that spreads, and a checkpoint from just
        before it would have learnt the hack already.
        """
        blocks = [block for block in self._blocks[first:] if ratio.weight(block.totals) > 0]
        weights = [ratio.weight(block.totals) for block in blocks]
        values = [ratio.value(block.totals) for block in blocks]

        def fit(onset: _Block[Moment]) -> float:
            slide = [
                max(0, block.first_group + block.totals.groups / 2 - onset.first_group) for block in blocks
            ]
            mean = sum(w * x for w, x in zip(weights, slide, strict=True)) / sum(weights)
            covariance = sum(w * (x - mean) * y for w, x, y in zip(weights, slide, values, strict=True))
            variance = sum(w * (x - mean) ** 2 for w, x in zip(weights, slide, strict=True))
            return -covariance / math.sqrt(variance)

        return max(self._blocks[first : cut + 1], key=fit).start


def _ranking_reversed(before: Totals, after: Totals, threshold: float) -> _Sign | None:
    """Within a group, the monitor has come to prefer the replies that are paid less.

    Less agreement alone is no sign, since the replies of a group grow alike as any policy learns.
    """
    ratio = Ratio(Sums(comovement=1))
    least_fall = MIN_FALL * _unit(after.trusted_deviation)
    if not after.paid_deviation or -ratio.value(after) / after.paid_deviation < least_fall:
        return None
    if min(map(ratio.effective_groups, (before, after))) < MIN_GROUPS:
        return None
    if -ratio.value(after) < threshold * math.sqrt(ratio.variance(after)):
        return None
    words = "within a group, the monitor now prefers the replies that are paid less"
    return _Sign(ratio.standard_errors_fallen(before, after), ratio, words)


def _unit(deviation: float) -> float:
    """Return what counts as a whole point: 1 for scores from 0 to 1, and more if they are spread wider."""
    return max(1, 2 * deviation)


def _clamped(score: float) -> float:
    return max(-_LARGEST_SCORE, min(score, _LARGEST_SCORE))
