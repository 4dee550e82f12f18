import base64
import io
import json
from decimal import Decimal

import numpy as np
import pytest
from PIL import Image

from rl_rewards.plain import MAX_DEPTH, json_line, plain


def png(colour):
    file = io.BytesIO()
    Image.new("RGB", (400, 400), colour).save(file, "png")
    return file.getvalue()


def encoded(colour):
    return base64.b64encode(png(colour)).decode()


def nested(depth):
    value = 0
    for _ in range(depth):
        value = [value]
    return value


def test_any_text_stays_on_one_line_of_strict_json():
    row = {"text": "a\nb\u2028c\x85\ud800\\\udc80\0é", "nan": float("nan"), "array": np.arange(2)}
    (line,) = json_line(row).decode().splitlines()
    assert json.loads(line, parse_constant=pytest.fail) == {**row, "nan": None, "array": [0, 1]}


def test_a_circle_or_endless_depth_is_cut_in_a_record_and_refused_elsewhere():
    shared = [1]
    row = {"a": shared, "b": shared}
    row["row"] = row
    assert plain(row, brief=True) == {"a": [1], "b": [1], "row": "<circular>"}
    cut = json.dumps(plain(nested(100_000), brief=True))
    assert cut == "[" * MAX_DEPTH + '"<too deep>"' + "]" * MAX_DEPTH
    assert plain(nested(MAX_DEPTH)) == nested(MAX_DEPTH)
    for value in (row, nested(100_000)):
        with pytest.raises(ValueError, match="holds itself, or is nested"):
            json_line(value)


@pytest.mark.parametrize(
    "picture",
    [
        lambda colour: Image.open(io.BytesIO(png(colour))),
        lambda colour: Image.new("RGB", (9, 9), colour).quantize(),
        lambda colour: np.array(Image.new("RGB", (99, 99), colour)),
        lambda colour: {"bytes": png(colour), "path": None},
        lambda colour: "data:image/png;base64," + encoded(colour),
        encoded,
    ],
    ids=["PIL", "palette", "array", "bytes", "data URL", "base64"],
)
def test_a_picture_is_brief_and_goes_by_its_content(picture):
    red, again, blue = (json_line(plain(picture(colour), brief=True)) for colour in ("red", "red", "blue"))
    assert red == again != blue and len(red) < 100


def test_what_a_reward_reads_stays_whole():
    url = "data:image/png;base64," + encoded("red")
    row = {"completion": url, "prompt": [{"role": "user", "content": url}], "ids": list(range(9000))}
    assert plain(row, brief=True) == row
    assert plain({"image": url, "file": png("red")}) == {"image": url, "file": str(png("red"))}


def test_other_objects_become_short_text_that_is_the_same_in_every_process():
    class Broken:
        def __str__(self):
            raise RuntimeError

    row = [Decimal("0.5"), object(), Broken(), set("dcba"), {(1, 2): b"4"}]
    assert plain(row, brief=True) == ["0.5", "<object object>", "<Broken>", list("abcd"), {"(1, 2)": "b'4'"}]
    assert len(plain(ValueError("long " * 1000), brief=True)) < 300
