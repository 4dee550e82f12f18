"""Compares the policy's tool calls with the expected ones."""

from rl_rewards.rewards.tool_calls.tool_calls import ToolCalls

__all__ = ["ToolCalls"]
