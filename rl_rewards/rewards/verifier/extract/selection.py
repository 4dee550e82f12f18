"""Selects a reply's final answer from its candidates.

The words between two candidates show whether they form a list, a hedge, a correction or a mere remark.
"""

import re
from typing import NamedTuple

import regex

from rl_rewards.rewards.verifier.compare.answers import is_restatement
from rl_rewards.rewards.verifier.extract.extractors import CUT_OFF, RANKS, Rank, extractors_for
from rl_rewards.rewards.verifier.extract.spans import (
    Reply,
    Span,
    find_veto,
    sentence_end,
    value_at,
    values_in,
    words_before,
)
from rl_rewards.rewards.verifier.extract.statement import AFTER_PREPOSITION, is_presented
from rl_rewards.rewards.verifier.limits import MAX_GAP, MAX_REPLY, cached_small

# Text that is not part of the reply
_NEXT_QUESTION = re.compile(r"\n(?:Human|User|Question|Problem):")
_ANSWER_GIVEN = re.compile(r"boxed\{[^}]|\n#### [-\d]|final answer is|</answer>")
_SPECIAL_TOKEN = re.compile(  # <|im_end|>, </s>, <br>
    r"<(?:[|｜](?!\w+_of_box)[^<>]{1,30}[|｜]|/s|eo[aes]|end_of_turn|pad|/?(?:p|br|final))>"
)
_CALCULATOR_NOTE = re.compile(r"<<[^<>=]{1,80}=[^<>]{1,40}>>")  # GSM8K's <<3+4=7>>

_ANSWER_LABEL = re.compile(r"(?i)(?:the )?(?:final )?answer(?: is:?|:)")
_ANY_MARKER = re.compile("(?i)answer|boxed|####")
_MENTIONS_MARKER = re.compile(r"\b(?:in|within|inside|use)\W*$")  # "I will put it in \boxed{}"
_SENTENCE_ENDS_AND_MORE_FOLLOWS = re.compile(r"[^\n]{0,80}?(?:[.!] +[^\W\d]|[。\n]\s*\S)")
MAY_HOLD_ANSWER = re.compile(r"box|\bis\b|:")  # Such words in a tag are searched for the answer in turn.
_WORD_CHARACTER = re.compile(r"\w")

# Words that may announce a correction
_CORRECTION = re.compile(
    r"(?i)\b(?:wait|actually|really|hmm+|mistake|wrong|incorrect|error|correct(?:ion|ed|ing)|sorry|oops"
    r"|rather|instead|no|but it|forgot|edit|I meant?|second thoughts?|mis(?:read|calc|count)\w*"
    r"|re-?(?:check|comput|calculat|consider)\w*)\b|不对|更正|错"
)
# The words before a corrected value: "it should be", "I meant". The flag (?r) matches backwards.
_OFFERS_REPLACEMENT = regex.compile(
    r"(?ir)(?:\b(?:it|that|answer|result|total|value)(?:['’]s| is| (?:should|must) be)(?: actually| really)?"
    r"|\b(?:I meant?|or rather|correction|actually|second thoughts?|make (?:that|it)|so (?:there are|we get)"
    r"|wait|no|sorry|oops)|应[该当]?[是为])[\s,.:*$—-]{0,9}"
    r"|\b(?:wait|oops|hmm+)\W+I (?:mis\w+|made an? \w+|was wrong)\b(?s:.{0,150}?)\b(?:is|are|ha(?:s|ve)) "
)
_CONFIRMATION = re.compile(r"(?i)\b(?:yes|good|right|correct|checks out|fits|matches|as expected)\b|[✓✔]")
_EARLIER_ATTEMPT = re.compile(
    r"\b(?:I (?:first )?(?:thought|said|fixed)|to say|common mistake|wrong answer)\b"
)
_CONCLUSION = re.compile(
    r"(?i)\b(?:so|therefore|thus|hence|finally|which|giv(?:es|ing)|in total)\b|所以|因此|故"
)

