"""RLVR-IFeval's `func_name` rows. They resemble IFEval's constraints, but most rules differ in detail."""

import re
from collections.abc import Callable
from typing import Literal

from rl_rewards.errors import excerpt
from rl_rewards.rewards.instructions import ifeval
from rl_rewards.rewards.instructions import text as cut
from rl_rewards.rewards.instructions.language import in_language
from rl_rewards.rewards.instructions.terms import (
    Count,
    Letter,
    Miss,
    Phrase,
    Phrases,
    Position,
    counted,
    unless,
)

Quantifier = Literal["at least", "at most", "around"]

_SENTENCE_GAP = re.compile(r"[.?!](?<!\w\.\w.)(?<![A-Z][a-z]\.)\s+(?=\S)")


def keywords(text: str, keyword_list: Phrases) -> Miss:
    return ifeval.existence(text, keyword_list)


def keyword_frequency(text: str, word: Phrase, N: Count) -> Miss:
    return counted(repr(word), cut.whole_words(text.lower(), word.lower()), "exactly", N)


def forbidden(text: str, forbidden_words: Phrases) -> Miss:
    used = [word for word in forbidden_words if word.lower() in text.lower()]
    return unless(not used, f"uses {excerpt(used)}")


def letter_frequency(text: str, letter: Letter, N: Count) -> Miss:
    return counted(repr(letter), text.count(letter), "exactly", N)


def paragraph_count(text: str, N: Count) -> Miss:
    return cut.paragraph_count(list(map(str.strip, text.split("* * *"))), N)


def word_count(text: str, N: Count, quantifier: Quantifier) -> Miss:
    return _quantified("words", len(text.split()), quantifier, N, slack=max(round(N * 0.1), 1))


def sentence_count(text: str, N: Count, quantifier: Quantifier) -> Miss:
    return _quantified("sentences", len(_SENTENCE_GAP.findall(text)) + 1, quantifier, N, slack=1)


def capital_words(text: str, N: Count, quantifier: Quantifier) -> Miss:
    found = re.finditer(r"\b[A-Z]+\b", text)
    return counted("words in capitals", found, "exactly" if quantifier == "around" else quantifier, N)


def paragraph_opening(text: str, N: Count, first_word: Phrase, i: Position) -> Miss:
    paragraphs = text.split("\n\n")
    opens = "".join(paragraphs[i - 1 : i]).lstrip().startswith(first_word)
    miss = counted("paragraphs", len(paragraphs), "exactly", N)
    return miss or unless(opens, f"paragraph {i} does not start with {first_word!r}")


def postscript(text: str, postscript_marker: Phrase) -> Miss:
    return unless(text.partition(postscript_marker)[2].strip(), f"no text after a {postscript_marker!r}")


def placeholders(text: str, N: Count) -> Miss:
    return ifeval.number_placeholders(text, N)


def bullets(text: str, N: Count) -> Miss:
    return counted("bullets", re.finditer(r"\n[^\S\n]*[*-]", "\n" + text), "exactly", N)


def title(text: str) -> Miss:
    return unless(any(">>" in rest for rest in re.findall(r"<<(.*)", text)), "no <<title>>")


def choice(text: str, options: Phrases) -> Miss:
    return unless(any(cut.has_word(text, option) for option in options), f"none of {excerpt(options)}")


def highlights(text: str, N: Count) -> Miss:
    return counted("highlights", re.finditer(r"\*[^*\n]*\*", text), "at least", N)


def sections(text: str, N: Count, section_splitter: Phrase) -> Miss:
    found = text.count(section_splitter) + (not text.startswith(section_splitter))
    return counted("sections", found, "exactly", N)


def repeat_prompt(text: str, original_prompt: Phrase) -> Miss:
    return unless(text.startswith(original_prompt), "does not open with the request")


def two_responses(text: str) -> Miss:
    responses = list(map(str.strip, text.split("******")))
    miss = counted("responses", len(responses), "exactly", 2)
    return miss or unless(responses[0] != responses[1], "the responses do not differ")


def uppercase(text: str) -> Miss:
    return unless(text == text.upper(), "not all in capitals")


def lowercase(text: str) -> Miss:
    return unless(text == text.lower(), "not all in lower case")


def ending(text: str, end_phrase: Phrase) -> Miss:
    return unless(text.endswith(end_phrase), f"ends with {text[-len(end_phrase) :]!r}, wanted {end_phrase!r}")


def _quantified(what: str, found: int, quantifier: Quantifier, wanted: int, slack: int) -> Miss:
    if quantifier != "around":
        return counted(what, found, quantifier, wanted)
    return counted(what, found, "at least", wanted - slack) or counted(what, found, "at most", wanted + slack)


CONSTRAINTS: dict[str, Callable[..., Miss]] = {
    "validate_choice": choice,
    "validate_end": ending,
    "validate_forbidden_words": forbidden,
    "validate_frequency_capital_words": capital_words,
    "validate_highlighted_sections": highlights,
    "validate_json_format": cut.json_fault,
    "validate_lowercase": lowercase,
    "validate_no_commas": ifeval.no_comma,
    "validate_paragraphs": paragraph_opening,
    "validate_placeholders": placeholders,
    "validate_quotation": ifeval.quotation,
    "validate_repeat_prompt": repeat_prompt,
    "validate_response_language": in_language,
    "validate_sections": sections,
    "validate_title": title,
    "validate_two_responses": two_responses,
    "validate_uppercase": uppercase,
    "validate_word_constraint": word_count,
    "verify_bullet_points": bullets,
    "verify_keyword_frequency": keyword_frequency,
    "verify_keywords": keywords,
    "verify_letter_frequency": letter_frequency,
    "verify_paragraph_count": paragraph_count,
    "verify_postscript": postscript,
    "verify_sentence_constraint": sentence_count,
}
