"""What a trainer's completions do not show, learnt from the policy's own template and token ids."""

from collections.abc import Mapping, Sequence
from typing import Any

from rl_rewards.chat import calls, harmony, thinking
from rl_rewards.chat.messages import Message, Text, as_messages, content, reasoning
from rl_rewards.errors import describe

_OPENERS = (*thinking.TAGS, *calls.OPENERS)
_MARKERS = (*thinking.TAGS, *calls.MARKERS, *harmony.TOKENS)


class Policy:
    """`processor` is a tokenizer, or holds one. `options` are those given to its `apply_chat_template`."""

    def __init__(self, processor: Any, options: Mapping[str, Any]) -> None:
        self._processor, self._options = processor, {**options, "tokenize": False}
        self._tokenizer = getattr(processor, "tokenizer", processor)
        if not hasattr(self._tokenizer, "added_tokens_decoder"):
            self._tokenizer = processor
        added = getattr(self._tokenizer, "added_tokens_decoder", None)
        special = {i: t.content for i, t in added.items() if t.special} if isinstance(added, Mapping) else {}
        # Decoding drops special tokens, and in some vocabularies the tags that we read are among them.
        self._not_markers = {i for i, token in special.items() if not any(token in tag for tag in _MARKERS)}
        self._lost_openers = {
            i for i, token in special.items() if token != "<|end|>" and _starts_a_tag(token)
        }
        self._prefills: dict[tuple[tuple[str, str], ...], str | None] = {}
        self.template_error: str | None = None  # why a prefill is not known

    def prefill(self, prompt: Text) -> str | None:
        """The thinking that the template opens after a prompt: "" for none, and None if that is not known."""
        if isinstance(prompt, str):
            return None
        key = tuple((message["role"], content(message)) for message in prompt)
        if key not in self._prefills:
            self._prefills[key] = self._render_prefill(prompt)
        return self._prefills[key]

    def as_generated(self, prompt: Text, completion: Text, ids: Sequence[int]) -> Text:
        """The completion, with the tags that decoding or parsing lost."""
        if not self._lost_openers.isdisjoint(ids) and _is_undivided(completion):
            text = self._decode(ids)
            return text if isinstance(completion, str) else [{**completion[0], "content": text}]
        if isinstance(prompt, str) or isinstance(completion, str) or not completion:
            return completion
        messages = list(completion)
        opened = thinking.left_open(self.prefill(prompt) or "")
        if opened and _shows_no_thinking(messages[0]) and opened.close in self._decode(ids):
            messages[0] = {**messages[0], "reasoning_content": ""}  # a parser drops an empty thought
        if len(messages) > 1 and _shows_no_thinking(last := messages[-1]):
            reopened = self.prefill([*prompt, *messages[:-1]])
            if reopened and thinking.left_open(self._decode(ids)):
                messages[-1] = {**last, "content": reopened + content(last)}
        return messages

    def _render_prefill(self, prompt: Sequence[Message]) -> str | None:
        try:
            text = self._processor.apply_chat_template(
                list(prompt), **{**self._options, "add_generation_prompt": True}
            )
            return thinking.prefill_ending(text) or _open_thought(text, content(prompt[-1]).strip())
        except Exception as error:  # a template is a program, and the trainer may have called it with more
            self.template_error = describe(error)
            return None

    def _decode(self, ids: Sequence[int]) -> str:
        kept = [token for token in ids if token not in self._not_markers]
        return self._tokenizer.decode(kept, skip_special_tokens=False)


def _starts_a_tag(token: str) -> bool:
    return any(tag.startswith(token) for tag in _OPENERS)


def _open_thought(rendered: str, last_message: str) -> str:
    """For a template that goes on to write the thought's first words."""
    added = rendered.rpartition(last_message)[2] if last_message and last_message in rendered else ""
    form = thinking.left_open(added)
    return added[added.rindex(form.open) :] if form else ""


def _is_undivided(completion: Text) -> bool:
    """Whether it is one turn that no parser has taken apart."""
    return [sorted(message) for message in as_messages(completion, "assistant")] == [["content", "role"]]


def _shows_no_thinking(message: Message) -> bool:
    is_reply = message["role"] == "assistant"
    return is_reply and reasoning(message) is None and not thinking.formats_in(content(message))
