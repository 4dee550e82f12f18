"""Prompts with pictures, as they pass from a judge to an engine. Importing them does not import torch."""

import hashlib
import io
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rl_rewards.errors import require

# Pillow reads many more formats, and some of them by starting another program.
_FORMATS = ("PNG", "JPEG", "GIF", "WEBP")


@dataclass(frozen=True)
class Picture:
    """A picture that is known by its pixels. It keeps only its source, because pixels take far more room."""

    digest: str
    size: tuple[int, int]
    source: Any = field(compare=False, repr=False)  # This is a file's bytes or a PIL image.

    @classmethod
    def read(cls, source: Any) -> "Picture":
        """Decode the source once, so that a damaged one raises here and not in an engine."""
        pixels = _decode(source)
        hashed = hashlib.sha256(str(pixels.size).encode())
        hashed.update(pixels.tobytes())
        return cls(hashed.hexdigest(), pixels.size, source)

    def pixels(self) -> Any:
        """Return an upright PIL image in RGB, which is white wherever the source is transparent."""
        return _decode(self.source)


@dataclass(frozen=True)
class Opening:
    """A prompt from its start to the end of its last picture, which the prompts of a group share.

    Attributes:
        pictures: The pictures, in order.
        ids: The tokens that the model reads, in which a picture takes many.
        placeholder_ids: The tokens with one placeholder for each picture, which is how vLLM takes them.
        trial_text: A whole prompt that has this opening, to give to the processor with the pictures.
    """

    pictures: tuple[Picture, ...]
    ids: tuple[int, ...] = field(compare=False)
    placeholder_ids: tuple[int, ...] = field(compare=False)
    trial_text: str


@dataclass(frozen=True)
class PicturePrompt:
    """A prompt that has pictures. Like a list of token ids, it has a length and can be added to."""

    opening: Opening
    rest: tuple[int, ...]  # These tokens follow the last picture. There is at least one.

    @property
    def ids(self) -> tuple[int, ...]:
        return self.opening.ids + self.rest

    def __len__(self) -> int:
        return len(self.opening.ids) + len(self.rest)

    def __add__(self, ids: Sequence[int]) -> "PicturePrompt":
        return replace(self, rest=(*self.rest, *ids))

    def sort_key(self) -> tuple[Any, ...]:
        """Return a key that puts prompts with the same pictures together, and then those that begin alike."""
        return [picture.digest for picture in self.opening.pictures], self.opening.trial_text, self.rest


PromptTokens = Sequence[int] | PicturePrompt  # This is what a language model is given.


def _decode(source: Any) -> Any:
    pillow = require("PIL.Image", "models")
    try:
        image = pillow.open(io.BytesIO(source), formats=_FORMATS) if isinstance(source, bytes) else source
        image = require("PIL.ImageOps", "models").exif_transpose(image)
    except (pillow.DecompressionBombError, SyntaxError) as error:  # A damaged PNG raises the second.
        raise ValueError(str(error)) from error
    if image.has_transparency_data:
        white = pillow.new("RGBA", image.size, "white")
        image = pillow.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")
