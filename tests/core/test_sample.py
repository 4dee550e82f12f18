import copy
import dataclasses
import pickle

import numpy as np
import pytest

from rl_rewards import Sample
from rl_rewards.chat.tags import NO_TAGS
from rl_rewards.core.sample import with_markup
from tests.support.templates import assistant, call, tool, user

VIEWS = ("question", "text", "final_text", "tool_calls", "messages", "images")
SYSTEM = {"role": "system", "content": "Be brief."}
CALL = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'


def views(sample):
    return {name: getattr(sample, name) for name in VIEWS}


def test_strings_and_messages_give_the_same_views():
    text = f"<think>Hm</think>So.{CALL}"
    assert views(Sample("q", text)) == views(Sample([user("q")], [assistant(text)]))
    assert views(Sample("q", text)) == {
        "question": "q",
        "text": text,
        "final_text": "So.",
        "tool_calls": [("f", {"a": 1})],
        "messages": [user("q"), assistant(text)],
        "images": [],
    }


def test_messages_keep_their_fields():
    completion = [assistant(None, tool_calls=[call("f", a=1)]), tool("2"), assistant("So 2", reasoning="Hm")]
    sample = Sample([SYSTEM, user("q")], completion)
    assert sample.messages == [SYSTEM, user("q"), *completion]
    assert sample.text == f"{CALL}\n<think>Hm</think>So 2"


def test_a_prefill_is_part_of_the_conversation_but_not_of_the_policys_text():
    for sample in (Sample([user("q"), assistant("<think>")], "Hm"), Sample("q", "Hm", prefill="<think>")):
        assert (sample.messages, sample.text) == ([user("q"), assistant("<think>Hm")], "Hm")


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_cannot_be_set(name):
    with pytest.raises(AttributeError):
        setattr(Sample("q", "a"), name, "other")


def test_reading_leaves_no_trace():
    sample, unread = Sample("q", CALL), Sample("q", CALL)
    sample.tool_calls.clear()
    sample.messages[-1]["content"] = "other"
    assert views(sample) == views(Sample("q", CALL))
    assert sample == unread and vars(sample) == vars(unread)
    assert pickle.dumps(sample) == pickle.dumps(unread)
    assert pickle.loads(pickle.dumps(sample)) == copy.deepcopy(sample) == unread
    assert dataclasses.replace(sample, completion="4").final_text == "4"


def test_a_copy_with_a_prefill_is_read_anew():
    sample = Sample("q", "Hm", "4", "group", {"step": 1})
    assert sample.final_text == "Hm"
    opened = with_markup(sample, "<think>", NO_TAGS)
    assert opened == dataclasses.replace(sample, prefill="<think>")
    assert (opened.final_text, sample.final_text, sample.prefill) == ("", "Hm", None)


@pytest.mark.parametrize(
    ("prompt", "repeated"),
    [
        ("q\n", [user("q")]),
        ([user("q")], [user("q")]),
        ([SYSTEM, user("q")], [user("q")]),
        ([SYSTEM, user("p"), assistant("b"), user("q")], [SYSTEM, user("p"), assistant("b"), user("q")]),
        ([user("p"), assistant("b"), user("q")], [user("q")]),
    ],
)
def test_a_completion_that_repeats_the_prompt_is_read_once(prompt, repeated):
    sample = Sample(prompt, [*repeated, assistant("a")])
    assert views(sample) == views(Sample(prompt, "a"))
    assert sample.completion == [*repeated, assistant("a")]


def test_another_user_turn_is_no_repeat():
    assert Sample("q", [user("p"), assistant("a")]).messages == [user("q"), user("p"), assistant("a")]


@pytest.mark.parametrize(
    ("blocks", "info", "expected"),
    [
        ([{"type": "image", "image": "a.png"}], {"image": "a.png"}, ["a.png"]),
        ([{"type": "image_url", "image_url": {"url": "a"}}, {"type": "image", "path": "b"}], {}, ["a", "b"]),
        ([{"type": "image", "image": None}], {"image": "a.png"}, ["a.png"]),
        ([], {"images": ["a", "b"], "image": None}, ["a", "b"]),
        ([], {"images": np.array(["a", "b"])}, ["a", "b"]),
        ([], {"image": {"bytes": b"a"}}, [{"bytes": b"a"}]),
        ([], {"images": [], "image": float("nan")}, []),
        ([{"type": "text", "text": "", "image": None}], {"image": ""}, []),
    ],
)
def test_images(blocks, info, expected):
    sample = Sample([user([*blocks, {"type": "text", "text": "q"}])], "a", info=info)
    assert (sample.question, sample.images) == ("q", expected)


def test_an_array_of_pixels_is_one_image():
    pixels = np.zeros((4, 4, 3))
    (image,) = Sample("q", "a", info={"image": pixels}).images
    assert image is pixels
