"""Splitting a decoded rollout into its prompt and its completion.

A *query*, in OpenRLHF's word, is the text that was decoded from the prompt's tokens and the completion's.
"""

import re
import unicodedata
from typing import Any, NamedTuple

from rl_rewards.chat.messages import Text, question
from rl_rewards.chat.tags import NO_TAGS, Tags
from rl_rewards.chat.templates import (
    PLAIN,
    TEMPLATES,
    Template,
    common_prefix_length,
    learn_template,
    with_tokens_of,
)
from rl_rewards.chat.thinking import TAG, left_open
from rl_rewards.chat.tokenizers import load_tokenizer
from rl_rewards.errors import UsageError, excerpt

_MAX_ENDING_CHARS = 400
_MIN_OVERLAP_CHARS = 4  # Fewer characters could match by chance.
# This matches a closing tag or a special token at the end of a text: "</answer>", "[/ANSWER]", "<|return|>".
_LAST_TAG = re.compile(r"(?:</[^\s<>]{1,60}>|\[/[^\s\[\]]{1,60}\]|<[^\s<>]{1,60}[|｜]>)\Z")


class Split(NamedTuple):
    prompt: Text
    completion: str
    truncated: bool | None


class Transcripts:
    """Reads the built-in templates and, given a tokenizer or its name, that tokenizer's own template."""

    def __init__(self, tokenizer: Any = None, tags: Tags = NO_TAGS) -> None:
        self.plain = PLAIN
        self._closing_tags = tuple(pair.close for pair in tags if pair)
        self._templates = list(TEMPLATES.values())
        if tokenizer is not None:
            tokenizer = load_tokenizer(tokenizer)
            self.plain = with_tokens_of(tokenizer, PLAIN)
            self._templates = [with_tokens_of(tokenizer, template) for template in self._templates]
            if tokenizer.chat_template:
                self._templates.insert(0, learn_template(tokenizer))

    def read_prompt(self, prompt: str) -> Text:
        """Return the messages of a templated prompt, or the text of any other prompt."""
        return self._parse_prompt(prompt, self._template_of(prompt))

    def split_after(self, prompt: str, query: str) -> Split:
        """Return the parsed prompt, and the completion that follows it in the query.

        Only the prompt decides the template and the messages, because the policy did not write it.
        """
        template = self._template_of(prompt)
        if template is self.plain and self.is_templated(query):
            split = self.split(query)
            if question(split.prompt).strip() == prompt.strip():  # The client sent the bare question.
                return split
        generated = _text_after_prompt(prompt, query, template)
        return self.read_ending(self._parse_prompt(prompt, template), generated, template)

    def split_generated(self, prompt: str, generated: str) -> Split:
        """Do as `split_after` does, for a caller that has the two texts apart."""
        template = self._template_of(prompt)
        return self.read_ending(self._parse_prompt(prompt, template), generated, template)

    def split(self, query: str) -> Split:
        """Split a query whose prompt is not known. The completion follows the first assistant header."""
        known_template = self._template_that_starts(query)
        candidates = []
        for template in [known_template] if known_template else self._templates:
            for header in template.assistant_headers(query, max_count=1):
                candidates.append((header, template))
        if not candidates:
            return self.read_ending("", self.plain.without_opening(query), self.plain)
        header, template = min(candidates, key=lambda candidate: candidate[0].start())
        prompt, completion = query[: header.end()], query[header.end() :]
        return self.read_ending(self._parse_prompt(prompt, template), completion, template)

    def read_ending(self, prompt: Text, generated: str, template: Template) -> Split:
        """Take the end token off what was generated. Its absence shows that the reply was cut off."""
        completion = template.without_ending(generated)
        if len(completion) < len(generated):
            return Split(prompt, completion, truncated=False)
        if template is self.plain:
            return Split(prompt, completion, truncated=None)  # A client may send such a text with no tokens.
        # A stop string leaves no end token either, and it is nearly always a closing tag.
        ending = completion[-_MAX_ENDING_CHARS:].rstrip()
        has_stopped = ending.endswith(self._closing_tags) or bool(_LAST_TAG.search(ending))
        return Split(prompt, completion, truncated=not has_stopped)

    def end_token(self, prompt: str) -> str:
        """Return the token that ends a reply to a rendered prompt, or "" if no known template rendered it."""
        template = self._template_of(prompt)
        return "" if template is self.plain else template.message_ends[0]

    def is_templated(self, text: str) -> bool:
        """Tell whether the text starts with the header of a known template."""
        return self._template_that_starts(text) is not None

    def _template_that_starts(self, text: str) -> Template | None:
        for template in self._templates:
            if template.starts_with_header(text):
                return template
        return None

    def _template_of(self, prompt: str) -> Template:
        known_template = self._template_that_starts(prompt)
        if known_template:
            return known_template
        for template in self._templates:
            if template.allows_leading_text and template.assistant_headers(prompt, max_count=1):
                return template
        return self.plain

    def _parse_prompt(self, prompt: str, template: Template) -> Text:
        if template is self.plain:
            return template.without_opening(prompt)
        messages = template.messages(prompt) or [{"role": "user", "content": ""}]
        if messages[-1]["role"] == "assistant" and _is_empty_prefill(messages[-1]["content"]):
            messages.pop()
        return messages


