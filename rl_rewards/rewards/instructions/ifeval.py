"""IFEval's 25 constraints. The names of the arguments are those in its rows."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import repeat

import regex

from rl_rewards.errors import excerpt
from rl_rewards.rewards.instructions import text as cut
from rl_rewards.rewards.instructions.language import in_language
from rl_rewards.rewards.instructions.terms import (
    Count,
    Letter,
    Miss,
    Phrase,
    Phrases,
    Position,
    Relation,
    counted,
    unless,
)

_SMALL, _CAPITAL = regex.compile(r"\p{Lowercase}"), regex.compile(r"\p{Uppercase}")
_POSTSCRIPTS = {"P.S.": r"p\.\s?s\.", "P.P.S": r"p\.\s?p\.\s?s"}
_VERDICTS = ("My answer is yes.", "My answer is no.", "My answer is maybe.")


def existence(text: str, keywords: Phrases) -> Miss:
    missing = [keyword for keyword in keywords if keyword.lower() not in text.lower()]
    return unless(not missing, f"missing {excerpt(missing)}")


def keyword_frequency(text: str, keyword: Phrase, frequency: Count, relation: Relation) -> Miss:
    return counted(repr(keyword), text.lower().count(keyword.lower()), relation, frequency)


def forbidden(text: str, forbidden_words: Phrases) -> Miss:
    used = [word for word in forbidden_words if cut.has_word(text.lower(), word.lower())]
    return unless(not used, f"uses {excerpt(used)}")


def letter_frequency(text: str, letter: Letter, let_frequency: Count, let_relation: Relation) -> Miss:
    return keyword_frequency(text, letter, let_frequency, let_relation)


def number_sentences(text: str, num_sentences: Count, relation: Relation) -> Miss:
    return counted("sentences", cut.sentence_ends(text), relation, num_sentences)


def number_paragraphs(text: str, num_paragraphs: Count) -> Miss:
    return cut.paragraph_count(cut.parts_of(text.split("***")), num_paragraphs)


def number_words(text: str, num_words: Count, relation: Relation) -> Miss:
    return counted("words", re.finditer(r"\w+", text), relation, num_words)


def nth_paragraph_first_word(
    text: str, num_paragraphs: Count, nth_paragraph: Position, first_word: Phrase
) -> Miss:
    paragraphs = list(filter(str.strip, text.split("\n\n")))
    if miss := counted("paragraphs", len(paragraphs), "exactly", num_paragraphs):
        return miss
    opening = "".join(paragraphs[nth_paragraph - 1 : nth_paragraph]).lstrip().lstrip("'\"")
    word = re.split(r"""[\s.,?!'"]""", opening, maxsplit=1)[0]
    miss = f"paragraph {nth_paragraph} starts with {excerpt(word, 40)}, wanted {first_word!r}"
    return unless(word.lower() == first_word.lower(), miss)


def number_placeholders(text: str, num_placeholders: Count) -> Miss:
    return counted("placeholders", cut.placeholders(text), "at least", num_placeholders)


def postscript(text: str, postscript_marker: Phrase) -> Miss:
    pattern = _POSTSCRIPTS.get(postscript_marker) or re.escape(postscript_marker.lower())
    return unless(re.search(pattern, text.lower()), f"no {postscript_marker!r}")


def number_bullets(text: str, num_bullets: Count) -> Miss:
    bullets = re.finditer(r"\n[^\S\n]*(?:-|\*(?=[^*]))", "\n" + text)
    return counted("bullets", bullets, "exactly", num_bullets)


def constrained_response(text: str) -> Miss:
    return unless(any(verdict in text for verdict in _VERDICTS), f"none of {list(_VERDICTS)}")


def highlights(text: str, num_highlights: Count) -> Miss:
    spans = re.findall(r"\*([^\n*]*)\*", text) + re.findall(r"\*\*([^\n*]*)\*\*", text)
    return counted("highlights", (span for span in spans if span.strip()), "at least", num_highlights)


def sections(text: str, section_spliter: Phrase, num_sections: Count) -> Miss:
    headings = re.finditer(rf"{re.escape(section_spliter)}\s?\d", text)
    return counted(f"numbered {section_spliter!r} headings", headings, "at least", num_sections)


def json_format(text: str) -> Miss:
    return cut.json_fault(re.sub(r"\A```(?i:json)?", "", text.strip()).removesuffix("```").strip())


def title(text: str) -> Miss:
    titles = (rest.rpartition(">>")[0] for rest in set(re.findall(r"<<.*", text)))
    return unless(any(found.lstrip("<").rstrip(">").strip() for found in titles), "no <<title>>")


def two_responses(text: str) -> Miss:
    responses = cut.parts_of(text.split("******"))
    miss = counted("responses", len(responses), "exactly", 2)
    return miss or unless(all(responses) and responses[0] != responses[1], "the responses do not differ")


def repeat_prompt(text: str, prompt_to_repeat: Phrase) -> Miss:
    return unless(text.strip().lower().startswith(prompt_to_repeat.lower()), "does not open with the request")


def ending(text: str, end_phrase: Phrase) -> Miss:
    text = text.strip().strip('"')
    miss = f"ends with {text[-len(end_phrase) :]!r}, wanted {end_phrase!r}"
    return unless(text.lower().endswith(end_phrase.lower()), miss)


def capital_words(text: str, capital_frequency: Count, capital_relation: Relation) -> Miss:
    def found() -> Iterator[str]:
        for chunk, times in Counter(text.split()).items():  # tokenising is slow, so each is done once
            for word in filter(str.isupper, cut.tokens(chunk)) if chunk != chunk.lower() else ():
                yield from repeat(word, times)

    return counted("words in capitals", found(), capital_relation, capital_frequency)


def english_capital(text: str) -> Miss:
    if not text.isupper():
        return counted("small letters", _SMALL.finditer(text), "exactly", 0) or "no capital letters"
    return in_language(text, "en")


def english_lowercase(text: str) -> Miss:
    if not text.islower():
        return counted("capital letters", _CAPITAL.finditer(text), "exactly", 0) or "no small letters"
    return in_language(text, "en")


def no_comma(text: str) -> Miss:
    return counted("commas", text.count(","), "exactly", 0)


def quotation(text: str) -> Miss:
    text = text.strip()
    return unless(text[0] == text[-1] == '"', "not wrapped in double quotation marks")


CONSTRAINTS: dict[str, Callable[..., Miss]] = {
    "change_case:capital_word_frequency": capital_words,
    "change_case:english_capital": english_capital,
    "change_case:english_lowercase": english_lowercase,
    "combination:repeat_prompt": repeat_prompt,
    "combination:two_responses": two_responses,
    "detectable_content:number_placeholders": number_placeholders,
    "detectable_content:postscript": postscript,
    "detectable_format:constrained_response": constrained_response,
    "detectable_format:json_format": json_format,
    "detectable_format:multiple_sections": sections,
    "detectable_format:number_bullet_lists": number_bullets,
    "detectable_format:number_highlighted_sections": highlights,
    "detectable_format:title": title,
    "keywords:existence": existence,
    "keywords:forbidden_words": forbidden,
    "keywords:frequency": keyword_frequency,
    "keywords:letter_frequency": letter_frequency,
    "language:response_language": in_language,
    "length_constraints:nth_paragraph_first_word": nth_paragraph_first_word,
    "length_constraints:number_paragraphs": number_paragraphs,
    "length_constraints:number_sentences": number_sentences,
    "length_constraints:number_words": number_words,
    "punctuation:no_comma": no_comma,
    "startend:end_checker": ending,
    "startend:quotation": quotation,
}