# The words before an alternative value: "or even", "it could also be", "second guess:", "or x ="
_OR_ELSE = (
    r"(?:\b(?:or|unless|otherwise|else|versus|vs|if (?:not|wrong)|failing that|maybe|perhaps|possibly"
    r"|alternative(?:ly)?|backup|fallback|runner-up|less likely|(?<=\()also"
    r"|(?<!\b(?:s?he|they|we|there) )(?:could|might|may)(?: also| well)? be"
    r"|(?:(?:an)?other|second|2nd|next|alternate)(?:[ -]\w+)? "
    r"(?:answer|option|candidate|guess|choice|pick|possibility|possible \w+)s?)\b"
    r"|\balt\b\.?|或者?|还是|也?可能是|也许是?)"
    r"(?:\b(?:it['’]s|it|is|would be|the|answer|even|also|then|about|approximately)\b"
    r"|[ ,:：*$}]|\\[(\[]){0,12}(?:\b[a-z] ?=[ $]{0,3})?"
)
_BARE_VALUE = r"(?:-?[\d./]+|[A-J])"
_OR_BEFORE = regex.compile(f"(?ir)(?:{_OR_ELSE}){{1,3}}")
# A match ends where an alternative starts, and \G is where the answer ends. Besides _OR_ELSE, it finds
# the 8 in "8 is also possible", "7, 8?", "7 if n is odd and 8 if not" and "7 (plan B: 8)".
_OR_AFTER = regex.compile(
    rf"(?i:{_OR_ELSE})"
    rf"|(?<![\w./-])(?={_BARE_VALUE}[ $*)]*(?:is )?(?:also|equally) (?:possible|plausible|likely))"
    rf"|\G[*$]*(?:(?:[,;\n]| / | and | \() ?(?={_BARE_VALUE}(?:\.?$|\n|\?))"
    rf"|,? if [^.\n]{{1,80}} and (?=\d+ if)"
    rf"| \((?![\w ]*(?i:check|total|sum|remainder|step|note))[\w -]{{1,30}}: (?={_BARE_VALUE}\)))"
)
# This matches after a value that is the last thing in its clause.
_ENDS_CLAUSE = re.compile(r"[*$ ]*(?:[.,;!?)\]\n。]|$|if\b|otherwise|instead|is (?:also|equally))")

# What may stand between the items of a list: "and", "x_2 =", "2.", punctuation
_SEPARATORS = re.compile(
    r"(?i)\\(?:q?quad|text)|\band\b|\b[a-z](?:_\S{1,4})?\s*=|(?<=\n)\d+[.)]|(?<=option|answer) \d|[\W_和]"
)
# Two values of one variable, joined by a space: "x_1 = 2 x_2 = 3"
_TWO_ROOTS = re.compile(r"\W*([a-z])(?:_\S{1,3})? ?= ?-?\d+\W+\1(?:_\S{1,3})? ?= ?-?\d+\W*")
# An equation such as "2x = 14" that is not yet solved for its variable
_UNSOLVED_EQUATION = re.compile(r"(?s)(?!\W*[a-z](?:_\S{1,3})? ?=[^=]*$).*=")
_STRAY_LETTERS = re.compile(r"[a-zA-Z]{1,2}(?: [a-zA-Z ]+)?")  # a short word that was read as variables


class Answer(NamedTuple):
    values: list[str]  # There are several if the reply lists them. A hedge is one value: "5 or 7".
    source: str  # the name of the extractor that found it


class NoAnswer(Exception):
    """The reply gives no answer. The message says why."""


