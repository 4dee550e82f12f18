"""Loading a tokenizer, and asking the policy's tokenizer for what a trainer's completions do not show."""

from collections.abc import Mapping, Sequence
from os import PathLike, fspath
from typing import Any, NamedTuple

from rl_rewards.chat import thinking
from rl_rewards.chat.clues import tags_shown_by
from rl_rewards.chat.markers import tags_in_replies
from rl_rewards.chat.messages import Message, Text, as_messages, content, reasoning
from rl_rewards.chat.quoting import replace_surrogates
from rl_rewards.chat.rollout import Rollout
from rl_rewards.chat.tags import NO_TAGS, Tags
from rl_rewards.errors import UsageError, describe, require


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


class Opening(NamedTuple):
    """What a chat template shows of a reply before the policy writes it."""

    prefill: str | None  # This is the thinking that it opens: "" for none, or None if that is unknown.
    tags: Tags = NO_TAGS  # These are a format that could be ordinary text, if the template asks for one.


class Policy:
    """Recovers what a trainer's completions do not show, from the policy's chat template and token ids.

    Args:
        processor: The policy's tokenizer, or a processor that holds one.
        options: What the trainer passes to the processor's `apply_chat_template`.
        tags: The policy's own markup.

    Attributes:
        template_error: Why the template could not be rendered, if a prefill is unknown for that reason.
    """

    def __init__(self, processor: Any, options: Mapping[str, Any], tags: Tags = NO_TAGS) -> None:
        self._processor, self._tags = processor, tags
        self._options = {**options, "tokenize": False}
        self._tokenizer = getattr(processor, "tokenizer", processor)
        if not hasattr(self._tokenizer, "added_tokens_decoder"):
            self._tokenizer = processor
        self._openings: dict[tuple[tuple[str, str], ...], Opening] = {}
        self.template_error: str | None = None

        # A trainer decodes without special tokens, and in some vocabularies our tags are special tokens.
        self._tag_ids: set[int] = set()
        self._other_special_ids: set[int] = set()
        added_tokens = getattr(self._tokenizer, "added_tokens_decoder", None)
        all_tags = "\0".join(tags_in_replies(tags))
        for token_id, token in added_tokens.items() if isinstance(added_tokens, Mapping) else ():
            if token.special:
                (self._tag_ids if token.content in all_tags else self._other_special_ids).add(token_id)

    def render(self, messages: Sequence[Message], **options: Any) -> str:
        return self._processor.apply_chat_template(list(messages), **self._options | options)

    def opening(self, prompt: Text) -> Opening:
        if isinstance(prompt, str):
            return Opening(None)
        key = tuple((message["role"], content(message)) for message in prompt)
        if key not in self._openings:
            try:
                self._openings[key] = self.opening_in(prompt, self.render(prompt, add_generation_prompt=True))
            except Exception as error:  # A template is a program, and may need arguments that we lack.
                self.template_error = describe(error)
                self._openings[key] = Opening(None)
        return self._openings[key]

    def opening_in(self, prompt: Sequence[Message], rendered: str) -> Opening:
        """Return the opening of a prompt that has been rendered already."""
        return Opening(self._prefill(prompt, rendered), tags_shown_by(rendered))

    def ends_turn(self, ids: Sequence[int]) -> bool:
        """Tell whether the last token ends a turn. Any special token but a tag does, where it comes last."""
        if not ids or ids[-1] not in self._tag_ids:
            return bool(ids) and ids[-1] in self._other_special_ids
        return self._decode(ids[-1:]) == "<|end|>"

    def as_generated(self, prompt: Text, completion: Text, ids: Sequence[int]) -> Text:
        """Return the completion with the tags that decoding or parsing lost."""
        if self._has_lost_tags(ids) and _is_one_unparsed_turn(completion):
            text = self._decode(ids)
            return text if isinstance(completion, str) else [{**completion[0], "content": text}]
        if isinstance(prompt, str) or isinstance(completion, str) or not completion:
            return completion

        messages = list(completion)
        opened = self._left_open(self.opening(prompt).prefill or "")
        if opened and self._lacks_thinking(messages[0]) and opened.close in self._decode(ids):
            # The policy closed the thinking at once, and the parser dropped the empty thought.
            messages[0] = {**messages[0], "reasoning_content": ""}

        last = messages[-1]
        if len(messages) > 1 and self._lacks_thinking(last):
            # A template may raise on a call that the policy wrote, and that must not stop the run.
            error = self.template_error
            last_prefill = self.opening([*prompt, *messages[:-1]]).prefill
            if last_prefill is None:
                last_prefill = self.opening(prompt).prefill
            self.template_error = error
            if last_prefill and self._left_open(self._decode(ids)):
                # The template opened the last turn of a tool loop too, and the policy never closed it.
                messages[-1] = {**last, "content": last_prefill + content(last)}
        return messages

    def count_written(self, completion: Sequence[Message]) -> int:
        """Count the tokens of the policy's own messages, each with its end token."""
        text = replace_surrogates(Rollout("", completion, "").written, "?")
        turns = sum(message["role"] == "assistant" for message in completion)
        return len(self._tokenizer.encode(text, add_special_tokens=False)) + turns

    def _has_lost_tags(self, ids: Sequence[int]) -> bool:
        # Some models end every turn with <|end|>, which is also a part of harmony's tags.
        return not self._tag_ids.isdisjoint(ids[:-1] if self.ends_turn(ids) else ids)

    def _prefill(self, prompt: Sequence[Message], rendered: str) -> str:
        prefill = thinking.prefill_ending(rendered, self._tags.thinking_format)
        if prefill:
            return prefill
        # Some templates go on past the tag, and write the first words of the thought.
        last_message = content(prompt[-1]).strip()
        if not last_message or last_message not in rendered:
            return ""
        added = rendered.rpartition(last_message)[2]
        opened = self._left_open(added)
        return added[added.rindex(opened.open) :] if opened else ""

    def _left_open(self, text: str) -> thinking.ThinkingFormat | None:
        return thinking.left_open(text, self._tags.thinking_format)

    def _lacks_thinking(self, message: Message) -> bool:
        if message["role"] != "assistant" or reasoning(message) is not None:
            return False
        return Rollout("", content(message), "", self._tags).turns[0].thinking is None

    def _decode(self, ids: Sequence[int]) -> str:
        kept = [token_id for token_id in ids if token_id not in self._other_special_ids]
        return self._tokenizer.decode(kept, skip_special_tokens=False)


def _is_one_unparsed_turn(completion: Text) -> bool:
    messages = as_messages(completion, "assistant")
    return len(messages) == 1 and sorted(messages[0]) == ["content", "role"]
