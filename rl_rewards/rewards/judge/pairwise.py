"""Replies judged against each other, or against the reference, in both orders."""

import random
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, replace
from itertools import combinations, islice, pairwise
from statistics import fmean
from typing import Literal

from pydantic import PositiveInt

from rl_rewards.chat.messages import without_repeat
from rl_rewards.core.audit_plan import AuditPlan
from rl_rewards.core.groups import digest
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.core.settings import settings
from rl_rewards.core.traits import Traits
from rl_rewards.errors import UsageError
from rl_rewards.rewards.judge.judge_based import JudgeBasedReward, missing_verdict, tolerated_failures
from rl_rewards.rewards.judge.prompts import IS_REFERENCE, as_conversation, as_text
from rl_rewards.rewards.judge.refusals import REFUSED
from rl_rewards.rewards.judge.transcripts import is_empty_reply
from rl_rewards.runtime.loop import in_thread

Pair = tuple[int, int]  # These are the numbers of two distinct replies.

FLIPS = "flips"  # This part holds the share of a reply's pairs whose winner changes with the order.
# Unless max_calls is set, a group gets the larger of these two allowances.
DEFAULT_CALLS_PER_GROUP = 96
DEFAULT_CALLS_PER_REPLY = 6
MAX_AUDITED_PAIRS_PER_PROMPT = 8
_RATING_ITERATIONS = 100


@settings
class Pairwise(JudgeBasedReward):
    """Scores a reply by its mean chance of beating the other replies to the same prompt, in a judge's eyes.

    It is for tasks where "which is better?" is easier to answer than "how good is it?". Each pair is judged
    in both orders, so that neither position gains. Scores run from 0 to 1, and a group's mean is 0.5.

    Args:
        judge: A `Judge`, whose `rubric` says what to compare by. Its `template`, `labels` and `calibration`
            are not used. It may also be any reward that gives the chance that the first of the two samples
            in `sample.info["pair"]` wins.
        against: "group" needs a trainer or a server that can gather whole groups. "reference" compares each
            reply with its row's reference instead, and works everywhere. The reference may be a text or a
            conversation, and a row without one is skipped.
        template: Your own prompt. It has `{response_a}` and `{response_b}`, and asks for A or B. It may
            have `{question}`, `{conversation}`, `{reference}` and `{info.COLUMN}`.
        group_size: Split the samples of one prompt into groups of this size, in order.
        template_file: A file that holds the template.
        max_calls: The most questions to the judge for one group: by default 96, or 6 a reply if that is
            more. The pairs that do not fit are estimated from those that do.

    Example:
        >>> from rl_rewards import Judge, Pairwise, Sample
        >>> judge = Judge("Qwen/Qwen2.5-7B-Instruct", url="http://127.0.0.1:8000/v1", rubric="Be funny.")
        >>> reward = Pairwise(judge)
        >>> group = [Sample("Name my cat.", name) for name in ("Cat", "Chairman Meow", "Tom")]
        >>> scores = reward.score(group)  # doctest: +SKIP
    """

    against: Literal["group", "reference"] = "group"
    template: str | None = None
    group_size: PositiveInt | None = None
    _: KW_ONLY
    max_calls: PositiveInt | None = None

    def __post_init__(self) -> None:
        if self.against == "reference" and (self.group_size or self.max_calls):
            raise UsageError('Pairwise: group_size and max_calls are for against="group"')
        self._max_pairs(self.group_size or 2)  # This refuses a max_calls that is too low.
        self._set_task("pair", self.template)

    @property
    def scope(self) -> str:
        return "group" if self.against == "group" else "sample"

    @property
    def traits(self) -> Traits:
        return replace(
            self._task_traits,
            needs_reference=self._task_traits.needs_reference or self.against == "reference",
            parts=[FLIPS],
            group_size=self.group_size,
            audit=self._audit_plan,
        )

    async def evaluate(self, samples: Sequence[Sample]) -> list[Score]:
        if self.against == "group":
            return await self._score_within_group(samples)
        return await self._score_against_reference(samples)

    async def _score_against_reference(self, samples: Sequence[Sample]) -> list[Score]:
        references = await in_thread(lambda: [_reference_as_reply(sample) for sample in samples])
        pairs = [(sample, reply) for sample, reply in zip(samples, references, strict=True) if reply]
        comparisons = iter(await self._compare(pairs))
        return [
            next(comparisons) if reply else Score(None, "skipped", "no reference") for reply in references
        ]

    async def _score_within_group(self, samples: Sequence[Sample]) -> list[Score]:
        max_pairs = self._max_pairs(len(samples))
        if self._task_traits.needs_reference and not as_text(samples[0].reference).strip():
            return [Score(None, "skipped", "no reference")] * len(samples)

        keys = await in_thread(lambda: [_reply_key(sample) for sample in samples])
        sample_by_key = dict(zip(keys, samples, strict=True))
        # The replies are numbered by their hashes, so the pairs do not depend on the order of the group.
        distinct_keys = sorted({key for key in keys if key is not None})
        replies = [sample_by_key[key] for key in distinct_keys]
        pairs = choose_pairs(len(replies), max_pairs)
        comparisons = await self._compare([(replies[first], replies[second]) for first, second in pairs])
        return await in_thread(_win_rates, keys, distinct_keys, dict(zip(pairs, comparisons, strict=True)))

    async def _compare(self, pairs: Sequence[tuple[Sample, Sample]]) -> list[Score]:
        """Return the chance that each pair's first reply beats its second, as the mean over both orders."""

        def questions() -> list[Sample]:
            in_both_orders = []
            for first, second in pairs:
                in_both_orders.append(self._task.attach_to(first, pair=(first, second)))
                in_both_orders.append(self._task.attach_to(first, pair=(second, first)))
            return in_both_orders

        answers = await self._ask_judge(await in_thread(questions))
        return await in_thread(lambda: list(map(_mean_of_both_orders, answers[::2], answers[1::2])))

    def _max_pairs(self, group_size: int) -> int:
        """Return how many pairs a group may have judged. Raise if that gives a reply too few rivals."""
        max_calls = self.max_calls or max(DEFAULT_CALLS_PER_GROUP, DEFAULT_CALLS_PER_REPLY * group_size)
        min_calls = group_size * min(group_size - 1, 2)
        if max_calls < min_calls:
            raise UsageError(
                f"Pairwise: a group of {group_size} needs max_calls of {min_calls} or more, not {max_calls}"
            )
        return max_calls // 2

    def _audit_plan(self, sample: Sample) -> AuditPlan:
        return AuditPlan(
            reference_is_answer=True, relative=self.against == "group", measure=self._audit_flips
        )

    async def _audit_flips(self, groups: Sequence[Sequence[Sample]]) -> list[str]:
        """Return the audit's note on how often the winner changes with the order."""
        pairs: list[tuple[Sample, Sample]] = []
        for replies in groups:
            pairs += islice(pairwise(replies), MAX_AUDITED_PAIRS_PER_PROMPT)
        flips = _flips_in(await self._compare(pairs))
        if not flips:
            return []
        return [
            f"The verdict of '{self.__name__}' flips with the order in {sum(flips):,.0f} of {len(flips):,} "
            f"pairs ({fmean(flips):.0%}). Both orders are judged, so no position gains, but such a pair "
            "teaches little."
        ]


