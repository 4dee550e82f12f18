"""Refusing a model whose thinking or tool calls the rewards of a tree would misread."""

from rl_rewards.chat.probe import Render, unread_call, unread_thinking
from rl_rewards.core.tree import Node
from rl_rewards.errors import UsageError


def check_template(root: Node, render: Render, has_tools: bool = False, has_parser: bool = False) -> None:
    """Raise if a reward depends on markup that does not come back from the policy's chat template.

    Args:
        has_tools: The rows offer tools, so every reward that reads replies must tell calls from words.
        has_parser: The trainer takes the calls out of the text itself.
    """
    readers = [node for node in root.walk() if node.traits.needs_prefill]
    for node in {node.tags: node for node in readers}.values():
        unread = unread_thinking(render, node.tags)
        if unread:
            raise _unknown_format(node, "thinking", unread, "a draft could be paid as an answer")
    if has_parser:
        return
    readers = [node for node in readers if has_tools or node.traits.needs_tool_calls]
    for node in {node.tags: node for node in readers}.values():
        unread = unread_call(render, node.tags)
        if unread:
            raise _unknown_format(node, "call", unread, "a call would be taken for words")


def _unknown_format(node: Node, key: str, unread: str, harm: str) -> UsageError:
    return UsageError(
        f"'{node.name}' cannot read the {key} that the policy's chat template writes, {unread}, so {harm}. "
        f"Name its opening and closing texts in the setting tags: tags={{'{key}': ['OPEN', 'CLOSE']}}."
    )