def _is_empty_prefill(prefill: str) -> bool:
    """Tell whether a prefill is blank, or only the empty thought with which a template turns thinking off."""
    if not prefill:
        return True
    return not TAG.sub("", prefill).strip() and not left_open(prefill)


def _text_after_prompt(prompt: str, query: str, template: Template) -> str:
    """Return what follows the prompt in the query.

    The query may be padded, may have lost the start of a long prompt, and may be spelt a little differently.
    The search works from the start, so that a copy of the prompt in the completion does not mislead it.
    """
    if query.startswith(prompt):
        return query[len(prompt) :]

    prompt = template.without_opening(prompt)
    # A cut in the middle of a character decodes as U+FFFD.
    query = template.without_opening(query).lstrip("\ufffd")
    if query.startswith(prompt):
        return query[len(prompt) :]

    # Decoding can change white space, and a tokenizer may normalise Unicode.
    compact_query = _without_spaces(query)
    spellings = [prompt, unicodedata.normalize("NFC", prompt), unicodedata.normalize("NFKC", prompt)]
    for spelling in dict.fromkeys(spellings):
        overlap = _overlap_length(_without_spaces(spelling), compact_query)
        if overlap:
            trailing_spaces = prompt[len(prompt.rstrip()) :]
            return _skip_visible_characters(query, overlap).removeprefix(trailing_spaces)

    completion = _text_after_matching_header(prompt, query, template)
    if completion is not None:
        return completion
    if prompt in query:  # The query starts with padding that we do not know.
        return query.partition(prompt)[2]
    raise UsageError(
        f"the prompt {excerpt(prompt, 120)} cannot be found in its query {excerpt(query, 120)}, so the "
        "completion cannot be told from it. Send each prompt as it stands in its query. If the trainer cuts "
        "long prompts short, raise its limit; if decoding changes special tokens, see --tokenizer."
    )


def _without_spaces(text: str) -> str:
    return "".join(text.split())


def _overlap_length(prompt: str, query: str) -> int:
    """Return the length of the longest suffix of the prompt that the query starts with."""
    tail = prompt[-_MIN_OVERLAP_CHARS:]
    if not tail:
        return 0
    position = query.rfind(tail, 0, len(prompt))
    while position >= 0:
        length = position + len(tail)
        if prompt.endswith(query[:length]):
            return length
        position = query.rfind(tail, 0, length - 1)
    return 0


def _skip_visible_characters(text: str, count: int) -> str:
    """Return what follows the first `count` characters that are not white space."""
    for word in re.finditer(r"\S+", text):
        if count <= len(word[0]):
            return text[word.start() + count :]
        count -= len(word[0])
    return ""


def _text_after_matching_header(prompt: str, query: str, template: Template) -> str | None:
    """Find the completion by the prompt's last assistant header, for a prompt that decoding has changed.

    The matching header in the query is the one whose preceding text agrees longest with the prompt's.
    """
    prompt_headers = template.assistant_headers(prompt, max_count=len(prompt))
    query_headers = template.assistant_headers(query, max_count=len(prompt_headers))
    if not query_headers:
        return None
    last_header = prompt_headers[-1]
    prompt_backwards = prompt[: last_header.start()][::-1]

    def agreement(header: re.Match[str]) -> int:
        return common_prefix_length(prompt_backwards, query[: header.start()][::-1])

    best_header = max(query_headers, key=agreement)
    prefill = prompt[last_header.end() :]
    return query[best_header.end() :].removeprefix(prefill)