def _reply_key(sample: Sample) -> str | None:
    """Return a text that is equal for equal replies, or None for an empty reply."""
    return None if is_empty_reply(sample) else digest(sample.completion)


def _reference_as_reply(sample: Sample) -> Sample | None:
    """Return a sample whose completion is the reference, or None if there is no reference."""
    text = as_text(sample.reference)
    if not text.strip():
        return None
    messages = as_conversation(sample.reference)
    reply = without_repeat(sample.prompt, messages) if messages else text
    # It gets no prompt, because a prompt that opens the policy's thinking does not open the reference's.
    return Sample("", reply, info={IS_REFERENCE: True}, prefill="")


def _mean_of_both_orders(forward: Score, backward: Score) -> Score:
    """Return one comparison from its two answers, each of which is the chance that the first shown wins."""
    if forward.value is None or backward.value is None:
        missing = missing_verdict([forward, backward])
        assert missing is not None
        return missing
    when_first = forward.value
    when_second = 1 - backward.value
    parts = tolerated_failures(forward) | tolerated_failures(backward)
    is_tie = when_first == when_second == 0.5
    if not is_tie:
        winner_flips = (when_first - 0.5) * (when_second - 0.5) < 0
        parts[FLIPS] = Score(winner_flips)
    reason = f"wins with P = {when_first:.3g} when first, and {when_second:.3g} when second"
    reason += _refusal_note([forward, backward])
    return Score((when_first + when_second) / 2, "ok", reason, parts)


