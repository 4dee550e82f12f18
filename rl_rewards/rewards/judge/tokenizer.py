"""Turns a local judge's prompts and labels into tokens, and shortens a prompt until it fits."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from rl_rewards.chat.thinking import TAG, left_open, prefill_ending
from rl_rewards.errors import RewardError, UsageError
from rl_rewards.models.checkpoint import Checkpoint
from rl_rewards.models.pictures import Picture, PicturePrompt
from rl_rewards.models.processor import (
    CannotSee,
    PictureTokenizer,
    chat_template_of,
    load_processor,
    placeholder_id,
)
from rl_rewards.models.tokenizer import Tokenizer, tokenizer_of
from rl_rewards.rewards.judge.labels import Labels
from rl_rewards.rewards.judge.prompts import DOES_NOT_FIT, Cuts, Messages, Prompt, PromptFormat
from rl_rewards.rewards.judge.reasoning import (
    NO_THINKING,
    TRIAL_CHAT,
    ask_for_verdict,
    find_verdict,
    starts_with_thinking,
    thinking_judge_error,
)

Ids = list[int] | PicturePrompt

# If a prompt is too long, pictures from tools are left out before they squeeze its text below this share.
_MIN_TEXT_SHARE = 0.25


class Pictures(NamedTuple):
    """A prompt's pictures: the row's own, and those that tools returned to each reply."""

    asked: Sequence[Picture] = ()
    returned: Sequence[Sequence[Picture]] = ()


class Encoded(NamedTuple):
    """A prompt's tokens, with the note on how it was cut to fit, and all the pictures that it came with."""

    ids: Ids
    note: str
    pictures: Pictures


class DoesNotFit(RewardError):
    """A prompt is too long for the judge, however far it is cut."""


class _LabelTokens(NamedTuple):
    labels: Labels  # These are split by the model's tokenizer.
    texts: dict[int, str]  # This has each token whose probability counts for a label.
    prefix_ids: dict[str, list[int]]  # The next token is read after "" and after each ambiguous prefix.


