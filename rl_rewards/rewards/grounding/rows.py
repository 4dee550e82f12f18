"""Reads a row's reference boxes, and works out what turns the reply's coordinates into theirs."""

import base64
import io
import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from rl_rewards.core.columns import values_of
from rl_rewards.core.sample import Sample, prompt_images
from rl_rewards.errors import excerpt, require
from rl_rewards.plain import plain
from rl_rewards.rewards.enclosed import unwrap
from rl_rewards.rewards.grounding.shapes import MAX_SHAPES, Box, Point, Shape, find_shapes
from rl_rewards.rewards.row_error import RowError
from rl_rewards.rewards.stored import unpacked

BOX_COLUMNS = ("bbox", "bbox_2d", "gt_bbox")
_SIZE_PAIRS = (("width", "height"), ("image_width", "image_height"))
_SIZE_COLUMNS = ("img_size", "image_size", "raw_image_info")
_SCREENSPOT_COLUMNS = ("img_filename", "data_type", "data_source")
COLUMNS = (
    *BOX_COLUMNS,
    *(name for pair in _SIZE_PAIRS for name in pair),
    *_SIZE_COLUMNS,
    *_SCREENSPOT_COLUMNS,
    *("image_path", "image_grid_thw", "iscrowd", "segmentation", "max_dist"),
)
_CELLS_READ = (*COLUMNS, "image", "images")

NO_OBJECT = re.compile(r"(?i)\[\s*\]|none\.?")

_PATCH_PIXELS = 14  # `image_grid_thw` counts the patches that Qwen2.5-VL cut its resized picture into.
_MAX_OVERHANG = 1.05  # Annotated boxes often reach a little beyond their picture.
_MISSING_NUMBER = re.compile(r"(?i)[\[,]\s*(?:null|nan|none)\s*[,\]]")
_PICTURE_FORMATS = ("PNG", "JPEG", "GIF", "WEBP", "BMP", "TIFF")


class Target(NamedTuple):
    """What a reply is checked against."""

    shapes: list[Shape]  # These are boxes, one point, or nothing if the picture has no such object.
    factors: tuple[float, float]  # These turn the reply's x and y into the units of the shapes.
    max_distance: float = 0.0  # A point earns nothing this far from a reference that is a point.


def row_targets(samples: Iterable[Sample], scale: float | None) -> Iterator[Target | None]:
    """Yield each sample's target. Neighbours with the same cells, such as a group's samples, share one."""
    last_cells, target = None, None
    for sample in samples:
        cells = (sample.reference, sample.prompt, list(map(sample.info.get, _CELLS_READ)))
        try:
            is_same_row = cells == last_cells
        except (ValueError, TypeError, RuntimeError, OSError):  # Two arrays cannot be compared in this way.
            is_same_row = False
        if not is_same_row:
            last_cells, target = cells, row_target(sample, scale)
        yield target


def row_target(sample: Sample, scale: float | None) -> Target | None:
    """Return the row's target, or None if it has no reference."""
    try:
        shapes = _reference_shapes(sample)
        if not shapes:
            return None if shapes is None else Target([], (1, 1))
        if isinstance(shapes[0], Box):
            return Target(shapes, _factors(sample, shapes, scale))

        max_distance = _positive_numbers([sample.info.get("max_dist")])
        if len(shapes) > 1 or not max_distance:
            raise ValueError("the reference must be a box, or one point with a `max_dist` column")
        if scale is None and max(shapes[0]) <= 1:
            raise ValueError(
                "the reference point is a fraction of the picture, so Grounding needs the `scale` of the "
                "reply's coordinates. NeMo Gym's prompts ask for scale=1000"
            )
        return Target(shapes, _factors(sample, shapes, scale), max_distance[0])
    except ValueError as error:
        raise RowError.of(sample, f"{error}.") from None


def _reference_shapes(sample: Sample) -> list[Shape] | None:
    cells = [unpacked(cell) for cell in (sample.reference, *values_of(sample.info, BOX_COLUMNS))]
    filled = [cell for cell in cells if cell is not None]
    if not filled:
        return None
    # In RefCOCO, `answer` holds the phrases that describe the object, so the first cell may have no box.
    for cell in filled:
        text = unwrap(cell, ("json",)) if isinstance(cell, str) else json.dumps(plain(cell, cut=True))
        if NO_OBJECT.fullmatch(text) and cell is filled[-1]:
            return []
        shapes = find_shapes(text)
        if not shapes:
            continue
        if len(shapes) > MAX_SHAPES or _MISSING_NUMBER.search(text):
            raise ValueError(
                f"the reference {excerpt(cell, 100)} lacks a number, or has over {MAX_SHAPES} boxes"
            )
        if isinstance(shapes[0], Point):
            return shapes
        boxes = [Box(*shape) for shape in shapes]
        if cell == unpacked(sample.info.get("bbox")) and _stores_width_and_height(sample.info, boxes[0]):
            boxes = [Box(x, y, x + width, y + height) for x, y, width, height in boxes]
        if not all(box.has_area for box in boxes):
            raise ValueError(
                f"the reference box {excerpt(cell, 100)} has no area as [x1, y1, x2, y2]. If it is "
                "[x, y, width, height], convert all rows"
            )
        return list(dict.fromkeys(boxes))
    raise ValueError(f"Grounding finds no box in the reference {excerpt(filled[0], 100)}")


