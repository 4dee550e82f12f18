"""Proving that we can read a model's own format, by reading back what its chat template renders."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from rl_rewards.chat.calls import Untyped
from rl_rewards.chat.clues import tags_shown_by
from rl_rewards.chat.markers import find_markers
from rl_rewards.chat.messages import REASONING_KEYS, Message
from rl_rewards.chat.rollout import Rollout
from rl_rewards.chat.tags import Tags
from rl_rewards.chat.templates import common_prefix
from rl_rewards.errors import excerpt

# It takes the messages and the template's keyword arguments.
Render = Callable[..., str]

_QUESTION = [{"role": "user", "content": "ProbeQuestion"}]
_THOUGHT, _ANSWER, _TOOL, _ARGUMENTS = "ProbeThought", "ProbeAnswer", "probe_tool", {"place": "ProbeValue"}
_PARAMETERS = {"type": "object", "properties": {"place": {"type": "string", "description": "Where."}}}
_TOOLS = [
    {"type": "function", "function": {"name": _TOOL, "description": "Looks.", "parameters": _PARAMETERS}}
]


def unread_thinking(render: Render, tags: Tags) -> str | None:
    """Return the template's thinking, as an excerpt, if we would take it for the answer."""
    thoughts = dict.fromkeys(REASONING_KEYS, _THOUGHT)
    rendered = _render_reply(render, {"content": _ANSWER, **thoughts})
    if rendered is None or _ANSWER not in rendered[1]:
        return None
    prompt, reply, opening = rendered
    tags = tags.filled_from(tags_shown_by(prompt))
    if _THOUGHT in reply:
        final_text = Rollout(prompt, reply, "", tags).final_text
        return None if _ANSWER in final_text and _THOUGHT not in final_text else excerpt(reply, 200)
    # The template drops past thinking, so all that it shows is how it opens a reply.
    is_known = not opening.strip() or find_markers(opening, tags, None)
    return None if is_known else excerpt(opening, 200)


def unread_call(render: Render, tags: Tags) -> str | None:
    """Return a tool call as the template writes it, as an excerpt, if we cannot read that."""
    for arguments in (_ARGUMENTS, json.dumps(_ARGUMENTS)):  # Some templates take only text.
        call = {"type": "function", "id": "probecall", "function": {"name": _TOOL, "arguments": arguments}}
        rendered = _render_reply(render, {"content": "", "tool_calls": [call]}, tools=_TOOLS)
        if rendered is not None and _TOOL in rendered[1]:
            _, reply, _ = rendered
            calls = Rollout("", reply, "", tags).with_tools().tool_calls
            found = [(name, {key: _stripped(value) for key, value in given.items()}) for name, given in calls]
            return None if found == [(_TOOL, _ARGUMENTS)] else excerpt(reply, 200)
    return None


def _stripped(value: Any) -> Any:
    return value.strip() if isinstance(value, Untyped) else value


def _render_reply(render: Render, fields: Message, **options: Any) -> tuple[str, str, str] | None:
    """Return what the template writes before a reply and for it, and what only a new reply is opened with.

    The result is None if the template refuses such a reply, which then shows nothing of the model's format.
    """
    conversation: Sequence[Message] = [*_QUESTION, {"role": "assistant", **fields}]
    try:
        asked = render(_QUESTION, add_generation_prompt=True, **options)
        answered = render(conversation, add_generation_prompt=False, **options)
    except Exception:
        return None
    # What stands before the question can differ, as when it holds the time.
    head, question, after_asking = asked.rpartition(_QUESTION[0]["content"])
    after_question = answered.rpartition(_QUESTION[0]["content"])[2]
    shared = common_prefix(after_asking, after_question)
    return head + question + shared, after_question[len(shared) :], after_asking[len(shared) :]
