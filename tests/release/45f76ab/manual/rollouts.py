"""The examples of docs/rollouts.md."""

from rl_rewards import Sample

sample = Sample(
    "What is 6 * 7?",
    '<think>Use the tool.</think><tool_call>{"name": "multiply", "arguments": {"a": 6, "b": 7}}</tool_call>'
    "<tool_response>42</tool_response>It is 42.",
)
assert sample.final_text == "It is 42."
assert [(call.name, call.arguments) for call in sample.tool_calls] == [("multiply", {"a": 6, "b": 7})]
assert [message["role"] for message in sample.messages] == ["user", "assistant", "tool", "assistant"]

from rl_rewards import Verifier

cut_off = Sample("What is 6 * 9?", "So the answer is 54. Let me check", reference="54")
assert Verifier().score([cut_off])[0].value == 1
assert Verifier(prefill="<think>").score([cut_off])[0].value == 0
