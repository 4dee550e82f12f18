"""Boxes and points, and the forms in which vision models write them."""

import re
from itertools import islice
from typing import NamedTuple

MAX_SHAPES = 1000

_NUMBER = r"(-?(?:[0-9]{1,9}(?:\.[0-9]{0,30})?|\.[0-9]{1,30})(?:[eE][-+]?[0-9]{1,2})?)"
_COMMA = r"\s*,\s*"
_PAIR = rf"[(\[]\s*{_NUMBER}{_COMMA}{_NUMBER}\s*[)\]]"
_GAP = r"(?:\s*,\s*|\s+)"


def _named(*names: str) -> str:
    """Return a pattern for numbers under these names, as in "x": 1, "y": 2 and x="1" y="2"."""
    return r"""["']?[\s,]+["']?""".join(rf"""\b(?:{name})["']?\s*[:=]\s*["']?{_NUMBER}""" for name in names)


# Each form has two groups for a point, or four for a box. At one place, the earliest form wins.
_FORMS = (
    rf"[(\[]\s*{_COMMA.join([_NUMBER] * 4)}\s*[)\]]",  # Qwen2.5-VL, Qwen3-VL and VLM-R1: [x1, y1, x2, y2]
    rf"{_PAIR}{_COMMA}{_PAIR}",  # Qwen2-VL: (x1,y1),(x2,y2)
    _PAIR,
    rf"(?:\A|<b?box>)\s*{_GAP.join([_NUMBER] * 4)}\s*(?:\Z|</b?box>)",
    rf"(?:\A|<point>|<click>)\s*{_NUMBER}{_GAP}{_NUMBER}\s*(?:\Z|</point>|</click>)",
    _named("x1|x_?min", "y1|y_?min", "x2|x_?max", "y2|y_?max"),
    _named("x", "y"),
)
_SHAPE = re.compile(rf"(?=[(\[<x]|\A)(?:{'|'.join(_FORMS)})")  # The lookahead only makes it faster.
# In Qwen2.5-VL's <points x1="1" y1="2" x2="3" y2="4">, the numbers are two points and not a box.
_POINTS_TAG = re.compile(r"<points\b[^<>]*>")
_NUMBERED_POINT = re.compile(_named("x[0-9]*", "y[0-9]*"))


class Point(NamedTuple):
    x: float
    y: float

    def scaled(self, x_factor: float, y_factor: float) -> "Point":
        return Point(self.x * x_factor, self.y * y_factor)

    def moved(self, distance: float) -> "Point":
        return Point(self.x + distance, self.y + distance)


class Box(NamedTuple):
    x1: float
    y1: float
    x2: float
    y2: float

    @property
    def has_area(self) -> bool:
        """Whether the first corner is above and to the left of the second."""
        return self.x1 < self.x2 and self.y1 < self.y2

    def scaled(self, x_factor: float, y_factor: float) -> "Box":
        return Box(self.x1 * x_factor, self.y1 * y_factor, self.x2 * x_factor, self.y2 * y_factor)

    def moved(self, distance: float) -> "Box":
        return Box(*(number + distance for number in self))

    def contains(self, point: Point) -> bool:
        # The margin keeps a point on the edge inside, whatever scaling has done to its last digit.
        margin = 1e-9 * max(self.x2, self.y2)
        return (
            self.x1 - margin <= point.x <= self.x2 + margin
            and self.y1 - margin <= point.y <= self.y2 + margin
        )

    def overlap(self, other: "Box") -> float:
        """Return the intersection over the union. It is 0 if either box has its corners inverted."""
        width = min(self.x2, other.x2) - max(self.x1, other.x1)
        height = min(self.y2, other.y2) - max(self.y1, other.y1)
        if width <= 0 or height <= 0:
            return 0.0
        areas = (self.x2 - self.x1) * (self.y2 - self.y1) + (other.x2 - other.x1) * (other.y2 - other.y1)
        return round(width * height / (areas - width * height), 9)  # A perfect box gets 1 after scaling too.


Shape = Box | Point


def find_shapes(text: str) -> list[Shape]:
    """Return a text's boxes, or its points if it has no box. It stops after `MAX_SHAPES` and one more."""
    if "<points" in text:
        text = _POINTS_TAG.sub(lambda tag: _NUMBERED_POINT.sub(r"(\1,\2);", tag[0]), text)
    boxes: list[Shape] = []
    points: list[Shape] = []
    for found in islice(_SHAPE.finditer(text), MAX_SHAPES + 1):
        numbers = list(map(float, filter(None, found.groups())))
        if len(numbers) == 4:
            boxes.append(Box(*numbers))
        else:
            points.append(Point(*numbers))
    if len(boxes) + len(points) > MAX_SHAPES:  # The rest was not read, so none of these may be left out.
        return boxes + points
    return boxes or points
