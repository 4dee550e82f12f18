"""A tag inside code is content, and so are words that only resemble a format."""

import pytest

from rl_rewards import Format, Sample
from tests.support.rewards import values
from tests.support.templates import assistant

TAGS = ["</think>", "<think>", "<tool_call>", "<tool_response>", "[THINK]", "<answer>", "assistantfinal"]
PROGRAM = "```python\ndef f():\n    return 1\n```"


@pytest.mark.parametrize("tag", TAGS)
@pytest.mark.parametrize(
    "layout",
    [
        "```python\ndef f():\n    return 'TAG'\n```",
        "Here:\n```\nTAG\n```\nThat is all.",
        "~~~\nTAG\n~~~",
        "````markdown\n```python\nTAG\n```\n````",
        "1. Do this:\n   ```sh\n   grep 'TAG' log\n   ```",
        "It is `TAG`, or ``a ` TAG``.",
    ],
)
def test_a_tag_inside_code_is_content(layout, tag):
    reply = layout.replace("TAG", tag)
    assert Sample("q", reply).final_text == reply
    for sample in (
        Sample("q", f"<think>Hm</think>{reply}"),
        Sample("q", f"<think>Say:\n{reply}\n</think>\n{reply}"),
        Sample("q", f"Say:\n{reply}\n</think>\n{reply}", prefill="<think>"),
        Sample("q", [assistant(reply, reasoning_content="Hm")]),
    ):
        assert (sample.final_text, values(Format(), [sample])) == (reply, [1])


@pytest.mark.parametrize("draft", ["```python\nx = 1", "```\nx = 1", "a ` b", "```\na\n```\n```\nb", "~~~\n"])
@pytest.mark.parametrize("reply", ["4", PROGRAM, "```\n4\n```", "It is `4`.", f"{PROGRAM}\n{PROGRAM}"])
@pytest.mark.parametrize("gap", ["", "\n"])
def test_code_that_the_thinking_left_open_does_not_hide_its_end(draft, reply, gap):
    rest = f"Try:\n{draft}{gap}</think>{gap}{reply}"
    for sample in (
        Sample("q", f"<think>{rest}"),
        Sample("q", rest, prefill="<think>"),
        Sample("q", rest, prefill=""),
        Sample("q", [assistant(reply, reasoning_content=draft)]),
    ):
        assert sample.final_text == reply


def test_a_closing_tag_in_a_drafted_program_does_not_end_the_thinking():
    assert Sample("q", f"<think>Try:\n```python\nx = '</think>'\n```\n{PROGRAM}\nBut").final_text == ""


def test_a_fence_that_never_closes_hides_nothing():
    assert Sample("q", "```python\n4<tool_response>5").final_text == "```python\n4"


@pytest.mark.parametrize(
    "text",
    [
        "analysisResult = 1\nprint(analysisResult)",
        "analysisUser = User()",
        "finalAnswer = 4",
        "final4 = 4",
        "analysis_of(x)",
        "Here is my thought process: add. Here is my response: 4",
        "<response><code>200</code></response>",
        '{"name": "Ann", "parameters": {}}',
    ],
)
def test_ordinary_text_is_no_format(text):
    assert Sample("q", text).final_text == text


@pytest.mark.parametrize(
    ("opening", "closing", "prompt"),
    [
        ("Here is my thought process:", "Here is my response:", "Write after 'Here is my thought process:'"),
        ("Here's my thought process:", "Here's my response:", "Write after 'Here is my thought process:'"),
        ("analysis", "assistantfinal", "# Valid channels: analysis, commentary, final."),
    ],
)
def test_a_format_in_words_is_read_where_the_prompt_shows_it(opening, closing, prompt):
    assert Sample(prompt, f"{opening}Result 54.{closing}52").final_text == "52"
    assert Sample(prompt, f"{opening}Result 54.").final_text == ""


def test_ernies_wrapper_is_taken_off_unless_the_prompt_asks_for_it():
    reply = "<think>Hm</think>\n<response>\n4\n</response>\n"
    assert Sample("q", reply).final_text == "4"
    assert Sample("Use <response> as the root.", reply).final_text == "<response>\n4\n</response>"
