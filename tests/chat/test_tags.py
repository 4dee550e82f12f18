"""The `tags` setting, on Search-R1's format and on thinking that no table knows."""

import json

import pytest

from rl_rewards import Format, Log, RewardError, Sample, Sum, ToolCalls, Verifier, load
from tests.support.commands import COMMAND, run
from tests.support.rewards import values

SEARCH = {"call": "search", "result": "information"}
PONDER = {"thinking": ["(ponder)", "(done)"]}
SEARCHED = "<think>Look it up.</think><search> capital of Peru </search>\n\n<information>{}</information>\n\n"


def test_a_search_r1_rollout():
    copied = SEARCHED.format("Doc 1: <answer>Lima</answer>")
    answered = SEARCHED.format("Doc 1: Lima.") + "<think>So Lima.</think><answer>Lima</answer>"
    samples = [Sample("q", text, "Lima") for text in (copied, answered)]
    assert values(Verifier(tags=SEARCH), samples) == [0, 1]
    assert values(Format(answer=True, tags=SEARCH), samples) == [0, 1]

    sample = Sample("q", answered, tags=SEARCH)
    assert sample.tool_calls == [("search", {"text": "capital of Peru"})]
    assert [message["role"] for message in sample.messages] == ["user", "assistant", "tool", "assistant"]


def test_a_call_in_json_keeps_its_own_name():
    reply = '@@{"name": "f", "arguments": {"a": 1}}$$'
    sample = Sample("q", reply, [{"name": "f", "arguments": {"a": 1}}])
    assert values(ToolCalls(tags={"call": ("@@", "$$")}), [sample]) == [1]


def test_own_thinking_can_be_opened_by_the_prefill_or_the_prompt():
    draft, whole = "The answer is 54.", "The answer is 54.(done)The answer is 52."
    samples = [Sample("q", text, answer) for text in (draft, whole) for answer in (54, 52)]
    assert values(Verifier(tags=PONDER, prefill="(ponder)"), samples) == [0, 0, 0, 1]
    assert values(Sum([Verifier(tags=PONDER)], prefill="(ponder)"), samples) == [0, 0, 0, 1]
    assert values(Verifier(tags=PONDER), [Sample("q(ponder)\n", draft, 54)]) == [0]
    with pytest.raises(RewardError, match="may be a draft"):
        Verifier(tags=PONDER).score(samples)


@pytest.mark.parametrize("prefill", ["(ponder)", "<ponder>\n", "Thinking:"])
def test_a_prefill_that_opens_no_known_format_is_refused(prefill):
    with pytest.raises(RewardError, match=r"opens no known format.*tags"):
        Verifier(prefill=prefill).start()


@pytest.mark.parametrize("prefill", ["", "\n", "Sure. <think>", "<think>\n\n</think>\n\n", "```python\n"])
def test_other_prefills_are_understood(prefill):
    assert values(Verifier(prefill=prefill), [Sample("q", "</think>4", 4)]) == [1]


@pytest.mark.parametrize(
    ("tags", "message"),
    [
        ({"calls": "search"}, "Did you mean 'call'"),
        ({"call": "<search>"}, "a tag's name, such as 'search'"),
        ({"call": ["<a>", ""]}, "opening and closing texts"),
        ({"call": "a", "result": "a"}, "one text twice"),
        ("search", "is a mapping"),
    ],
)
def test_bad_tags_are_refused_when_the_reward_is_built(tags, message):
    with pytest.raises(RewardError, match=message):
        Verifier(tags=tags)


def test_settings_add_up_and_must_not_contradict():
    sample = Sample("q", "<information>\\boxed{4}</information>(ponder)\\boxed{4}", 4)
    assert values(Sum([Verifier(tags=PONDER)], tags=SEARCH), [sample]) == [0]
    with pytest.raises(RewardError, match="other tags"):
        Sum([Verifier(tags={"call": "find"})], tags=SEARCH).start()


def test_tags_come_from_a_config_and_stay_in_the_log(tmp_path):
    (tmp_path / "reward.yaml").write_text("type: verifier\ntags: {call: search, result: information}\n")
    sample = Sample("q", SEARCHED.format("<answer>Lima</answer>"), "Lima")
    assert values(load(tmp_path / "reward.yaml"), [sample]) == [0]
    with Log(Verifier(), tmp_path / "log.jsonl", tags=SEARCH) as logged:
        logged.score([sample])
    assert (
        json.loads(run(*COMMAND, "score", "verifier", tmp_path / "log.jsonl", check=True).stdout)["score"]
        == 0
    )
