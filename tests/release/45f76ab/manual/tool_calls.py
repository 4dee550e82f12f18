"""The examples of docs/tool-calls.md."""

from rl_rewards import Sample, ToolCalls

expected = [{"name": "weather", "arguments": {"city": city}} for city in ("Oslo", "Lima")]
reply = '<tool_call>{"name": "weather", "arguments": {"city": "Lima"}}</tool_call>'
(score,) = ToolCalls(partial=True).score([Sample("Is it warmer in Oslo or Lima?", reply, expected)])
assert (score.value, score.reason) == (0.5, "1 of 2 expected calls; 'weather' was not called")
