"""Splitting a decoded rollout into its prompt and its completion."""

from typing import Any

from rl_rewards.chat.align import completion_after
from rl_rewards.chat.learn_template import learn_template, with_own_tokens
from rl_rewards.chat.messages import Text, question
from rl_rewards.chat.templates import PLAIN, TEMPLATES, Template
from rl_rewards.chat.thinking import TAG, left_open
from rl_rewards.chat.tokenizers import load_tokenizer


class Transcripts:
    """Reads the built-in templates and, given a tokenizer or its name, that tokenizer's own."""

    def __init__(self, tokenizer: Any = None) -> None:
        self._templates = list(TEMPLATES.values())
        self.plain = PLAIN
        if tokenizer is not None:
            tokenizer = load_tokenizer(tokenizer)
            self.plain, *self._templates = (with_own_tokens(t, tokenizer) for t in (PLAIN, *self._templates))
            if tokenizer.chat_template:
                self._templates.insert(0, learn_template(tokenizer))

    def read_prompt(self, prompt: str) -> Text:
        """The messages of a templated prompt; any other as it is."""
        return self._as_messages(prompt, self._template_of(prompt))

    def split_after(self, prompt: str, query: str) -> tuple[Text, str]:
        """Only the prompt decides the template and the messages, since the policy did not write it."""
        template = self._template_of(prompt)
        if template is self.plain and self.is_templated(query):
            messages, completion = self.split(query)
            if question(messages).strip() == prompt.strip():  # the client sent the bare question
                return messages, completion
        completion = completion_after(prompt, query, template)
        return self._as_messages(prompt, template), template.without_ending(completion)

    def split(self, query: str) -> tuple[Text, str]:
        """With no prompt to go by, the completion is all that follows the first assistant header."""
        opening = self._opening(query)
        templates = [opening] if opening else self._templates
        headers = [(header, t) for t in templates for header in t.assistant_headers(query, most=1)]
        if not headers:
            return "", self.plain.without_ending(self.plain.without_opening(query))
        header, template = min(headers, key=lambda found: found[0].start())
        prompt = self._as_messages(query[: header.end()], template)
        return prompt, template.without_ending(query[header.end() :])

    def is_templated(self, text: str) -> bool:
        return self._opening(text) is not None

    def _opening(self, text: str) -> Template | None:
        return next((template for template in self._templates if template.opens(text)), None)

    def _template_of(self, prompt: str) -> Template:
        bare = (t for t in self._templates if t.bare_opening and t.assistant_headers(prompt, most=1))
        return self._opening(prompt) or next(bare, self.plain)

    def _as_messages(self, prompt: str, template: Template) -> Text:
        if template is self.plain:
            return template.without_opening(prompt)
        *earlier, last = template.messages(prompt) or [{"role": "user", "content": ""}]
        return earlier if last["role"] == "assistant" and _says_nothing(last["content"]) else [*earlier, last]


def _says_nothing(prefill: str) -> bool:
    """True also of the empty thought with which a template turns thinking off."""
    return not (TAG.sub("", prefill).strip() or left_open(prefill))