def _stores_width_and_height(row: Mapping[str, Any], box: Box) -> bool:
    """Tell whether the row's other columns show that its `bbox` is [x, y, width, height] in pixels."""
    if max(box) <= 1:
        return False
    if row.get("iscrowd") is None:  # COCO's annotations have this column, and so has RefCOCO.
        return all(row.get(name) is not None for name in _SCREENSPOT_COLUMNS)
    # Some copies of RefCOCO have been converted to corners, which the object's outline shows.
    outline = plain(unpacked(row.get("segmentation")))
    if isinstance(outline, list) and outline and isinstance(outline[0], list):
        outline = [number for polygon in outline for number in polygon]
    if not (
        isinstance(outline, list) and len(outline) > 1 and all(isinstance(n, int | float) for n in outline)
    ):
        return True
    corner = (max(outline[0::2]), max(outline[1::2]))
    return math.dist(corner, (box.x1 + box.x2, box.y1 + box.y2)) <= math.dist(corner, (box.x2, box.y2))


def _factors(sample: Sample, shapes: list[Shape], scale: float | None) -> tuple[float, float]:
    # The reply's coordinates run to `extent`.
    extent = (scale, scale) if scale else _resized_picture(sample)
    if extent is None:
        return 1, 1
    if all(max(shape) <= 1 for shape in shapes):  # The reference is in fractions of the picture.
        return 1 / extent[0], 1 / extent[1]

    size = _picture_size(sample)
    if size is None:
        raise ValueError(
            "the reply's coordinates must be scaled to the picture, but its size is not known. Give the row "
            "one picture, or `width` and `height`. If the reference is in the reply's own units, leave out "
            + ("`scale`" if scale else "`image_grid_thw`")
        )
    for shape in shapes:
        if shape[-2] > _MAX_OVERHANG * size[0] or shape[-1] > _MAX_OVERHANG * size[1]:
            raise ValueError(
                f"the reference {list(shape)} is outside the picture of {size[0]:g} by {size[1]:g} pixels. "
                "If it is in the reply's own units, leave out `scale`"
            )
    return size[0] / extent[0], size[1] / extent[1]


def _resized_picture(sample: Sample) -> tuple[float, float] | None:
    """Return the size of the picture as the policy saw it, if the row says so as VLM-R1's do."""
    grid = plain(unpacked(sample.info.get("image_grid_thw")))
    if grid is None:
        return None
    counts = _positive_numbers(grid[0] if isinstance(grid, list) and len(grid) == 1 else grid)
    if len(counts) != 3:
        raise ValueError(f"image_grid_thw must be three numbers, for one picture, not {excerpt(grid, 60)}")
    return counts[2] * _PATCH_PIXELS, counts[1] * _PATCH_PIXELS


def _picture_size(sample: Sample) -> tuple[float, float] | None:
    """Return the width and the height, from the row's columns or else from its one picture."""
    candidates: list[Any] = [values_of(sample.info, pair) for pair in _SIZE_PAIRS]
    for cell in map(unpacked, values_of(sample.info, _SIZE_COLUMNS)):
        candidates.append(values_of(cell, _SIZE_PAIRS[0]) if isinstance(cell, Mapping) else cell)
    for size in map(_positive_numbers, candidates):
        if len(size) == 2:
            return size[0], size[1]

    pictures = prompt_images(sample) or unpacked(sample.info.get("image_path")) or []
    pictures = pictures if isinstance(pictures, list) else [pictures]
    if len(pictures) != 1:
        return None
    try:
        return _size_of(pictures[0])
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise ValueError(
            f"the size of the picture {excerpt(pictures[0], 80)} cannot be read "
            f"({excerpt(str(error), 100)}). Give the row `width` and `height`"
        ) from None


def _size_of(picture: Any) -> tuple[float, float]:
    """Return a picture's size without decoding its pixels. Nothing is downloaded."""
    if isinstance(picture, Mapping):  # This is how `datasets` stores one.
        picture = next((picture[key] for key in ("bytes", "path", "url", "image") if picture.get(key)), "")
    if hasattr(picture, "getbands"):
        return picture.size
    if isinstance(picture, str) and picture.startswith("data:"):
        picture = base64.b64decode(picture.partition(",")[2])
    if isinstance(picture, bytes):
        source: Any = io.BytesIO(picture)
    else:
        source = os.fspath(picture).removeprefix("file://")
        if not os.path.isfile(source):
            raise ValueError("there is no such file")
    with require("PIL.Image", "models").open(source, formats=_PICTURE_FORMATS) as opened:
        return opened.size


def _positive_numbers(cells: Any) -> list[float]:
    """Return a list's entries as numbers, or nothing if any of them is not a positive number."""
    try:
        numbers = [float(cell) for cell in cells] if isinstance(cells, list | tuple) else []
    except (TypeError, ValueError):
        return []
    return numbers if all(0 < number < math.inf for number in numbers) else []