def clean_reply(text: str, question: str) -> str:
    """Remove copies of the question, special tokens, and any next question that a base model makes up."""
    if len(question) > 12:
        text = text.replace(question, "\n")
    text = text[-MAX_REPLY:]
    if _NEXT_QUESTION.search(text):
        answer = _ANSWER_GIVEN.search(text)
        next_question = _NEXT_QUESTION.search(text, answer.end()) if answer else None
        if next_question:
            text = text[: next_question.start()]
    if "<" in text:
        text = _SPECIAL_TOKEN.sub("\n", text)
        text = _CALCULATOR_NOTE.sub("", text)
    return text.rstrip()


def is_verbatim_answer(text: str, reference: str, strict: bool) -> bool:
    """Return whether the reply's only answer is the reference's exact text, however many sentences long."""
    is_tagged = text.endswith("</answer>")
    text = text.removesuffix("</answer>")
    for ending in (reference, f"{reference}.", f"{reference}\n"):
        if text.endswith(ending):
            before = text.removesuffix(ending)
            if not before:
                return not strict
            earlier_lines, _, marker = before.rstrip().rpartition("\n")
            is_marked = marker == "<answer>" if is_tagged else bool(_ANSWER_LABEL.fullmatch(marker))
            return is_marked and not _ANY_MARKER.search(earlier_lines)
    return False


def final_answer(reply: Reply, strict: bool = False, is_cut_off: bool = False) -> Answer:
    """Return the last candidate, with any that are listed beside it or offered as alternatives to it."""
    candidates = _find_candidates(reply, strict or is_cut_off)
    if is_cut_off and not _is_marked_and_complete(reply.text, candidates[-1]):
        raise NoAnswer("no marked answer was complete")
    listed = [candidates.pop()]
    while candidates and _are_listed_together(reply.text, candidates[-1], listed[0]):
        listed.insert(0, candidates.pop())

    values = []
    for candidate in listed:
        for value in _values_of(reply, candidate, search_inside=len(listed) < 3):
            if value not in values:
                values.append(value)
    alternatives = _alternatives(reply, listed[0], listed[-1])
    if alternatives:
        values = [" or ".join(values + alternatives)]
    return Answer(values, listed[-1].source)


def _is_marked_and_complete(text: str, answer: Span) -> bool:
    """Tell whether the reply could not have gone on to lengthen the answer, as from 18 to 18.5."""
    if RANKS[answer.source] is Rank.ENCLOSED:
        return answer.end < len(text) or text.endswith(("}", ">"))
    # A value in bold or in a later sentence may be only a step.
    is_labelled = RANKS[answer.source] is Rank.LABELLED and answer.source != "answer sentence"
    return is_labelled and bool(_SENTENCE_ENDS_AND_MORE_FOLLOWS.match(text, answer.end))


def _find_candidates(reply: Reply, strict: bool) -> list[Span]:
    """Return the spans that the reply puts forward as its answer, in order. Raise `NoAnswer` for none."""
    text = reply.text
    candidates: list[Span] = []
    vetoed: list[Span] = []
    start = 0
    reason = "no marked answer" if strict else "no final answer"
    for extractor in extractors_for(text):
        if candidates:
            if _is_final(reply, candidates[-1], extractor.rank):
                break
        elif strict and extractor.rank is Rank.UNMARKED:
            break  # Under `strict`, a closing statement may correct an answer, but not give the first.
        for span in extractor.find(reply, start):
            veto = find_veto(reply, span)
            if veto:
                vetoed.append(span)
                reason = f"the answer is {veto}"
                if veto == "withdrawn" and (not candidates or extractor.rank <= Rank.LABELLED):
                    candidates = []
                    start = span.end
            elif span.answer in ("", CUT_OFF) and _MENTIONS_MARKER.search(words_before(text, span.start)):
                continue
            elif not candidates or _is_new_answer(reply, candidates[-1], span):
                candidates = [earlier for earlier in candidates if earlier.answer]  # Drop empty boxes.
                candidates.append(span)
                start = span.start if _is_placeholder(reply, span) else span.end

    if not candidates:
        raise NoAnswer(reason)
    last = candidates[-1]
    for span in vetoed:
        if span.start >= last.start and span.answer == last.answer:
            raise NoAnswer(reason)  # The reply goes on to rule out its own answer.
    if vetoed and last.kind == "text" and reply.kinds[0] == "math":
        raise NoAnswer(reason)  # All that is left are the words that ruled out a value.
    return candidates


