"""What a reward is given."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rl_rewards.errors import UsageError, excerpt

Message = Mapping[str, Any]
Text = str | Sequence[Message]


@dataclass(frozen=True)
class Sample:
    """A completion to score. Prompt and completion are each a string or chat messages.

    `info` holds the other columns and, from a trainer that has them, `step` and `completion_ids`.
    `prefill` is the text with which the chat template opened the reply, or None if that is not known.
    """

    prompt: Text
    completion: Text
    reference: Any = None
    group: Hashable | None = None
    info: Mapping[str, Any] = field(default_factory=dict)
    prefill: str | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        for name, value in (("prompt", self.prompt), ("completion", self.completion)):
            if not isinstance(value, str) and not is_chat(value):
                raise UsageError(
                    f"the {name} must be a string or a list of messages that each have a 'role', "
                    f"not {excerpt(value, 80)}"
                )


def is_chat(value: object) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(m, Mapping) and "role" in m for m in value)
