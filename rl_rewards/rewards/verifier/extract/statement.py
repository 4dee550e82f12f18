"""Which value a sentence states as its result, where no marker points at one."""

import re
from collections.abc import Callable

import regex

from rl_rewards.rewards.verifier.extract.prose import Mark, Reply, sentence_end, value_at, values_in
from rl_rewards.rewards.verifier.extract.vetoes import veto_on
from rl_rewards.rewards.verifier.limits import MAX_AFTERWORD, MAX_STATEMENT, MAX_VALUES
from rl_rewards.rewards.verifier.words import SPELLED_NUMBER

_IS = r"\b(?:is|are|was|were|be|equals?|equal to)\b|(?<=\b(?:it|that))['’]s\b|[是为]"
_PRESENTS = (
    rf"(?<!\bthat (?=are|have)|\bto (?=make))(?:{_IS}|[=≈:：得选有]|等于|\b(?:gets?|gives?(?: us| me)?|makes?"
    r"|ha(?:s|ve|d)|yields?|leav(?:es|ing)|choose|select|pick|go with|matches|corresponds to|comes to"
    r"|total of|but)\b)"
    r"(?:[\s:：*$]|\b(?:about|approximately|exactly|only|just|now|therefore|thus|not|the)\b){0,9}"
)
_VERB = regex.compile(rf"(?i){_IS}")
_PRESENTED = regex.compile(
    rf"(?i)(?<={_PRESENTS})|[^\n.]{{0,9}}?(?: (?:is|are) (?:the )?(?:correct|right|best)|正确)"
)
_NUMERAL = regex.compile(
    rf"[\d\p{{No}}π∞∅]|\\(?:pi|infty|emptyset|frac|sqrt)|\b(?!one\b)(?i:{SPELLED_NUMBER})"
)
_STANDS_ALONE = regex.compile(r"(?i)(?<=(?:^|[.!?。\n,]|\b(?:so|thus|hence|therefore))(?:[ *-]|\\\(){0,9})")
_ASIDE = regex.compile(  # up to the value, from a word that opens a clause or from a bracket
    r"(?i)(?<=(?:\b(?:because|since|when|if|assuming|given|at(?= \W{0,2}[a-z] ?=))\b|当且仅当|此时)"
    r"(?:(?!, |\b(?:so|then)\b)[^.\n]){0,200}| \([^()\n]{0,80}|\bout of (?:the )?)"
)
CIRCUMSTANCE = regex.compile(  # she sold them in 2 months
    r"(?i)(?<=\b(?:in|over|after|for|from|within|during|across|(?<!total )of|by \w+ing)(?: all)?(?: the)? )"
)
_SO = regex.compile(r"(?ir), (?:and )?(?:so|thus|therefore|hence)\b")
_NUMBERING = regex.compile(
    r"(?i)(?<=(?:^|\n)[ #*]{0,9})\d+[.)] +[^\s\d]|(?<=\b(?:step|case|part|question) )\d"
)
_LISTED_OPTIONS = regex.compile(r"(?rm)(?:^[ *-]*\(?[A-J][.):][^\n]*(?:\n+|\Z)){2}")
_POSTSCRIPT = re.compile(r"(?i)\n\W*(?:check|verif(?:y|ication)|note)\**:(?!.*wrong)")
_SMALL_TALK = re.compile(r"(?i)\W*(?:(?:I )?hope|let me know|feel free|thank)")
_NUMBER = re.compile(r"\d+(?:[.,]\d+)*")


def stated(reply: Reply, start: int, end: int) -> list[Mark]:
    """The results of the sentences in this stretch, in order."""
    text = reply.text
    start = start if end - start <= MAX_STATEMENT else sentence_end(text, end - MAX_STATEMENT)
    if "choice" in reply.kinds and (listed := _LISTED_OPTIONS.search(text, start, end)):
        start = listed.end()  # to go through the options is not to choose
    if postscript := _POSTSCRIPT.match(text, max(start, text.rfind("\n", start, end)), end):
        end = postscript.start()
    sentences = []
    while start < end:
        sentence = text[start : (stop := min(end, sentence_end(text, start)))].strip()
        if sentence and sentence[-1] not in "?？" and not _SMALL_TALK.match(sentence):
            is_copied = len(sentence) > 12 and sentence in reply.question and "choice" not in reply.kinds
            sentences += [] if is_copied else [(start, stop)]
        start = stop
    for kind in reply.kinds:
        results: list[Mark] = []
        for start, stop in reversed(sentences):
            if len(results) > 2 or (not results and kind == "math" and end - stop > MAX_AFTERWORD):
                break
            values = list(values_in(text, start, stop, kind))[-MAX_VALUES:]
            results[:0] = _claim(reply, values[0]) if kind == "text" and values else _results(reply, values)
        if results:
            return results
    return []


