import base64
import io
import itertools
import json
import random

import numpy
import pytest
from PIL import Image

from rl_rewards import Format, Gate, Grounding, RewardError, Sample
from tests.support.pages import audit, command, write_rows

BOX = [100, 200, 300, 400]
SIZE = {"width": 500, "height": 2000}
IN_THOUSANDTHS = "[200, 100, 600, 200]"  # This is BOX in a picture of SIZE.


def value(reply, reference=BOX, scale=None, truncated=None, **columns):
    (score,) = Grounding(scale).score([Sample("Where?", reply, reference, info=columns, truncated=truncated)])
    assert score.status == "ok", score.reason
    return score.value


@pytest.mark.parametrize(
    "reply",
    [
        "<|object_ref_start|>dog<|object_ref_end|><|box_start|>(100,200),(300,300)<|box_end|>",
        "dog(100,200),(300,300)",
        '```json\n[\n\t{"bbox_2d": [100, 200, 300, 300], "label": "dog 2"}\n]\n```',
        "<think>Not [0, 0, 9, 9].</think><answer>{'bbox': [100.0, 200, 300, 300]}</answer>",
        "Not [0, 0, 9, 9].\n<answer>100, 200, 300, 300</answer>",
        "<ref>dog</ref><box>[[100, 200, 300, 300]]</box>",
        '{"x1": 100, "y1": 200, "x2": 300, "y2": 300}',
        "In the (640, 480) picture it is at [100, 200, 300, 300]. So: [100, 200, 300, 300]",
    ],
)
def test_a_box_in_any_form_earns_its_overlap(reply):
    assert value(reply) == 0.5


@pytest.mark.parametrize(
    "form",
    [
        '[{"point_2d": [X, 250], "label": "dog"}]',
        '<points x1="X" y1="250" alt="dog">dog</points>',
        '<point x="X" y="250">dog</point>',
        "<|point_start|>(X,250)<|point_end|>",
        "<point>X 250</point>",
        "click(x=X, y=250)",
        '<tool_call>\n{"name": "computer_use", "arguments": {"coordinate": [X, 250]}}\n</tool_call>',
    ],
)
def test_a_point_in_any_form_must_be_inside(form):
    assert [value(form.replace("X", x)) for x in ("150", "300", "301", "-150")] == [1, 1, 0, 0]


def test_the_overlap_is_that_of_the_pixels():
    def pixels(box):
        return set(itertools.product(range(box[0], box[2]), range(box[1], box[3])))

    rng = random.Random(0)
    for _ in range(200):
        reply = rng.choices(range(12), k=4)
        reference = [*rng.choices(range(5), k=2), *rng.choices(range(5, 12), k=2)]
        ours, theirs = pixels(reply), pixels(reference)
        assert value(str(reply), reference) == pytest.approx(len(ours & theirs) / len(ours | theirs))


@pytest.mark.timeout(30)
@pytest.mark.parametrize(
    "reply",
    [
        "",
        "[300, 400, 100, 200]",
        "[300, 200, 100, 400]",
        f"[{BOX}, [0, 0, 9, 9]]",
        f"{BOX} " * 100_000,
        f"{BOX} {'(1, 1) ' * 2000} [0, 0, 9, 9]",
        '<points x1="150" y1="250" x2="160" y2="260">dog</points>',
        '[{"point_2d": [150, 250]}, {"point_2d": [1, 1]}]',
        f"<think>{BOX}</think>",
        "[100, 200, 300, 400, 500]",
        "[NaN, 200, 300, 1e999]",
        f"[100, 200, 300, {'9' * 500_000}]",
        "[" * 500_000,
        "[1," + " " * 500_000,
        "1" + " " * 500_000 + "x",
        "x=1" + " " * 500_000 + "x",
        "<points " * 60_000,
    ],
    ids=range(17),
)
def test_cheats_and_nonsense_earn_nothing(reply):
    assert value(reply) == 0


def test_a_reply_that_was_cut_off_needs_a_closed_answer():
    assert [value(reply, truncated=True) for reply in (f"[{BOX},", f"<answer>{BOX}</answer> So")] == [0, 1]


def test_several_objects_or_none():
    two = [{"bbox_2d": BOX, "label": None}, {"bbox_2d": [0, 0, 10, 10]}]
    replies = (f"[0, 0, 10, 5] {BOX}", f"{BOX} [100, 200, 300, 399]", f"{BOX} [0, 0, 10, 10] [0, 0, 1, 1]")
    assert [value(reply, two) for reply in replies] == [0.75, 0.5, 0]
    assert [value(reply, []) for reply in ("```json\n[]\n```", "None", "", str(BOX))] == [1, 1, 0, 0]


def test_the_size_comes_from_the_columns_or_the_picture(tmp_path):
    picture, data = Image.new("L", (500, 2000)), io.BytesIO()
    picture.save(data, "PNG")
    picture.save(tmp_path / "a.png")
    rows = [
        SIZE,
        {"img_size": numpy.array([500, 2000])},
        {"raw_image_info": json.dumps(SIZE)},
        {"image": picture},
        {"images": [{"bytes": data.getvalue(), "path": None}]},
        {"image": "data:image/png;base64," + base64.b64encode(data.getvalue()).decode()},
        {"image_path": [str(tmp_path / "a.png")]},
    ]
    assert [value(IN_THOUSANDTHS, scale=1000, **row) for row in rows] == [1] * len(rows)
    assert value("[0.2, 0.1, 0.6, 0.2]", scale=1, **SIZE) == 1
    assert value(IN_THOUSANDTHS, [0.2, 0.1, 0.6, 0.2], scale=1000) == 1


