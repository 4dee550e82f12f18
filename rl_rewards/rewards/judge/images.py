"""Reads a sample's images from the forms in which rows and tools give them, for a server or a local judge."""

import base64
import functools
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rl_rewards.core.groups import digest
from rl_rewards.errors import RewardError, excerpt
from rl_rewards.models.pictures import Picture

MAX_IMAGE_BYTES = 20 << 20  # This is OpenAI's limit.
WITHOUT_IMAGES = "To judge samples without their images, set images=False."

_MAGIC_BYTES = {"png": rb"\x89PNG", "jpeg": rb"\xff\xd8\xff", "gif": rb"GIF8", "webp": rb"RIFF.{4}WEBP"}
# This matches a file in base64 that begins with the magic bytes of one of those formats.
_BASE64_IMAGE = re.compile(r"(?:iVBORw0KGgo|/9j/|R0lGOD|UklGR)[\w+/=\s]{16,}")
_WEB_URL = ("http://", "https://")
_DATA_URL = "data:image/"


class UnreadableImage(RewardError):
    """A sample's image cannot be read, or is in no format that a judge takes."""


@dataclass(frozen=True)
class Image:
    """One of a sample's images, as it was given. Images with the same contents are equal."""

    key: str
    is_from_tool: bool
    source: Any = field(compare=False)


@dataclass(frozen=True)
class ImageSet:
    """One prompt's images: the row's own, and then those that tools returned to each reply."""

    asked: tuple[Image, ...]
    returned: tuple[tuple[Image, ...], ...]

    def __iter__(self) -> Iterator[Image]:
        for images in (self.asked, *self.returned):
            yield from images


class ImageIndex:
    """Identifies the images of one call. It hashes each once, although a rubric shows it many times."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, bool], Image] = {}

    def identify(self, values: Sequence[Any], is_from_tool: bool) -> tuple[Image, ...]:
        images = []
        for source in map(_source_of, values):
            # The entry holds its source, so no other object can take that address.
            entry = (id(source), is_from_tool)
            if entry not in self._known:
                self._known[entry] = Image(_key_of(source, is_from_tool), is_from_tool, source)
            images.append(self._known[entry])
        return tuple(images)


@functools.lru_cache(maxsize=4)
def image_blocks(images: ImageSet) -> list[dict[str, Any]]:
    """Return the images as the content blocks of a chat message."""
    return [{"type": "image_url", "image_url": {"url": _as_url(image)}} for image in images]


def as_picture(image: Image) -> Picture:
    """Return the image for a local judge, which fetches nothing from the network."""
    source = image.source
    with _reading(image):
        if isinstance(source, str) and source.startswith(_WEB_URL):
            raise ValueError("a local judge downloads nothing, so give the picture itself")
        if hasattr(source, "save"):
            return Picture.read(source)
        data = _file_bytes(image)
        _format_of(data)
        return Picture.read(data)


def _source_of(value: Any) -> Any:
    # `datasets` stores an image in a mapping, and Anthropic's API takes it so.
    while isinstance(value, Mapping):
        value = next((value[key] for key in ("bytes", "data", "url", "image", "path") if value.get(key)), "")
    return value


def _key_of(source: Any, is_from_tool: bool) -> str:
    """Hash everything that decides how the image looks."""
    details: list[Any] = []
    if hasattr(source, "save"):
        details = [getattr(source, "info", {}).get(name) for name in ("exif", "transparency")]
    elif _is_path(source) and not is_from_tool:
        with suppress(OSError, ValueError):  # Reading the file reports what is wrong with it.
            status = _as_path(source).stat()
            details = [status.st_ino, status.st_size, status.st_mtime_ns]
    try:
        return digest([source, details])
    except (OSError, ValueError, SyntaxError):  # Pillow has only now read a damaged file.
        return f"damaged {id(source)}"


@contextmanager
def _reading(image: Image) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, TypeError, AttributeError, SyntaxError) as error:
        raise UnreadableImage(f"the image {excerpt(image.source, 80)} cannot be read: {error}") from None


def _as_url(image: Image) -> str:
    if isinstance(image.source, str) and image.source.startswith((*_WEB_URL, _DATA_URL)):
        return image.source
    with _reading(image):
        data = _file_bytes(image)
        return f"{_DATA_URL}{_format_of(data)};base64,{base64.b64encode(data).decode()}"


def _format_of(data: bytes) -> str:
    for name, magic in _MAGIC_BYTES.items():
        if re.match(magic, data, re.DOTALL) and len(data) <= MAX_IMAGE_BYTES:
            return name
    raise ValueError(f"it is not a PNG, JPEG, GIF or WebP of at most {MAX_IMAGE_BYTES >> 20} MiB")


def _file_bytes(image: Image) -> bytes:
    source = image.source
    if isinstance(source, bytes | bytearray):
        return bytes(source)
    if _is_path(source):
        if image.is_from_tool:
            # The policy chooses what a tool is asked, and so could name any file.
            raise ValueError(
                "no file that a completion names is opened, so a tool must return the picture itself"
            )
        path = _as_path(source)
        if not path.is_file():  # Reading a pipe might never end.
            raise ValueError("there is no such file")
        with path.open("rb") as file:
            return file.read(MAX_IMAGE_BYTES + 1)
    if isinstance(source, str):
        return base64.b64decode(source.rpartition(",")[2])
    if not hasattr(source, "save"):
        raise TypeError("give it as a PIL image, bytes, a path or a URL")
    if source.mode not in ("RGB", "RGBA", "L", "P"):
        source = source.convert("RGB")
    buffer = io.BytesIO()
    source.save(buffer, "PNG")
    return buffer.getvalue()


def _is_path(source: Any) -> bool:
    if isinstance(source, str):
        return not source.startswith((*_WEB_URL, _DATA_URL)) and not _BASE64_IMAGE.fullmatch(source)
    return isinstance(source, Path)


def _as_path(source: str | Path) -> Path:
    return Path(str(source).removeprefix("file://"))
