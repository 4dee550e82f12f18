"""Which of a reply's candidates it stands by."""

import re
from typing import NamedTuple

from rl_rewards.rewards.verifier.compare.answers import is_one_value
from rl_rewards.rewards.verifier.extract import stance
from rl_rewards.rewards.verifier.extract.extractors import CUT_OFF, EXTRACTORS, RANKS, Rank
from rl_rewards.rewards.verifier.extract.prose import Mark, Reply, lead_up, sentence_end, values_in
from rl_rewards.rewards.verifier.extract.statement import CIRCUMSTANCE, is_presented
from rl_rewards.rewards.verifier.extract.vetoes import veto_on

_MENTION = re.compile(r"\b(?:in|within|inside|use)\W*$")  # I put it in \boxed{}


class Answer(NamedTuple):
    values: list[str]  # several if they stand side by side; a hedge is one, "5 or 7"
    source: str


class NoAnswer(Exception):
    """The reply gives none. The message says why."""


def final_answer(reply: Reply, strict: bool = False) -> Answer:
    standing = _standing(reply, strict)
    final = [standing.pop()]
    while standing and stance.side_by_side(reply.text, standing[-1], final[0]):
        final.insert(0, standing.pop())
    values = list({value: None for part in final for value in _contents(reply, part, len(final))})
    rivals = stance.rivals(reply, final[0], final[-1])
    return Answer([" or ".join(values + rivals)] if rivals else values, final[-1].source)


def _standing(reply: Reply, strict: bool) -> list[Mark]:
    """The candidates that are put forward as the answer, in order."""
    text, start, why = reply.text, 0, "no marked answer" if strict else "no final answer"
    standing: list[Mark] = []
    vetoed: list[Mark] = []
    for extractor in EXTRACTORS:
        rank = extractor.rank
        if _is_settled(reply, standing[-1], rank) if standing else strict and rank is Rank.UNMARKED:
            break
        for found in extractor.find(reply, start):
            if veto := veto_on(text, found):
                why, vetoed = f"the answer is {veto}", [*vetoed, found]
                if veto == "withdrawn" and (not standing or RANKS[found.source] <= Rank.NAMED):
                    standing, start = [], found.end
            elif found.answer in ("", CUT_OFF) and _MENTION.search(lead_up(text, found.start)):
                continue
            elif not standing or _follows(reply, standing[-1], found):
                standing = [other for other in standing if other.answer] + [found]
                start = found.start if _is_prose(reply, found) else found.end
    last = standing[-1] if standing else None
    if not last or any(other.start >= last.start and other.answer == last.answer for other in vetoed):
        raise NoAnswer(why)
    if vetoed and last.kind == "text" and reply.kinds[0] == "math":  # only the words that refused a value
        raise NoAnswer(why)
    return standing


def _is_prose(reply: Reply, candidate: Mark) -> bool:
    """Whether it is words, which may yet turn out to hold the value that is looked for."""
    return candidate.kind == "text" != reply.kinds[0]


def _is_settled(reply: Reply, last: Mark, rank: Rank) -> bool:
    """Whether nothing of this rank can follow it. That spares reading the closing statement."""
    needs_a_correction = RANKS[last.source] <= Rank.NAMED < rank
    sign = stance.CORRECTS if needs_a_correction else stance.WORD
    return not sign.search(reply.text, last.end) and not _is_prose(reply, last)


def _follows(reply: Reply, earlier: Mark, later: Mark) -> bool:
    """Whether the later one is offered as an answer too, rather than as a remark on the earlier."""
    text, rank, earlier_rank = reply.text, RANKS[later.source], RANKS[earlier.source]
    if rank is Rank.ENCLOSED or earlier_rank is Rank.UNMARKED or _is_prose(reply, earlier):
        return True
    start = max(earlier.end, later.start - len(lead_up(text, later.start)))
    if _is_prose(reply, later) or stance.is_remark(text, earlier, start, sentence_end(text, later.end)):
        return False
    in_sentence = later.source == "answer sentence"
    said = [later, *values_in(text, start, later.end + 60, reply.kinds[0])][: 5 if in_sentence else 1]
    if rank > earlier_rank and any(is_one_value(earlier.answer, value.answer) for value in said):
        return False
    if rank == earlier_rank or stance.corrects(text, earlier, later):
        return True
    if later.kind == "text" or rank is Rank.NAMED:
        return later.kind != "text" and not CIRCUMSTANCE.match(text, later.start)
    offered = earlier.start > 0 and is_presented(text, later) and not is_presented(text, earlier)
    return earlier_rank is Rank.STRESSED and (offered or stance.works_on(text[earlier.end : later.start]))


def _contents(reply: Reply, candidate: Mark, among: int) -> list[str]:
    """A tag may hold a sentence or a whole solution, and a box "Yes, it converges"."""
    answer, kind = candidate.answer, reply.kinds[0]
    if answer in ("", CUT_OFF):
        raise NoAnswer("the answer is cut off, or too long" if answer else "the answer is empty")
    if candidate.kind == "box" and kind == "yes/no":
        answer = re.sub(r"\\(?:text|math)[a-z]*\{|\}|\\ ", " ", answer).strip()
    elif candidate.kind != "tag" or (kind == "text" and not re.search(r"box|\bis\b|:", answer)):
        return [answer]
    try:
        return final_answer(reply._replace(text=answer)).values if among < 3 else [answer]
    except NoAnswer:
        return [answer]