class JudgeTokenizer:
    """Building it loads files, and its methods block. `images` is the judge's setting.

    Attributes:
        why_blind: The reason that the model cannot be shown pictures, or None if it can.
    """

    def __init__(
        self, checkpoint: Checkpoint, max_length: int, reasoning_tokens: int, images: bool | None
    ) -> None:
        self.model = checkpoint.name
        self.reasoning_tokens = reasoning_tokens
        self._max_length = max_length
        self.why_blind: str | None = None
        self._load_tokenizers(checkpoint)
        if images and self.why_blind:
            raise UsageError(f"Judge: images is True, but {self.why_blind}")
        if images is False:
            self.why_blind = "images is False"
        if not self._tokenizer.has_template:
            raise UsageError(f"'{checkpoint.name}' has no chat template; a judge must be a chat model")
        self._trial_prompt = self._tokenizer.render(TRIAL_CHAT, add_generation_prompt=True, **NO_THINKING)
        if starts_with_thinking(self._trial_prompt) and not reasoning_tokens:
            raise thinking_judge_error(self.model)
        self.trial_ids = self._tokenizer.encode(self._trial_prompt, add_bos=True)
        self._end_of_thinking = self._find_end_of_thinking()
        size = min(len(self._tokenizer.inner), checkpoint.config.get_text_config().vocab_size)
        self._vocabulary = [self.decode([token]) for token in range(size)]
        self.label_tokens = functools.cache(self._find_label_tokens)

        config = checkpoint.json("generation_config.json") or checkpoint.raw_config
        stated = config.get("eos_token_id")
        stated_ids = stated if isinstance(stated, list) else [stated]
        self.stop_ids: list[int] = sorted({*stated_ids, self._tokenizer.inner.eos_token_id} - {None})

    def _load_tokenizers(self, checkpoint: Checkpoint) -> None:
        inner = tokenizer_of(checkpoint)
        try:
            processor = load_processor(checkpoint)
        except CannotSee as reason:
            self._tokenizer = Tokenizer(inner)
            self.why_blind = str(reason)
            return
        inner.chat_template = inner.chat_template or chat_template_of(processor)  # LLaVA's is only there.
        # In Gemma 3, the token for a picture's embeddings differs from the template's placeholder.
        image_ids = {placeholder_id(processor), getattr(checkpoint.config, "image_token_id", None)}
        self._tokenizer = Tokenizer(
            inner, [token for token in inner.added_tokens_decoder if token in image_ids]
        )
        try:
            self._picture_tokenizer = PictureTokenizer(checkpoint.name, processor, self._tokenizer)
        except CannotSee as reason:
            self.why_blind = str(reason)

    def check_fits(self, prompt_format: PromptFormat, labels: Labels) -> None:
        """Raise if the template leaves no room for the judge's reply even with its fields empty."""
        ids = self._encode_chat(prompt_format.messages({}, {}), (), self.reasoning_tokens)
        if not self._has_room(ids, labels, self.reasoning_tokens):
            raise UsageError(
                f"the judge takes {self._max_length} tokens, too few for its template and reasoning_tokens"
            )

    def encode(self, prompt: Prompt, pictures: Pictures) -> Encoded:
        """Return a prompt's tokens, shortened until the judge's reply has room."""
        return self._shorten_to_fit(prompt, pictures, prompt.messages, self.reasoning_tokens)

    def encode_up_to_verdict(self, prompt: Prompt, encoded: Encoded, reasoning: list[int]) -> Encoded:
        """Return the tokens that the verdict follows. Reasoning with no clear verdict gets a second turn."""
        labels = self.label_tokens(prompt.labels).labels
        is_cut_off = len(reasoning) >= self.reasoning_tokens
        position = None if is_cut_off else find_verdict(self._token_texts(reasoning), labels)
        if position is not None:
            return encoded._replace(ids=encoded.ids + reasoning[:position])
        text = self.decode(reasoning)

        def with_second_turn(cuts: Cuts) -> Messages:
            return ask_for_verdict(prompt.messages(cuts), text, labels)

        begun_reply = self._end_of_thinking or self._empty_thought(text)
        return self._shorten_to_fit(prompt, encoded.pictures, with_second_turn, 0, begun_reply)

    def with_room_for(self, count: int, ids: Ids) -> Ids | None:
        """Return the tokens, without as many from the text's middle as `count` more would need.

        The result is None if pictures leave too little text for that.
        """
        excess = len(ids) + count - self._max_length
        if excess <= 0:
            return ids
        text = list(ids.rest) if isinstance(ids, PicturePrompt) else ids
        start = max((len(text) - excess) // 2, 1)
        kept = text[:start] + text[start + excess :]
        if not isinstance(ids, PicturePrompt):
            return kept
        return replace(ids, rest=tuple(kept)) if excess < len(text) else None

    def _shorten_to_fit(
        self,
        prompt: Prompt,
        pictures: Pictures,
        messages: Callable[[Cuts], Messages],
        reasoning_tokens: int,
        begun_reply: str = "",
    ) -> Encoded:
        """Return the fullest version of the chat that leaves room for the reply. No picture is ever cut."""
        picture_count = len(pictures.asked) + sum(map(len, pictures.returned))
        for shown in self._pictures_to_try(pictures):
            for cuts in prompt.cuts_to_try():
                ids = self._encode_chat(messages(cuts), shown, reasoning_tokens, begun_reply)
                if self._has_room(ids, prompt.labels, reasoning_tokens):
                    left_out = picture_count - len(shown)
                    notes = [
                        prompt.describe(cuts),
                        left_out and f"{left_out} of the tools' pictures left out",
                    ]
                    return Encoded(ids, "; ".join(note for note in notes if note), pictures)
                if isinstance(ids, PicturePrompt) and len(shown) > len(pictures.asked):
                    text_share = 1 - len(ids.opening.ids) / self._max_length
                    if text_share < _MIN_TEXT_SHARE:
                        break
        if isinstance(ids, PicturePrompt):
            raise DoesNotFit(
                f"the row's pictures take {len(ids.opening.ids):,} of the judge's {self._max_length:,} "
                "tokens, which leaves too few for the text. Raise max_length, or use fewer or smaller ones"
            )
        raise DoesNotFit(DOES_NOT_FIT)

    def _pictures_to_try(self, pictures: Pictures) -> Iterator[list[Picture]]:
        """Yield the pictures to show, each time without the oldest that a reply's tools returned.

        The policy decides what its tools return, so neither their number nor their shape may fail a sample.
        """
        usable = [
            [each for each in returned if self._picture_tokenizer.takes(each)]
            for returned in pictures.returned
        ]
        for count in range(max(map(len, usable), default=0), 0, -1):
            yield [*pictures.asked, *(each for returned in usable for each in returned[-count:])]
        yield list(pictures.asked)

    def _find_end_of_thinking(self) -> str:
        """Return the text that skips the thinking which the chat template starts, or "" if it starts none."""
        if not starts_with_thinking(self._trial_prompt):
            return ""
        reply = {"role": "assistant", "content": "SLOT"}
        answered = self._tokenizer.render([*TRIAL_CHAT, reply], **NO_THINKING)
        if answered.startswith(self._trial_prompt):  # The template shows how it writes a reply with none.
            return answered.removeprefix(self._trial_prompt).partition("SLOT")[0]
        thinking = left_open(prefill_ending(self._trial_prompt) or "")
        return f"\n{thinking.close}\n\n" if thinking else ""

    def _empty_thought(self, reasoning: str) -> str:
        """Return an empty thought for a judge that opened one itself and has no switch for that, or ""."""
        opening = TAG.match(reasoning.lstrip())
        thinking = left_open(opening[0]) if opening else None
        has_switch = self._trial_prompt != self._tokenizer.render(TRIAL_CHAT, add_generation_prompt=True)
        return f"{thinking.open}\n\n{thinking.close}\n\n" if thinking and not has_switch else ""

    def _encode_chat(
        self, messages: Messages, pictures: Sequence[Picture], reasoning_tokens: int, begun_reply: str = ""
    ) -> Ids:
        options = {"add_generation_prompt": True, **({} if reasoning_tokens else NO_THINKING)}
        if pictures:
            return self._picture_tokenizer.encode_chat(messages, pictures, begun_reply, **options)
        return self._tokenizer.encode_chat(messages, begun_reply, **options)

    def _has_room(self, ids: Ids, labels: Labels, reasoning_tokens: int) -> bool:
        longest_prefix = max(map(len, self.label_tokens(labels).prefix_ids.values()))
        reply_tokens = max(reasoning_tokens, 1) + longest_prefix
        return len(ids) + reply_tokens <= self._max_length

    def _find_label_tokens(self, given: Labels) -> _LabelTokens:
        labels = Labels(given.values, lambda text: self._token_texts(self._tokenizer.encode(text)))
        texts = {token: text for token, text in enumerate(self._vocabulary) if labels.is_relevant(text)}
        prefix_ids: dict[str, list[int]] = {"": []}
        for prefix, spelling in labels.ambiguous_prefixes.items():
            # This drops the space that SentencePiece puts before a text.
            ids = self._tokenizer.encode(spelling)
            prefix_ids[prefix] = [token for token in ids if self.decode([token]).strip()]
        return _LabelTokens(labels, texts, prefix_ids)

    def _token_texts(self, ids: list[int]) -> list[str]:
        """Return each token's text. It is decoded after its neighbour, since alone it may lose its space."""
        texts = []
        previous: list[int] = []
        for token in ids:
            texts.append(self.decode([*previous, token])[len(self.decode(previous)) :])
            previous = [token]
        return texts

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.inner.decode(ids, clean_up_tokenization_spaces=False))