def is_presented(text: str, value: Mark) -> bool:
    """Whether the words around it offer it as a result: "is 7", "we get 7", "B is correct"."""
    return "=" in value.answer or bool(_PRESENTED.match(text, value.start))


def _results(reply: Reply, values: list[Mark]) -> list[Mark]:
    """Of a sentence's values, the results rather than what they were worked out from."""
    text = reply.text
    values = [value for found in values if _may_answer(text, value := _without_premise(text, found))]
    if len(values) < 2:
        return values
    before = text[max(0, values[0].start - MAX_STATEMENT) : values[0].start]
    given = set() if "choice" in reply.kinds else set(_NUMBER.findall(reply.question[-MAX_STATEMENT:]))
    # A result may be said again: that of the last sum, or else the number that the reply opened with.
    result = set(_NUMBER.findall(before.rpartition("=")[2])[:1])
    known = given.union(_NUMBER.findall(before)) - (result if "=" in before else result - given)
    sums = [value.start for value in values if "=" in value.answer and not _ASIDE.match(text, value.start)]
    so = _SO.search(text, values[0].start, values[-1].start)
    preferences: tuple[Callable[[Mark], object], ...] = (  # each one that some value meets, in turn
        lambda value: not veto_on(text, value),
        lambda value: not _ASIDE.match(text, value.start),
        lambda value: value.start >= max([*sums, so.end() if so else 0]),
        lambda value: _NUMBER.search(value.answer),
        lambda value: text.endswith("**", 0, value.start),
        lambda value: value.start in sums or not known.issuperset(_NUMBER.findall(value.answer)),
        lambda value: value.start in sums or not given.issuperset(_NUMBER.findall(value.answer)),
        lambda value: is_presented(text, value),
        lambda value: not CIRCUMSTANCE.match(text, value.start),
        lambda value: " ".join(value.answer.split()[:2]) not in reply.question,
    )
    for preferred in preferences:
        values = list(filter(preferred, values)) or values
    return values


def _may_answer(text: str, value: Mark) -> bool:
    if value.answer.endswith(("=", "+", "-", "/")) or _NUMBERING.match(text, value.start):
        return False
    if is_presented(text, value):
        return True
    if value.kind == "math" and _NUMERAL.search(value.answer):
        return not _ASIDE.match(text, value.start)
    goes_on = re.match(r" [a-z]", text[value.end : value.end + 2]) and text[value.end - 1] != ")"
    return bool(_STANDS_ALONE.match(text, value.start)) and (value.kind == "yes/no" or not goes_on)


def _without_premise(text: str, value: Mark) -> Mark:
    """The second formula of "Since $x > 0$, $x = 4$", and the 3 of "After 2 days, 3 remain"."""
    comma = text.find(", ", value.start, value.end)
    if comma < 0 or "(" in text[value.start - 1 : comma]:
        return value
    after_a_noun = text[comma - 2 : comma].isalpha() and CIRCUMSTANCE.match(text, value.start)
    return ((after_a_noun or _ASIDE.match(text, value.start)) and value_at(text, comma, ["math"])) or value


def _claim(reply: Reply, clause: Mark) -> list[Mark]:
    """What follows the last "is" of a clause, or what precedes it if the rest was in the question."""
    known = {"it", "that", "the", "answer", "correct", "so", *re.findall(r"\w+", reply.question.lower())}
    verbs = list(_VERB.finditer(reply.text, clause.start, clause.end))
    if not verbs or not (claim := value_at(reply.text, verbs[-1].end(), ["text"])):
        return [] if verbs else [clause]
    subject = claim._replace(start=clause.start, answer=reply.text[clause.start : verbs[-1].start()].strip())
    news = (
        side for side in (claim, subject) if not known.issuperset(re.findall(r"\w+", side.answer.lower()))
    )
    return [next(news, claim)]
