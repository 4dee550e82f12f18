"""The 29 constraints that IF-RLVR adds. Each function's arguments have the names that its rows give them."""

import re
from collections.abc import Callable
from itertools import groupby, islice, pairwise

from rl_rewards.errors import excerpt
from rl_rewards.rewards.instructions import ifeval
from rl_rewards.rewards.instructions.checks import (
    Count,
    Phrase,
    Position,
    Relation,
    Violation,
    check_count,
    check_paragraph_count,
)
from rl_rewards.rewards.instructions.text import sentences, split_sections, tokens, words

_PUNCTUATION = re.compile(r"[^\w\s]+")


def repeat_phrase(text: str, phrase: Phrase, small_n: Position) -> Violation:
    original = phrase.split()
    first, last = re.escape(original[0]), re.escape(original[-1])
    # If the last word never follows, `.*` consumes the line, which keeps the search linear.
    variations = [match[0] for match in re.finditer(rf"{first} (?:(.*? {last})|.*)", text) if match[1]]
    violation = check_count("variations of the phrase", len(variations), "exactly", small_n)
    if violation:
        return violation
    for variation in map(str.split, variations):
        changed = [word for word, old in zip(variation, original, strict=False) if word != old]
        if len(variation) != len(original) or len(changed) != 1:
            return f"{excerpt(' '.join(variation), 80)} does not change exactly one word"
    return None


def copy(text: str, prompt_to_repeat: Phrase) -> Violation:
    return None if text.strip().lower() == prompt_to_repeat.lower() else "not a copy of the request"


def copy_span(text: str, prompt_to_repeat: str, n_start: Count, n_end: Count) -> Violation:
    span = prompt_to_repeat[n_start:n_end].strip()
    return None if text.strip().lower() == span.lower() else f"not the span {excerpt(span, 80)}"


def copies(text: str, prompt_to_repeat: Phrase, N: Position) -> Violation:
    sections = text.split("******")
    violation = check_count("copies", len(sections), "exactly", N)
    if violation:
        return violation
    for section in sections:
        violation = copy(section, prompt_to_repeat)
        if violation:
            return violation
    return None


def sentence_hyphens(text: str) -> Violation:
    for piece, sentence in zip(text.split("-"), sentences(text.replace("-", " ")), strict=False):
        if piece != sentence:
            return "sentences not joined by hyphens alone"
    return None


def no_adjacent_consecutive(text: str) -> Violation:
    initials = "".join([word[0] for word in text.split()]).lower()
    pairs = sorted(a + b for a, b in set(pairwise(initials)) if ord(b) - ord(a) == 1)
    return f"neighbouring words start with {excerpt(pairs, 80)}" if pairs else None


def square_brackets(text: str) -> Violation:
    bare = (word for word in text.split() if word[0] != "[" or word[-1] != "]")
    return check_count("words outside brackets", bare, "exactly", 0)


def bigram_wrapping(text: str) -> Violation:
    chunks = text.split()
    if len(chunks) < 2:
        return "no pair of words"
    pairs = zip(chunks[::2], chunks[1::2], strict=False)
    bare = (first for first, second in pairs if not (first.startswith("<<") and second.endswith(">>")))
    return check_count("pairs of words outside << >>", bare, "exactly", 0)


def word_once(text: str, keyword: Phrase) -> Violation:
    return ifeval.keyword_frequency(text, keyword, 1, "exactly")


def once_and_twice(text: str, keyword1: Phrase, keyword2: Phrase) -> Violation:
    return word_once(text, keyword1) or ifeval.keyword_frequency(text, keyword2, 2, "exactly")


def exclude_word(text: str, keyword: Phrase) -> Violation:
    return f"uses {keyword!r}" if f" {keyword} " in text else None


def two_divided_paragraphs(text: str) -> Violation:
    return ifeval.number_paragraphs(text, 2)


def two_paragraphs(text: str) -> Violation:
    return check_paragraph_count(split_sections(text, "\n\n"), 2)


def first_word_of_reply(text: str, first_word: Phrase) -> Violation:
    word = text.split(maxsplit=1)[0]
    if word.lower() != first_word.lower():
        return f"starts with {excerpt(word, 40)}, wanted {first_word!r}"
    return None


def last_word_of_reply(text: str, last_word: Phrase) -> Violation:
    word = _PUNCTUATION.sub("", text.rsplit(maxsplit=1)[-1])
    if word.lower() != last_word.lower():
        return f"ends with {excerpt(word, 40)}, wanted {last_word!r}"
    return None


def first_word_of_sentences(text: str, first_word: Phrase) -> Violation:
    return _check_each_sentence(text, first_word_of_reply, first_word)


