"""What the words between two values make of them: a list, a hedge, a correction or a remark."""

import re

import regex

from rl_rewards.rewards.verifier.extract.prose import (
    Mark,
    Reply,
    lead_up,
    sentence_end,
    value_at,
    values_in,
)
from rl_rewards.rewards.verifier.limits import MAX_GAP, cached_small

CORRECTS = re.compile(
    r"(?i)\b(?:wait|actually|really|hmm+|mistake|wrong|incorrect|error|correct(?:ion|ed|ing)|sorry|oops"
    r"|rather|instead|no|but it|forgot|edit|I meant?|second thoughts?|mis(?:read|calc|count)\w*"
    r"|re-?(?:check|comput|calculat|consider)\w*)\b|不对|更正|错"
)
_INSTEAD = regex.compile(  # (?r) reads backwards from a value
    r"(?ir)(?:\b(?:it|that|answer|result|total|value)(?:['’]s| is| (?:should|must) be)(?: actually| really)?"
    r"|\b(?:I meant?|or rather|correction|actually|second thoughts?|make (?:that|it)|so (?:there are|we get)"
    r"|wait|no|sorry|oops)|应[该当]?[是为])[\s,.:*$—-]{0,9}"
    r"|\b(?:wait|oops|hmm+)\W+I (?:mis\w+|made an? \w+|was wrong)\b(?s:.{0,150}?)\b(?:is|are|ha(?:s|ve)) "
)
_CONFIRMS = re.compile(r"(?i)\b(?:yes|good|right|correct|checks out|fits|matches|as expected)\b|[✓✔]")
_LOOKS_BACK = re.compile(r"\b(?:I (?:first )?(?:thought|said|fixed)|to say|common mistake|wrong answer)\b")
_CONCLUDES = re.compile(
    r"(?i)\b(?:so|therefore|thus|hence|finally|which|giv(?:es|ing)|in total)\b|所以|因此|故"
)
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
_BARE = r"(?:-?[\d./]+|[A-J])"
_OR_BEFORE = regex.compile(f"(?ir)(?:{_OR_ELSE}){{1,3}}")
_OR_AFTER = regex.compile(  # ends where the other value starts; \G is where the answer ends
    rf"(?i:{_OR_ELSE})|(?<![\w./-])(?={_BARE}[ $*)]*(?:is )?(?:also|equally) (?:possible|plausible|likely))"
    rf"|\G[*$]*(?:(?:[,;\n]| / | and | \() ?(?={_BARE}(?:\.?$|\n|\?))|,? if [^.\n]{{1,80}} and (?=\d+ if)"
    rf"| \((?![\w ]*(?i:check|total|sum|remainder|step|note))[\w -]{{1,30}}: (?={_BARE}\)))"  # (plan B: 8)
)
_ENDS_CLAUSE = re.compile(r"[*$ ]*(?:[.,;!?)\]\n。]|$|if\b|otherwise|instead|is (?:also|equally))")
_SEPARATORS = re.compile(
    r"(?i)\\(?:q?quad|text)|\band\b|\b[a-z](?:_\S{1,4})?\s*=|(?<=\n)\d+[.)]|(?<=option|answer) \d|[\W_和]"
)
_ROOTS = re.compile(r"\W*([a-z])(?:_\S{1,3})? ?= ?-?\d+\W+\1(?:_\S{1,3})? ?= ?-?\d+\W*")
_WORKING = re.compile(r"(?s)(?!\W*[a-z](?:_\S{1,3})? ?=[^=]*$).*=")  # in "2x = 14, or x = 7" it is no rival
_STRAY_LETTERS = re.compile(r"[a-zA-Z]{1,2}(?: [a-zA-Z ]+)?")
WORD = re.compile(r"\w")


def works_on(between: str) -> bool:
    return between.count("=") > 1 or bool(_CONCLUDES.search(between))


def corrects(text: str, earlier: Mark, later: Mark) -> bool:
    """True of "7. No wait, it is 8.", and false of "7. Wait, 7 + 1 = 8, so the total is 8. Good." """
    offered = _INSTEAD.match(text, earlier.end, later.start) and _ENDS_CLAUSE.match(text, later.end)
    return bool(offered and CORRECTS.search(text, earlier.end, later.start)) and not _CONFIRMS.search(
        text, later.start
    )


def is_remark(text: str, earlier: Mark, start: int, end: int) -> bool:
    """Whether this sentence speaks of an earlier attempt, or of some other case."""
    supposes = " if " in f" {text[start:end].lower()}".replace("(", " ")
    return bool(
        _LOOKS_BACK.search(text, start, end) or (supposes and not CORRECTS.search(text, earlier.end, end))
    )


def side_by_side(text: str, earlier: Mark, later: Mark) -> bool:
    """Whether both are put forward. If not, the later replaces the earlier or follows from it."""
    between, both = text[earlier.end : later.start], f"{earlier.answer} {later.answer}"
    if not 0 <= later.start - earlier.end <= MAX_GAP or CORRECTS.search(between):
        return False
    if later.kind == "math" and (
        ("=" in both and not _ROOTS.fullmatch(both)) or between.replace(" ", "") == ".\n\n"
    ):
        return False  # lines of working, or a value by itself below a paragraph
    if not (words := _SEPARATORS.sub(" ", between).lower().split()):
        return "=" not in between or bool(re.search(r"and|[,;\n]", between))
    introduction = _SEPARATORS.sub(" ", text[max(0, earlier.start - MAX_GAP) : earlier.start]).lower().split()
    in_one_sentence = sentence_end(text, earlier.end) > later.start and not _CONCLUDES.search(between)
    listed = in_one_sentence and earlier.kind == later.kind == "box" and re.search(r"\band\b|[,;，]", between)
    is_parallel = introduction[-len(words) :] == words != ["is"]  # Answer: 1. Answer: 2.
    return is_parallel or (bool(listed) and not _ends_in_or(lead_up(text, later.start)))


def rivals(reply: Reply, first: Mark, last: Mark) -> list[str]:
    """The values offered as alternatives: the 5 and the 9 of "5 or \\boxed{7}, though it may be 9"."""
    text, kind, found = reply.text, reply.kinds[0], []

    def just_before(start: int, end: int) -> list[Mark]:
        return [value for value in values_in(text, start, end, kind) if value.end >= end - 3]

    if _ends_in_or(lead_up(text, first.start)) and (word := _OR_BEFORE.match(text, 0, first.start)):
        lead = just_before(max(0, word.start() - MAX_GAP), word.start())
        found += [value for value in lead if not _WORKING.match(value.answer)]
    for word in _OR_AFTER.finditer(text, last.end, last.end + MAX_GAP) if WORD.search(text, last.end) else ():
        value = value_at(text, word.end(), reply.value_kinds or reply.kinds)
        joins_others = word[0].startswith("or") and just_before(last.end + 2, word.start())  # by 2 or 3
        if value and not joins_others and "If " not in lead_up(text, word.start()):
            in_passing = sentence_end(text, last.end) <= value.start and not _ENDS_CLAUSE.match(
                text, value.end
            )
            found += [] if in_passing else [value]
    return [value.answer for value in found if kind != "math" or not _STRAY_LETTERS.fullmatch(value.answer)]


@cached_small
def _ends_in_or(words: str) -> bool:
    return bool(_OR_BEFORE.match(words))
