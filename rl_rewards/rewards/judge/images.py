"""A sample's pictures, as the URLs that a chat request takes."""

import base64
import functools
import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rl_rewards.core.groups import digest
from rl_rewards.errors import RewardError, excerpt

MAX_IMAGE_BYTES = 20 << 20  # OpenAI's limit

_FORMATS = {"png": rb"\x89PNG", "jpeg": rb"\xff\xd8\xff", "gif": rb"GIF8", "webp": rb"RIFF.{4}WEBP"}
_BARE_BASE64 = re.compile(r"(?:iVBORw0KGgo|/9j/|R0lGOD|UklGR)[\w+/=\s]{16,}")


class UnreadableImage(RewardError):
    """It is no picture, or none that a server takes."""


class Pictures:
    """Equal where they show the same, so that a group's are encoded once."""

    def __init__(self, images: Sequence[Any]) -> None:
        self.images, self._digest = images, digest(images)

    def __hash__(self) -> int:
        return hash(self._digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pictures) and self._digest == other._digest


@functools.lru_cache(maxsize=4)
def image_blocks(pictures: Pictures) -> list[dict[str, Any]]:
    blocks = []
    for image in pictures.images:
        try:
            blocks.append({"type": "image_url", "image_url": {"url": _url(image)}})
        except (OSError, ValueError, TypeError, AttributeError) as error:
            raise UnreadableImage(f"the image {excerpt(image, 80)} cannot be read: {error}") from None
    return blocks


def _url(image: Any) -> str:
    if isinstance(image, Mapping):  # as `datasets` stores one, or Anthropic's API takes it
        return _url(next(filter(None, map(image.get, ("bytes", "data", "url", "image", "path"))), ""))
    if isinstance(image, str) and image.startswith(("http://", "https://", "data:image/")):
        return image
    data = _bytes(image)
    kind = next((kind for kind, start in _FORMATS.items() if re.match(start, data, re.DOTALL)), None)
    if kind is None or len(data) > MAX_IMAGE_BYTES:
        raise ValueError(f"it is not a PNG, JPEG, GIF or WebP of at most {MAX_IMAGE_BYTES >> 20} MiB")
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


def _bytes(image: Any) -> bytes:
    if isinstance(image, bytes | bytearray):
        return bytes(image)
    if isinstance(image, str) and _BARE_BASE64.fullmatch(image):
        return base64.b64decode(image)
    if isinstance(image, str | Path):
        path = Path(str(image).removeprefix("file://"))
        if not path.is_file():  # a pipe would never end
            raise ValueError("there is no such file")
        with path.open("rb") as file:
            return file.read(MAX_IMAGE_BYTES + 1)
    if not hasattr(image, "save"):
        raise TypeError("give it as a PIL image, bytes, a path or a URL")
    buffer = io.BytesIO()
    (image if image.mode in ("RGB", "RGBA", "L", "P") else image.convert("RGB")).save(buffer, "PNG")
    return buffer.getvalue()
