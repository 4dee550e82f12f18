"""Tokenises chats that have pictures, with the help of a vision-language model's processor.

A processor replaces each picture's placeholder with many tokens, and it would take a placeholder in a reply
for a real one. So it is never given untrusted text. It lays out a prompt's opening, up to the last picture,
and `Tokenizer` encodes the rest.
"""

import functools
import inspect
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from rl_rewards.chat.messages import Message
from rl_rewards.errors import RewardError, UsageError, require
from rl_rewards.models.checkpoint import Checkpoint
from rl_rewards.models.pictures import Opening, Picture, PicturePrompt
from rl_rewards.models.tokenizer import Tokenizer, tokenizer_of, with_text_blocks

_TRIAL_QUESTION = "Describe what is shown here, and then say whether it is red."
_MAX_CACHED_LAYOUTS = 256


class CannotSee(UsageError):
    """The model cannot be shown pictures. The message is a clause that gives the reason."""


class RejectedPicture(RewardError):
    """The processor does not take a picture of this size or shape."""


def load_processor(checkpoint: Checkpoint) -> Any:
    """Return the checkpoint's processor, or raise `CannotSee`."""
    transformers = require("transformers", "models")
    if type(checkpoint.config) not in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        raise CannotSee(f"'{checkpoint.name}' is not a vision-language model that is built into transformers")
    source = checkpoint.config_source  # An adapter uses its base model's processor.
    try:
        require("PIL.Image", "models")
        try:
            processor = transformers.AutoProcessor.from_pretrained(
                source.location, revision=source.revision, trust_remote_code=False
            )
        except ImportError:
            processor = _processor_without_video(transformers, source)
    except Exception as error:
        cause = " ".join(str(error).split()).rstrip(".")
        raise CannotSee(f"the processor of '{checkpoint.name}' cannot be loaded ({cause})") from error
    if not getattr(processor, "image_processor", None) or not getattr(processor, "image_token", None):
        raise CannotSee(f"'{checkpoint.name}' has no processor with a placeholder token for pictures")
    return processor


def _processor_without_video(transformers: Any, checkpoint: Checkpoint) -> Any:
    """Build a processor of only its tokenizer and its image processor.

    Its part for videos, which a judge never uses, is the only one that needs torchvision. That library has to
    match the build of torch exactly, so it is not a dependency.
    """
    processor_class = transformers.PROCESSOR_MAPPING[type(checkpoint.config)]

    class WithoutVideo(processor_class):  # type: ignore[misc, valid-type]
        def check_argument_for_proper_class(self, name: str, part: Any) -> Any:
            return None if part is None else super().check_argument_for_proper_class(name, part)

    saved, _ = processor_class.get_processor_dict(checkpoint.location, revision=checkpoint.revision)
    accepted = inspect.signature(processor_class.__init__).parameters
    arguments = {name: value for name, value in saved.items() if name in accepted}
    arguments |= dict.fromkeys(processor_class.get_attributes())
    arguments["tokenizer"] = tokenizer_of(checkpoint)
    arguments["image_processor"] = transformers.AutoImageProcessor.from_pretrained(
        checkpoint.location, revision=checkpoint.revision, trust_remote_code=False
    )
    return WithoutVideo(**arguments)


def chat_template_of(processor: Any) -> str | None:
    template = processor.chat_template
    return template.get("default") if isinstance(template, Mapping) else template


def placeholder_id(processor: Any) -> int:
    """Return the token that stands for one picture in a chat template's text."""
    return processor.tokenizer.convert_tokens_to_ids(str(processor.image_token))


def model_inputs(processor: Any, text: str, images: Sequence[Any]) -> dict[str, Any]:
    """Return the arguments of a forward pass on one prompt, as tensors."""
    bos = processor.tokenizer.bos_token
    has_bos = bool(bos) and text.startswith(bos)
    return dict(
        processor(text=[text], images=[list(images)], add_special_tokens=not has_bos, return_tensors="pt")
    )


