"""Loading a tokenizer, and asking the policy's tokenizer for what a trainer's completions do not show."""

from collections.abc import Mapping, Sequence
from os import PathLike, fspath
from typing import Any

from rl_rewards.chat import call_syntax, thinking
from rl_rewards.chat.messages import Message, Text, as_messages, content, reasoning
from rl_rewards.chat.turns import HARMONY_TOKENS
from rl_rewards.errors import UsageError, describe, require

_STARTING_TAGS = (*thinking.TAGS, *call_syntax.OPENING_TAGS)
_ALL_TAGS = (*thinking.TAGS, *call_syntax.ALL_TAGS, *HARMONY_TOKENS)


def load_tokenizer(source: Any, *, revision: str | None = None, trust_remote_code: bool = False) -> Any:
    """Load a tokenizer by its name or folder. A tokenizer that is already loaded is returned as it is."""
    if not isinstance(source, str | PathLike):
        return source
    transformers = require("transformers", "tokenizers")
    name = fspath(source)
    fix = "Set tokenizer= to the name or folder of the one that the model was trained with"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            name, revision=revision, trust_remote_code=trust_remote_code
        )
    except Exception as error:
        raise UsageError(f"cannot load the tokenizer of '{name}'. {fix}. ({error})") from error
    # For a folder with no tokenizer files, transformers makes up a tokenizer with no vocabulary.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise UsageError(f"'{name}' has no tokenizer. {fix}")
    return tokenizer


class Policy:
    """Recovers what a trainer's completions do not show, from the policy's chat template and token ids.

    Args:
        processor: The policy's tokenizer, or a processor that holds one.
        options: What the trainer passes to the processor's `apply_chat_template`.

    Attributes:
        template_error: Why the template could not be rendered, if a prefill is unknown for that reason.
    """

    def __init__(self, processor: Any, options: Mapping[str, Any]) -> None:
        self._processor = processor
        self._options = {**options, "tokenize": False, "add_generation_prompt": True}
        self._tokenizer = getattr(processor, "tokenizer", processor)
        if not hasattr(self._tokenizer, "added_tokens_decoder"):
            self._tokenizer = processor
        self._prefills: dict[tuple[tuple[str, str], ...], str | None] = {}
        self.template_error: str | None = None

        # A trainer decodes without special tokens, and in some vocabularies our tags are special tokens.
        self._lost_tag_ids: set[int] = set()  # Each of these special tokens starts a tag.
        self._ids_to_skip: set[int] = set()  # These special tokens are no part of any tag.
        added_tokens = getattr(self._tokenizer, "added_tokens_decoder", None)
        if not isinstance(added_tokens, Mapping):
            return
        for token_id, token in added_tokens.items():
            if not token.special:
                continue
            if not any(token.content in tag for tag in _ALL_TAGS):
                self._ids_to_skip.add(token_id)
            # <|end|> starts harmony's closing tag, but other models end every turn with it.
            if token.content != "<|end|>" and any(tag.startswith(token.content) for tag in _STARTING_TAGS):
                self._lost_tag_ids.add(token_id)

    def prefill(self, prompt: Text) -> str | None:
        """Return the thinking that the template opens after a prompt: "" for none, or None if unknown."""
        if isinstance(prompt, str):
            return None
        key = tuple((message["role"], content(message)) for message in prompt)
        if key not in self._prefills:
            try:
                self._prefills[key] = self._render_prefill(prompt)
            except Exception as error:  # A template is a program, and may need arguments that we lack.
                self.template_error = describe(error)
                self._prefills[key] = None
        return self._prefills[key]

    def as_generated(self, prompt: Text, completion: Text, ids: Sequence[int]) -> Text:
        """Return the completion with the tags that decoding or parsing lost."""
        if not self._lost_tag_ids.isdisjoint(ids) and _is_one_unparsed_turn(completion):
            text = self._decode(ids)
            return text if isinstance(completion, str) else [{**completion[0], "content": text}]
        if isinstance(prompt, str) or isinstance(completion, str) or not completion:
            return completion

        messages = list(completion)
        opened = thinking.left_open(self.prefill(prompt) or "")
        if opened and _is_reply_without_thinking(messages[0]) and opened.close in self._decode(ids):
            # The policy closed the thinking at once, and the parser dropped the empty thought.
            messages[0] = {**messages[0], "reasoning_content": ""}

        last = messages[-1]
        if len(messages) > 1 and _is_reply_without_thinking(last):
            last_prefill = self.prefill([*prompt, *messages[:-1]])
            if last_prefill and thinking.left_open(self._decode(ids)):
                # The template opened the last turn of a tool loop too, and the policy never closed it.
                messages[-1] = {**last, "content": last_prefill + content(last)}
        return messages

    def _render_prefill(self, prompt: Sequence[Message]) -> str:
        rendered = self._processor.apply_chat_template(list(prompt), **self._options)
        prefill = thinking.prefill_ending(rendered)
        if prefill:
            return prefill
        # Some templates go on past the tag, and write the first words of the thought.
        last_message = content(prompt[-1]).strip()
        if not last_message or last_message not in rendered:
            return ""
        added = rendered.rpartition(last_message)[2]
        opened = thinking.left_open(added)
        return added[added.rindex(opened.open) :] if opened else ""

    def _decode(self, ids: Sequence[int]) -> str:
        kept = [token_id for token_id in ids if token_id not in self._ids_to_skip]
        return self._tokenizer.decode(kept, skip_special_tokens=False)


def _is_one_unparsed_turn(completion: Text) -> bool:
    messages = as_messages(completion, "assistant")
    return len(messages) == 1 and sorted(messages[0]) == ["content", "role"]


def _is_reply_without_thinking(message: Message) -> bool:
    if message["role"] != "assistant":
        return False
    return reasoning(message) is None and not thinking.thinking_tags(content(message))