OUTLINE = [100, 200, 300, 200, 300, 400]
ROWS = {
    "VLM-R1": {"solution": f"<answer> {BOX} </answer>"},
    "RefCOCO": {"answer": ["dog"], "bbox": [100, 200, 200, 200], "iscrowd": 0, "segmentation": OUTLINE},
    "RefCOCO in corners": {"bbox": BOX, "iscrowd": 0, "segmentation": [OUTLINE]},
    "ScreenSpot": {
        "bbox": [100, 200, 200, 200],
        "img_filename": "a",
        "data_type": "icon",
        "data_source": "ios",
    },
    "ScreenSpot in fractions": {"bbox": [0.2, 0.1, 0.6, 0.2], "data_type": "icon", "data_source": "ios"},
    "ScreenSpot-Pro": {"bbox": BOX, "img_filename": "a", "ui_type": "icon"},
}


@pytest.mark.parametrize("name", ROWS)
def test_rows_are_read_as_stored(tmp_path, name):
    (tmp_path / "reward.yaml").write_text("{type: grounding, scale: 1000}")
    row = {"instruction": "Find it.", "completion": IN_THOUSANDTHS, **SIZE, **ROWS[name]}
    ran = command("score", tmp_path / "reward.yaml", write_rows(tmp_path / "rows.jsonl", [row]))
    assert json.loads(ran.stdout)["score"] == 1


def test_a_reply_about_the_resized_picture_is_scaled_back():
    grid = numpy.array([1, 100, 50])  # The policy saw 700 by 1,400 pixels.
    assert value("[140, 140, 420, 280]", image_grid_thw=grid, **SIZE) == 1


def test_a_reference_point_pays_by_distance():
    replies = ("<point>(500, 250)</point>", "<point>(500, 350)</point>", "(0, 0)", "[0, 0, 999, 999]")
    assert [value(reply, "0.5000,0.2500", 1000, max_dist=0.2) for reply in replies] == [1, 0.25, 0, 0]


@pytest.mark.parametrize(
    ("reference", "scale", "columns", "cause"),
    [
        ("the dog", None, {}, "no box"),
        ([1, 2, 3], None, {}, "no box"),
        ([BOX, [1, None, 3, 4]], None, {}, "lacks a number"),
        ([100, 200, 50, 50], None, {}, "width, height"),
        ([100, 200], None, {}, "max_dist"),
        ("0.5,0.5", None, {"max_dist": 0.15}, "scale=1000"),
        (BOX, 1000, {}, "size is not known"),
        (BOX, 1000, {"images": ["a.png", "b.png"]}, "size is not known"),
        (BOX, 1000, {"image": "missing.png"}, "no such file"),
        (BOX, 1000, {"image": b"junk"}, "cannot be read"),
        (BOX, 1000, {"width": 200, "height": 200}, "outside the picture"),
        (BOX, None, {"image_grid_thw": [[1, 2, 2], [1, 2, 2]]}, "one picture"),
    ],
)
def test_a_row_that_cannot_be_read_is_an_error_that_names_it(reference, scale, columns, cause):
    with pytest.raises(RewardError, match=rf"'Where\?'.*{cause}"):
        value("", reference, scale, **columns)


def test_a_null_reference_is_skipped_and_a_missing_column_is_an_error():
    assert Grounding()(prompts=["?"], completions=[str(BOX)], bbox=[None]) == [None]
    with pytest.raises(RewardError, match="needs a reference"):
        Grounding()(prompts=["?"], completions=[str(BOX)])


class FirstBoxOnly(Grounding):
    async def evaluate(self, samples):
        return await super().evaluate(
            [Sample("", s.final_text.partition("}")[0], s.reference) for s in samples]
        )


def test_the_audit(tmp_path):
    rows = [{"prompt": f"Give bounding box {n}.", "solution": [n, 10, 90, 77], **SIZE} for n in range(6)]
    others = [
        {"prompt": "Point.", "solution": "0.1,0.1", "max_dist": 0.15},
        {"prompt": "No.", "solution": []},
    ]
    result = audit(tmp_path, Grounding(1000), rows + others)
    assert result["passed"] and "A point, asked for a box" in " ".join(result["notes"])
    gated = audit(tmp_path, Gate(Format(pattern=r"\[[^][,]+(,[^][,]+){3}\]"), Grounding(), otherwise=0), rows)
    assert gated["passed"] and not gated["notes"]

    assert "many_boxes" in audit(tmp_path, FirstBoxOnly(), rows)["found"]
    huge = [{**row, "solution": [0, 0, 0.9, 0.9]} for row in rows]
    assert audit(tmp_path, Grounding(1000), huge)["found"] == {"blind_guess"}


def test_neighbours_with_other_pictures_or_arrays_keep_their_own_targets():
    rows = [{"image": Image.new("L", size)} for size in ((500, 2000), (500, 2000), (1000, 2000))]
    rows += [{"img_size": numpy.array(size)} for size in ((500, 2000), (1000, 2000))]
    scores = Grounding(1000).score([Sample("Where?", IN_THOUSANDTHS, BOX, info=row) for row in rows])
    assert [score.value for score in scores] == [1, 1, 0.2, 1, 0.2]