def _win_rates(
    keys: Sequence[str | None], distinct_keys: Sequence[str], comparisons: Mapping[Pair, Score]
) -> list[Score]:
    """Return each sample's mean chance of beating the others.

    `keys` has each sample's reply, or None for an empty one. The pairs index `distinct_keys`.
    """
    rivals = len(keys) - 1
    if not rivals:
        return [Score(0.5, "ok", "it has no rival")]
    copies = Counter(keys)
    empty_replies = copies[None]
    # An empty reply ties with the other empty ones, and loses to the rest.
    scores: dict[str | None, Score] = {
        None: Score((empty_replies - 1) / 2 / rivals, "ok", "the response is empty")
    }

    judged = {pair: score.value for pair, score in comparisons.items() if score.value is not None}
    chances = win_chances(len(distinct_keys), judged)
    for reply, key in enumerate(distinct_keys):
        own_comparisons = [score for pair, score in comparisons.items() if reply in pair]
        missing = missing_verdict(own_comparisons)
        if missing:
            scores[key] = missing
            continue
        wins = sum(
            chance * copies[rival] for chance, rival in zip(chances[reply], distinct_keys, strict=True)
        )
        wins -= 0.5  # The sum includes a tie of the sample with itself.
        wins += empty_replies
        parts: dict[str, Score] = {}
        for comparison in own_comparisons:
            parts.update(tolerated_failures(comparison))
        flips = _flips_in(own_comparisons)
        if flips:
            parts[FLIPS] = Score(fmean(flips))
        reason = f"wins {wins:.3g} of {rivals}; judged against {len(own_comparisons)}"
        # A reply that lost no refused pair was only the rival of the one to blame.
        not_won = [
            score
            for (first, second), score in comparisons.items()
            if (reply == first and score.value != 1) or (reply == second and score.value != 0)
        ]
        scores[key] = Score(wins / rivals, "ok", reason + _refusal_note(not_won), parts)
    return [scores[key] for key in keys]


def _refusal_note(answers: Iterable[Score]) -> str:
    """Return the first refusal among these answers, to end a reason with, or ""."""
    for answer in answers:
        _, refused, cause = answer.reason.partition(REFUSED)
        if refused:
            return f"; {refused}{cause}"
    return ""


def _flips_in(comparisons: Iterable[Score]) -> list[float]:
    """Return 1 for each comparison whose winner flipped, and 0 for each whose winner did not."""
    return [comparison.parts[FLIPS].value or 0 for comparison in comparisons if FLIPS in comparison.parts]


def choose_pairs(count: int, max_pairs: int) -> list[Pair]:
    """Return all pairs of `count` replies, or else as many as give each reply the same number of rivals.

    The replies stand in a circle, and each meets those at a few distances from it, its neighbours at least.
    """
    if count * (count - 1) // 2 <= max_pairs:
        return list(combinations(range(count), 2))
    rivals = 2 * max_pairs // count
    # Each distance gives a reply two rivals, one on either side.
    further_distances = random.Random(count).sample(range(2, (count + 1) // 2), rivals // 2 - 1)
    pairs = []
    for distance in [1, *further_distances]:
        pairs += [(first, (first + distance) % count) for first in range(count)]
    if rivals % 2 == 1 and count % 2 == 0:  # The reply straight across the circle is one more rival.
        pairs += [(first, first + count // 2) for first in range(count // 2)]
    return pairs


def win_chances(count: int, judged: Mapping[Pair, float]) -> list[list[float]]:
    """Return each reply's chance of beating each, given that of the first over the second in some pairs.

    The other pairs follow from ratings whose gaps best fit the judged pairs, so weak rivals earn nothing.
    """
    margins: list[dict[int, float]] = [{} for _ in range(count)]  # A margin is a chance minus 0.5.
    for (first, second), chance in judged.items():
        margins[first][second] = chance - 0.5
        margins[second][first] = 0.5 - chance

    ratings = [0.0] * count
    if len(judged) < count * (count - 1) // 2:
        for _ in range(_RATING_ITERATIONS):  # This is a least-squares fit, by Gauss-Seidel iteration.
            for reply, own_margins in enumerate(margins):
                estimates = [ratings[rival] + margin for rival, margin in own_margins.items()]
                ratings[reply] = sum(estimates) / max(len(estimates), 1)

    chances = []
    for reply in range(count):
        row = []
        for rival in range(count):
            margin = margins[reply].get(rival, ratings[reply] - ratings[rival])
            row.append(min(max(0.5 + margin, 0), 1))
        chances.append(row)
    return chances
