"""No markup hides what the policy wrote from a ban or a limit."""

import pytest

from rl_rewards import Instructions, Sample
from tests.support.rewards import values
from tests.support.templates import assistant, call, tool

BANS = {
    "punctuation:no_comma": {},
    "length_constraints:number_words": {"relation": "less than", "num_words": 8},
    "keywords:forbidden_words": {"forbidden_words": ["white"]},
    "change_case:english_lowercase": {},
}
REPLY, HIDDEN = "the snow is very cold today", "and wet, and White, and soft as wool"
CALL = '<tool_call>{"name": "f", "arguments": {"a": "HIDDEN"}}</tool_call>'.replace("HIDDEN", HIDDEN)
TOOLS = {"tools": [{"name": "f"}]}


def score(completion, name, info=None, arguments=None):
    row = {"instruction_id_list": [name], "kwargs": [arguments or BANS.get(name, {})]}
    return values(Instructions(), [Sample("q", completion, row, info=info or {}, prefill="")])[0]


@pytest.mark.parametrize("name", BANS)
@pytest.mark.parametrize("info", [{}, TOOLS], ids=["no tools", "tools"])
@pytest.mark.parametrize(
    "layout",
    [
        "REPLY <tool_response>HIDDEN",
        "<tool_result>HIDDEN</tool_result>REPLY",
        "HIDDEN<tool_response></tool_response>REPLY",
        "REPLY <tool_call>HIDDEN",
        "REPLY <think>HIDDEN",
        "HIDDEN<think>hm</think>REPLY",
        "<think>hm</think>HIDDEN</think>REPLY",
    ],
)
def test_words_behind_a_tag_count(layout, info, name):
    assert score(f"<think>{HIDDEN}</think>{REPLY}", name, info) == 1
    assert score(layout.replace("REPLY", REPLY).replace("HIDDEN", HIDDEN), name, info) == 0


@pytest.mark.parametrize("name", BANS)
def test_a_call_counts_only_where_there_are_no_tools(name):
    for completion in (REPLY + CALL, [assistant(REPLY, tool_calls=[call("f", a=HIDDEN)])]):
        assert [score(completion, name, info) for info in ({}, TOOLS)] == [0, 1]


def test_an_agents_earlier_words_count_against_bans_but_need_not_have_the_replys_shape():
    def rollout(preamble):
        return [
            assistant(preamble, tool_calls=[call("f", a=HIDDEN)]),
            tool(HIDDEN),
            assistant('{"snow": "cold"}'),
        ]

    assert score(rollout("Let me look"), "punctuation:no_comma") == 1
    assert score(rollout("Well, let me look"), "punctuation:no_comma") == 0
    assert score(rollout("Well, let me look"), "detectable_format:json_format") == 1


def test_words_behind_a_tag_meet_no_constraint():
    assert (
        score(f"{REPLY}<tool_response>{HIDDEN}", "keywords:existence", arguments={"keywords": ["wool"]}) == 0
    )