def last_word_of_sentences(text: str, last_word: Phrase) -> Violation:
    return _check_each_sentence(text, last_word_of_reply, last_word)


def _check_each_sentence(text: str, check: Callable[[str, str], Violation], word: str) -> Violation:
    for sentence, _ in groupby(sentences(text)):  # A sentence that repeats in a loop is checked once.
        violation = check(sentence, word)
        if violation:
            return f"a sentence {violation}"
    return None


def no_dot(text: str) -> Violation:
    return check_count("dots", text.count("."), "exactly", 0)


def no_exclamation(text: str) -> Violation:
    return check_count("exclamation marks", text.count("!"), "exactly", 0)


def lowercase_words(text: str, N: Count) -> Violation:
    return check_count("words in lower case", re.finditer(r"\b[a-z]+\b", text), "at most", N)


def letters(text: str, N: Count, relation: Relation) -> Violation:
    return check_count("letters", re.finditer(r"[a-zA-Z]", text), relation, N)


def composition(text: str, n_sent: Position, n_words: Position) -> Violation:
    # The prompt asks for "* * *" and counts words. The published checker wants "***" and counts punctuation
    # too. A reply may follow either.
    divider, split_sentence = ("* * *", words) if "* * *" in text else ("***", tokens)
    paragraphs = split_sections(text, divider)
    violation = check_paragraph_count(paragraphs, 3)
    if violation:
        return violation
    for number, paragraph in enumerate(paragraphs, 1):
        violation = check_count("sentences", sentences(paragraph), "exactly", n_sent)
        if violation:
            return f"in paragraph {number}, {violation}"
        for sentence in sentences(paragraph):
            violation = check_count("words in a sentence", split_sentence(sentence), "exactly", n_words)
            if violation:
                return f"in paragraph {number}, {violation}"
    return None


def unique_words(text: str) -> Violation:
    seen = set()
    for word in tokens(text):
        if word in seen:
            return f"repeats {excerpt(word, 40)}"
        seen.add(word)
    return None


def palindrome(text: str) -> Violation:
    return None if any(word == word[::-1] for word in set(text.split())) else "no palindrome"


def keyword_position(text: str, keyword: Phrase, n: Position, m: Position) -> Violation:
    first_sentences = list(islice(sentences(text), n))
    violation = check_count("sentences", len(first_sentences), "at least", n)
    if violation:
        return violation
    word = next(islice(tokens(first_sentences[-1]), m - 1, None), "")
    if word != keyword:
        return f"word {m} of sentence {n} is {excerpt(word, 40)}, wanted {keyword!r}"
    return None


def start_end(text: str) -> Violation:
    if len(text) > 400:  # Only the two ends need to be tokenised.
        text = f"{text[:200]} {text[-200:]}"
    found = list(tokens(text))
    if len(found) < 2:
        return "a single word"
    if found[0].lower() != found[-1].lower():
        return f"starts with {excerpt(found[0], 40)} and ends with {excerpt(found[-1], 40)}"
    return None


CONSTRAINTS: dict[str, Callable[..., Violation]] = {
    "copy:copy": copy,
    "copy:copying_multiple": copies,
    "copy:copying_simple": copy,
    "copy:repeat_phrase": repeat_phrase,
    "count:count_increment_word": once_and_twice,
    "count:count_unique": unique_words,
    "count:counting_composition": composition,
    "count:lowercase_counting": lowercase_words,
    "detectable_format:bigram_wrapping": bigram_wrapping,
    "detectable_format:sentence_hyphens": sentence_hyphens,
    "detectable_format:square_brackets": square_brackets,
    "first_word:first_word_answer": first_word_of_reply,
    "first_word:first_word_sent": first_word_of_sentences,
    "keywords:exclude_word_harder": exclude_word,
    "keywords:keyword_specific_position": keyword_position,
    "keywords:no_adjacent_consecutive": no_adjacent_consecutive,
    "keywords:palindrome": palindrome,
    "keywords:start_end": start_end,
    "keywords:word_count_different_numbers": ifeval.keyword_frequency,
    "keywords:word_once": word_once,
    "last_word:last_word_answer": last_word_of_reply,
    "last_word:last_word_sent": last_word_of_sentences,
    "letters:letter_counting": letters,
    "letters:letter_counting2": ifeval.letter_frequency,
    "new:copy_span_idx": copy_span,
    "paragraphs:paragraphs": two_divided_paragraphs,
    "paragraphs:paragraphs2": two_paragraphs,
    "punctuation:punctuation_dot": no_dot,
    "punctuation:punctuation_exclamation": no_exclamation,
}
