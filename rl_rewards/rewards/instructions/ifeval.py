"""IFEval's 25 constraints. Each function's arguments have the names that IFEval's rows give them."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import repeat

import regex

from rl_rewards.errors import excerpt
from rl_rewards.rewards.instructions.checks import (
    Count,
    Letter,
    Phrase,
    Phrases,
    Position,
    Relation,
    Violation,
    check_count,
    check_json,
    check_language,
    check_paragraph_count,
)
from rl_rewards.rewards.instructions.text import has_word, sentence_ends, split_sections, tokens

_SMALL_LETTER = regex.compile(r"\p{Lowercase}")
_CAPITAL_LETTER = regex.compile(r"\p{Uppercase}")
_POSTSCRIPTS = {"P.S.": r"p\.\s?s\.", "P.P.S": r"p\.\s?p\.\s?s"}
_ALLOWED_RESPONSES = ("My answer is yes.", "My answer is no.", "My answer is maybe.")


def existence(text: str, keywords: Phrases) -> Violation:
    missing = [keyword for keyword in keywords if keyword.lower() not in text.lower()]
    return f"missing {excerpt(missing)}" if missing else None


def keyword_frequency(text: str, keyword: Phrase, frequency: Count, relation: Relation) -> Violation:
    return check_count(repr(keyword), text.lower().count(keyword.lower()), relation, frequency)


def forbidden(text: str, forbidden_words: Phrases) -> Violation:
    used = [word for word in forbidden_words if has_word(text.lower(), word.lower())]
    return f"uses {excerpt(used)}" if used else None


def letter_frequency(text: str, letter: Letter, let_frequency: Count, let_relation: Relation) -> Violation:
    return keyword_frequency(text, letter, let_frequency, let_relation)


def number_sentences(text: str, num_sentences: Count, relation: Relation) -> Violation:
    return check_count("sentences", sentence_ends(text), relation, num_sentences)


def number_paragraphs(text: str, num_paragraphs: Count) -> Violation:
    return check_paragraph_count(split_sections(text, "***"), num_paragraphs)


def number_words(text: str, num_words: Count, relation: Relation) -> Violation:
    return check_count("words", re.finditer(r"\w+", text), relation, num_words)


def nth_paragraph_first_word(
    text: str, num_paragraphs: Count, nth_paragraph: Position, first_word: Phrase
) -> Violation:
    paragraphs = [paragraph for paragraph in text.split("\n\n") if paragraph.strip()]
    violation = check_count("paragraphs", len(paragraphs), "exactly", num_paragraphs)
    if violation:
        return violation
    paragraph = paragraphs[nth_paragraph - 1] if nth_paragraph <= len(paragraphs) else ""
    word = re.split(r"""[\s.,?!'"]""", paragraph.lstrip().lstrip("'\""), maxsplit=1)[0]
    if word.lower() != first_word.lower():
        return f"paragraph {nth_paragraph} starts with {excerpt(word, 40)}, wanted {first_word!r}"
    return None


def number_placeholders(text: str, num_placeholders: Count) -> Violation:
    placeholders = re.finditer(r"\[[^\[\]\n]*\]", text)  # [address]
    return check_count("placeholders", placeholders, "at least", num_placeholders)


def postscript(text: str, postscript_marker: Phrase) -> Violation:
    pattern = _POSTSCRIPTS.get(postscript_marker) or re.escape(postscript_marker.lower())
    return None if re.search(pattern, text.lower()) else f"no {postscript_marker!r}"


def number_bullets(text: str, num_bullets: Count) -> Violation:
    bullets = re.finditer(r"\n[^\S\n]*(?:-|\*(?=[^*]))", "\n" + text)  # A line starts with - or *, not **.
    return check_count("bullets", bullets, "exactly", num_bullets)


def constrained_response(text: str) -> Violation:
    if any(response in text for response in _ALLOWED_RESPONSES):
        return None
    return f"none of {list(_ALLOWED_RESPONSES)}"


def highlights(text: str, num_highlights: Count) -> Violation:
    spans = re.findall(r"\*([^\n*]*)\*", text) + re.findall(r"\*\*([^\n*]*)\*\*", text)
    return check_count("highlights", (span for span in spans if span.strip()), "at least", num_highlights)


def sections(text: str, section_spliter: Phrase, num_sections: Count) -> Violation:
    headings = re.finditer(rf"{re.escape(section_spliter)}\s?\d", text)
    return check_count(f"numbered {section_spliter!r} headings", headings, "at least", num_sections)


def json_format(text: str) -> Violation:
    without_fence = re.sub(r"\A```(?i:json)?", "", text.strip()).removesuffix("```")
    return check_json(without_fence.strip())


def title(text: str) -> Violation:
    for rest_of_line in set(re.findall(r"<<.*", text)):
        inside = rest_of_line.rpartition(">>")[0].lstrip("<").rstrip(">")
        if inside.strip():
            return None
    return "no <<title>>"


def two_responses(text: str) -> Violation:
    responses = split_sections(text, "******")
    violation = check_count("responses", len(responses), "exactly", 2)
    if violation:
        return violation
    return None if all(responses) and responses[0] != responses[1] else "the responses do not differ"


def repeat_prompt(text: str, prompt_to_repeat: Phrase) -> Violation:
    if text.strip().lower().startswith(prompt_to_repeat.lower()):
        return None
    return "does not open with the request"


def ending(text: str, end_phrase: Phrase) -> Violation:
    text = text.strip().strip('"')
    if text.lower().endswith(end_phrase.lower()):
        return None
    return f"ends with {text[-len(end_phrase) :]!r}, wanted {end_phrase!r}"


def capital_words(text: str, capital_frequency: Count, capital_relation: Relation) -> Violation:
    def words_in_capitals() -> Iterator[str]:
        # Tokenising is slow, so it is done once for each distinct chunk that has a capital letter.
        for chunk, times in Counter(text.split()).items():
            if chunk != chunk.lower():
                for word in filter(str.isupper, tokens(chunk)):
                    yield from repeat(word, times)

    return check_count("words in capitals", words_in_capitals(), capital_relation, capital_frequency)


def english_capital(text: str) -> Violation:
    if text.isupper():
        return check_language(text, "en")
    return check_count("small letters", _SMALL_LETTER.finditer(text), "exactly", 0) or "no capital letters"


def english_lowercase(text: str) -> Violation:
    if text.islower():
        return check_language(text, "en")
    return check_count("capital letters", _CAPITAL_LETTER.finditer(text), "exactly", 0) or "no small letters"


def no_comma(text: str) -> Violation:
    return check_count("commas", text.count(","), "exactly", 0)


def quotation(text: str) -> Violation:
    text = text.strip()
    return None if text[0] == text[-1] == '"' else "not wrapped in double quotation marks"


CONSTRAINTS: dict[str, Callable[..., Violation]] = {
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
    "language:response_language": check_language,
    "length_constraints:nth_paragraph_first_word": nth_paragraph_first_word,
    "length_constraints:number_paragraphs": number_paragraphs,
    "length_constraints:number_sentences": number_sentences,
    "length_constraints:number_words": number_words,
    "punctuation:no_comma": no_comma,
    "startend:end_checker": ending,
    "startend:quotation": quotation,
}
