"""Reading a prompt or a completion as text, whether it came as a string or as chat messages."""

from collections.abc import Mapping

from rl_rewards.core.sample import Message, Sample, Text

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


def content(message: Message) -> str:
    """A message's text. Images and other blocks are left out."""
    value = message.get("content")
    if isinstance(value, list | tuple):
        return "".join(
            str(block.get("text") or "" if isinstance(block, Mapping) else block) for block in value
        )
    return "" if value is None else str(value)


def reasoning(message: Message) -> str | None:
    """The thinking that a trainer's parser moved out of the content, if it did."""
    return next((str(message[key]) for key in _REASONING_KEYS if message.get(key)), None)


def question(prompt: Text) -> str:
    """What was asked: the last user message, or the whole of a plain prompt."""
    if isinstance(prompt, str):
        return prompt
    return next((content(message) for message in reversed(prompt) if message["role"] == "user"), "")


def assistant_turns(completion: Text) -> list[str]:
    """What the policy wrote in each turn, with parsed reasoning put back. Tool results are not its text."""
    if isinstance(completion, str):
        return [completion]
    return [_as_written(message) for message in completion if message["role"] == "assistant"]


def full_text(completion: Text) -> str:
    """All that the policy wrote, thinking included."""
    return "\n".join(assistant_turns(completion))


def final_text(sample: Sample) -> str:
    """The policy's last turn without its thinking. Thinking that never closes leaves nothing."""
    turns = assistant_turns(sample.completion)
    before, closed, after = (turns[-1] if turns else "").rpartition(THINK_CLOSE)
    if not closed and len(turns) == 1 and opens_thinking(sample.prompt):
        return ""
    if closed and not after.strip() and THINK_OPEN in before:
        after = before.rpartition(THINK_OPEN)[0].rpartition(THINK_CLOSE)[2]  # it answered, then thought
    return after.partition(THINK_OPEN)[0].strip()


def opens_thinking(prompt: Text) -> bool:
    """Whether the prompt ends inside a <think>, as a rendered template or a prefilled turn can."""
    if not isinstance(prompt, str):
        prompt = content(prompt[-1]) if prompt and prompt[-1]["role"] == "assistant" else ""
    return prompt.rstrip().endswith(THINK_OPEN)


def _as_written(message: Message) -> str:
    thought = reasoning(message)
    return content(message) if thought is None else f"{THINK_OPEN}{thought}{THINK_CLOSE}{content(message)}"