class PictureTokenizer:
    """Turns a chat and its pictures into a `PicturePrompt`. Building it raises `CannotSee` if it cannot."""

    def __init__(self, model_name: str, processor: Any, tokenizer: Tokenizer) -> None:
        self._model_name = model_name
        self._processor = processor
        self._tokenizer = tokenizer
        self._placeholder = str(processor.image_token)
        self._placeholder_id = placeholder_id(processor)
        self._lock = threading.Lock()  # transformers changes the tokenizer's settings on each call.
        # A picture's tokens depend only on its size, and each engine checks that again.
        self._opening_ids = functools.lru_cache(_MAX_CACHED_LAYOUTS)(self._find_opening_ids)

        try:
            trial = self._render(
                [{"role": "user", "content": _TRIAL_QUESTION}], 1, add_generation_prompt=True
            )
        except UsageError as error:
            raise CannotSee(f"the chat template of '{model_name}' takes no pictures ({error})") from error
        self._trial_rest = trial.partition(self._placeholder)[2]
        if trial.count(self._placeholder) != 1 or _TRIAL_QUESTION not in self._trial_rest:
            raise CannotSee(f"the chat template of '{model_name}' does not put a picture before the text")
        self._single_trial = trial

    def takes(self, picture: Picture) -> bool:
        """Tell whether the processor takes a picture. Some refuse one that is tiny or very narrow."""
        try:
            self._opening_ids(self._single_trial, (picture.size,))
        except RejectedPicture:
            return False
        return True

    def encode_chat(
        self, messages: Sequence[Message], pictures: Sequence[Picture], begun_reply: str = "", **options: Any
    ) -> PicturePrompt:
        """Do what `Tokenizer.encode_chat` does, with the pictures before the first user message's text."""
        quoted = self._tokenizer.quote(messages)
        if quoted[0]["role"] == "system" and quoted[0] != messages[0]:
            raise UsageError(
                "a judge that is shown pictures cannot have a control token in its system message"
            )
        text = self._render(quoted, len(pictures), **options) + begun_reply
        ids = self._tokenizer.encode(text, add_bos=True)
        if ids.count(self._placeholder_id) != len(pictures):
            raise RejectedPicture(f"the chat template does not show {len(pictures)} pictures at once")

        rest_text = text.split(self._placeholder, len(pictures))[-1]
        trial_text = text.removesuffix(rest_text) + self._trial_rest
        opening_ids = self._opening_ids(trial_text, tuple(picture.size for picture in pictures))
        rest = self._after_pictures(ids)
        opening = Opening(tuple(pictures), opening_ids, tuple(ids[: -len(rest)]), trial_text)
        return PicturePrompt(opening, tuple(rest))

    def _render(self, messages: Sequence[Message], picture_count: int, **options: Any) -> str:
        chat = with_text_blocks(messages)
        first_user = next(message for message in chat if message["role"] == "user")
        first_user["content"] = [{"type": "image"}] * picture_count + first_user["content"]
        return self._tokenizer.render(chat, chat_template=chat_template_of(self._processor), **options)

    def _find_opening_ids(self, trial_text: str, sizes: tuple[tuple[int, int], ...]) -> tuple[int, ...]:
        """Return the processor's tokens up to the end of the last picture, for pictures of these sizes."""
        blanks = [require("PIL.Image", "models").new("RGB", size) for size in sizes]
        try:
            with self._lock:
                ids = model_inputs(self._processor, trial_text, blanks)["input_ids"][0].tolist()
        except (ValueError, ArithmeticError, RuntimeError) as error:
            shapes = ", ".join(f"{width} by {height}" for width, height in sizes)
            raise RejectedPicture(f"the judge takes no picture of {shapes} pixels: {error}") from error

        rest = self._after_pictures(self._tokenizer.encode(trial_text))
        if ids[-len(rest) :] != rest:
            raise UsageError(
                f"the processor of '{self._model_name}' changes the text that follows a picture, so a local "
                "judge would give wrong scores. Serve the model, and set url"
            )
        return tuple(ids[: -len(rest)])

    def _after_pictures(self, ids: list[int]) -> list[int]:
        return ids[len(ids) - ids[::-1].index(self._placeholder_id) :]
