from rl_rewards import Sample, Score
from rl_rewards.diagnostics.examples import Example
from tests.support.templates import assistant, call, tool


def test_a_page_shows_a_turn_that_is_only_a_call():
    sample = Sample("q", [assistant(None, tool_calls=[call("f", a=1)]), tool("2")])
    shown = Example.of(sample, Score(1)).completion
    assert shown == '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'