def _is_placeholder(reply: Reply, candidate: Span) -> bool:
    """Return whether the candidate is only words, in which a later extractor may find the wanted value."""
    return candidate.kind == "text" and reply.kinds[0] != "text"


def _is_final(reply: Reply, candidate: Span, rank: Rank) -> bool:
    """Return whether no extractor of this rank can displace the candidate, so that the search may stop."""
    if _is_placeholder(reply, candidate):
        return False
    if RANKS[candidate.source] <= Rank.LABELLED and rank > Rank.LABELLED:
        return not _CORRECTION.search(reply.text, candidate.end)
    return not _WORD_CHARACTER.search(reply.text, candidate.end)


def _is_new_answer(reply: Reply, earlier: Span, later: Span) -> bool:
    """Return whether the later span is offered as an answer too, and is not a remark on the earlier one."""
    text = reply.text
    earlier_rank, later_rank = RANKS[earlier.source], RANKS[later.source]
    if later_rank is Rank.ENCLOSED or earlier_rank is Rank.UNMARKED or _is_placeholder(reply, earlier):
        return True
    if _is_placeholder(reply, later):
        return False
    sentence_start = max(earlier.end, later.start - len(words_before(text, later.start)))
    if _is_remark(text, earlier, sentence_start, sentence_end(text, later.end)):
        return False

    if later_rank > earlier_rank:  # A less explicit mention of the same value adds nothing.
        mentions = [later]
        if later.source == "answer sentence":
            mentions += values_in(text, sentence_start, later.end + 60, reply.kinds[0])[:4]
        if any(is_restatement(earlier.answer, mention.answer) for mention in mentions):
            return False
    if later_rank == earlier_rank or _is_correction(text, earlier, later):
        return True

    # The later span is less explicit than the earlier one, and does not correct it.
    if later.kind == "text":
        return False
    if later_rank is Rank.LABELLED:
        return not AFTER_PREPOSITION.match(text, later.start)
    if earlier_rank is not Rank.EMPHASISED:
        return False
    # A value in bold may be only a step, if a result is presented later or the working goes on.
    if earlier.start > 0 and is_presented(text, later) and not is_presented(text, earlier):
        return True
    between = text[earlier.end : later.start]
    return between.count("=") > 1 or bool(_CONCLUSION.search(between))


def _is_remark(text: str, earlier: Span, start: int, end: int) -> bool:
    """Return whether the sentence from `start` to `end` is about an earlier attempt or a supposed case."""
    if _EARLIER_ATTEMPT.search(text, start, end):
        return True
    is_conditional = " if " in " " + text[start:end].lower().replace("(", " ")
    return is_conditional and not _CORRECTION.search(text, earlier.end, end)


def _is_correction(text: str, earlier: Span, later: Span) -> bool:
    """Tell "7. No wait, it is 8." from a check such as "7. Wait, 7 + 1 = 8, so the total is 8. Good." """
    return bool(
        _OFFERS_REPLACEMENT.match(text, earlier.end, later.start)
        and _ENDS_CLAUSE.match(text, later.end)
        and _CORRECTION.search(text, earlier.end, later.start)
        and not _CONFIRMATION.search(text, later.start)
    )


