"""What a reward is given."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from rl_rewards.chat import messages as chat
from rl_rewards.chat.call_syntax import ToolCall
from rl_rewards.chat.messages import Message, Text, is_chat
from rl_rewards.chat.rollout import Rollout
from rl_rewards.core.groups import digest
from rl_rewards.errors import UsageError, excerpt


class _Readable:
    __slots__ = ("_markup", "_rollout")  # Slots keep the cached reading out of `vars(sample)`.


# Each of these takes a sample and a value. A frozen dataclass refuses plain assignment.
cache_markup = vars(_Readable)["_markup"].__set__  # The value is the completion's `find_markup`.
_cache_rollout = vars(_Readable)["_rollout"].__set__


@dataclass(frozen=True)
class Sample(_Readable):
    """One completion to score, with its prompt and the rest of its row.

    Read it through `question`, `text`, `final_text`, `tool_calls`, `messages` and `images`. They work alike
    on strings and on chat messages, and know the usual formats of thinking and tool calls.

    Args:
        prompt: A string, or a list of chat messages.
        completion: What the policy replied: a string, or a list of chat messages.
        reference: What a reward checks the reply against, such as the right answer or a list of tests.
        group: Samples with the same value are compared with each other, as by `Normalize`. By default a
            group is the samples with the same prompt, reference and images.
        info: The row's other columns. A trainer adds `step` and `completion_ids` if it has them.
        prefill: The text with which the chat template opened the reply, such as "<think>". It is "" if the
            template opens nothing, and None if that is not known.

    Example:
        >>> from rl_rewards import Sample
        >>> sample = Sample("What is 6 * 7?", "<think>Six sevens.</think> It is 42.", reference="42")
        >>> sample.final_text
        'It is 42.'
    """

    prompt: Text
    completion: Text
    reference: Any = None
    group: Hashable | None = None
    info: Mapping[str, Any] = field(default_factory=dict)
    prefill: str | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        # Reading an empty slot is slow, so both are filled.
        cache_markup(self, None)
        _cache_rollout(self, None)
        for name, value in (("prompt", self.prompt), ("completion", self.completion)):
            if not isinstance(value, str) and not is_chat(value):
                raise UsageError(
                    f"the {name} must be a string or a list of messages that each have a 'role', "
                    f"not {excerpt(value, 80)}"
                )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    @property
    def question(self) -> str:
        """The last user message, or the whole of a plain prompt."""
        return chat.question(self.prompt)

    @property
    def text(self) -> str:
        """All that the policy wrote: thinking and tool calls, but no tool's result."""
        return read(self).text

    @property
    def final_text(self) -> str:
        """Its last turn without thinking or tool calls; empty if the thinking never closed."""
        return read(self).final_text

    @property
    def tool_calls(self) -> list[ToolCall]:
        """Its well-formed calls in order, each with `name` and `arguments`; none from inside thinking."""
        return read(self).tool_calls

    @property
    def messages(self) -> list[Message]:
        """The whole conversation, prompt included."""
        return read(self).messages

    @property
    def images(self) -> list[Any]:
        """The pictures in the prompt, or else in an `images` or `image` column."""
        return chat.images(self.prompt, self.info)

    @property
    def group_key(self) -> str:
        """A short text that is the same, in every process, for the samples of one group."""
        return digest([self.prompt, self.reference, *self.images] if self.group is None else [self.group])


def read(sample: Sample) -> Rollout:
    """Return the parsed completion behind a sample's views. It is made once."""
    rollout = getattr(sample, "_rollout", None)
    if rollout is None:
        rollout = Rollout(sample.prompt, sample.completion, sample.prefill, getattr(sample, "_markup", None))
        _cache_rollout(sample, rollout)
    return rollout


def with_prefill(sample: Sample, prefill: str) -> Sample:
    """Return a copy of the sample with this prefill, several times faster than `dataclasses.replace`."""
    if type(sample) is not Sample:
        return replace(sample, prefill=prefill)  # A subclass may do more when it is built.
    fields = sample.__dict__.copy()
    fields["prefill"] = prefill
    copy = object.__new__(Sample)
    object.__setattr__(copy, "__dict__", fields)
    cache_markup(copy, None)
    _cache_rollout(copy, None)
    return copy