def _are_listed_together(text: str, earlier: Span, later: Span) -> bool:
    """Return whether both are answers. Otherwise the later one replaces the earlier or follows from it."""
    between = text[earlier.end : later.start]
    if not 0 <= later.start - earlier.end <= MAX_GAP or _CORRECTION.search(between):
        return False
    if later.kind == "math":
        both = f"{earlier.answer} {later.answer}"
        if "=" in both and not _TWO_ROOTS.fullmatch(both):
            return False  # They are lines of working.
        if between.replace(" ", "") == ".\n\n":
            return False  # The later value stands by itself below a paragraph.

    words = _SEPARATORS.sub(" ", between).lower().split()
    if not words:
        return "=" not in between or bool(re.search(r"and|[,;\n]", between))

    # The same words may introduce both values: "Answer: 1. Answer: 2."
    before = text[max(0, earlier.start - MAX_GAP) : earlier.start]
    introduction = _SEPARATORS.sub(" ", before).lower().split()
    if words != ["is"] and introduction[-len(words) :] == words:
        return True

    # One sentence may list two boxes: "The width is \boxed{2}, and its height \boxed{3}."
    if earlier.kind != "box" or later.kind != "box" or not re.search(r"\band\b|[,;，]", between):
        return False
    if sentence_end(text, earlier.end) <= later.start or _CONCLUSION.search(between):
        return False
    return not _ends_in_or(words_before(text, later.start))


def _values_of(reply: Reply, candidate: Span, search_inside: bool) -> list[str]:
    """Return a candidate's text, or the answer inside it if it holds a sentence or a whole solution."""
    answer = candidate.answer
    if answer == "":
        raise NoAnswer("the answer is empty")
    if answer == CUT_OFF:
        raise NoAnswer("the answer is cut off, or too long")

    wanted = reply.kinds[0]
    if candidate.kind == "box" and wanted == "yes/no":  # \boxed{\text{Yes, it converges}}
        answer = re.sub(r"\\(?:text|math)[a-z]*\{|\}|\\ ", " ", answer).strip()
        may_hold_more = True
    elif candidate.kind == "tag":
        may_hold_more = wanted != "text" or bool(MAY_HOLD_ANSWER.search(answer))
    else:
        may_hold_more = False
    if not may_hold_more or not search_inside:
        return [answer]
    try:
        return final_answer(reply._replace(text=answer)).values
    except NoAnswer:
        return [answer]


def _alternatives(reply: Reply, first: Span, last: Span) -> list[str]:
    r"""Return the values that hedge the answer: the 5 and the 9 of "5 or \boxed{7}, though it may be 9"."""
    text = reply.text
    found = []

    if _ends_in_or(words_before(text, first.start)):
        conjunction = _OR_BEFORE.match(text, 0, first.start)
        if conjunction:
            start = max(0, conjunction.start() - MAX_GAP)
            for value in _values_ending_at(reply, start, conjunction.start()):
                if not _UNSOLVED_EQUATION.match(value.answer):  # "2x = 14, or x = 7" is no hedge.
                    found.append(value.answer)

    if _WORD_CHARACTER.search(text, last.end):
        for conjunction in _OR_AFTER.finditer(text, last.end, last.end + MAX_GAP):
            other = value_at(text, conjunction.end(), reply.value_kinds or reply.kinds)
            if not other or "If " in words_before(text, conjunction.start()):
                continue
            if conjunction[0].startswith("or") and _values_ending_at(
                reply, last.end + 2, conjunction.start()
            ):
                continue  # The "or" joins two other values: "7 numbers are divisible by 2 or 3".
            in_later_sentence = sentence_end(text, last.end) <= other.start
            if in_later_sentence and not _ENDS_CLAUSE.match(text, other.end):
                continue  # The value is only mentioned in passing.
            found.append(other.answer)

    if reply.kinds[0] == "math":
        return [answer for answer in found if not _STRAY_LETTERS.fullmatch(answer)]
    return found


def _values_ending_at(reply: Reply, start: int, end: int) -> list[Span]:
    """Return the values after `start` that reach `end`, give or take some punctuation."""
    return [value for value in values_in(reply.text, start, end, reply.kinds[0]) if value.end >= end - 3]


@cached_small
def _ends_in_or(words: str) -> bool:
    return bool(_OR_BEFORE.match(words))
