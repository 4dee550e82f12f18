"""What a reward is given."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from rl_rewards.chat import messages as chat
from rl_rewards.chat.calls import ToolCall, without_deep_calls
from rl_rewards.chat.layouts import read_text
from rl_rewards.chat.messages import Message, Text
from rl_rewards.chat.rollout import Rollout
from rl_rewards.chat.tags import NO_TAGS, Tags, TagsSetting, read_tags
from rl_rewards.core.environment import InTransit
from rl_rewards.core.groups import digest
from rl_rewards.errors import UsageError, excerpt
from rl_rewards.plain import widen_floats

POLICY_TOKENS = "policy_tokens"  # In `info`, this counts the `completion_ids` that the policy wrote.
EVALUATION = "is_evaluation"  # In `info`, this is True for a sample that the trainer does not learn from.


class _Readable:
    __slots__ = ("_cues", "_rollout")  # Slots keep the cached reading out of `vars(sample)`.


# Each of these takes a sample and a value. A frozen dataclass refuses plain assignment.
cache_cues = vars(_Readable)["_cues"].__set__  # The value is the completion's `find_cues`.
_cache_rollout = vars(_Readable)["_rollout"].__set__


@dataclass(frozen=True)
class Sample(_Readable):
    """One completion to score, with its prompt and the rest of its row.

    Read it through `question`, `text`, `final_text`, `tool_calls`, `messages` and `images`. They work alike
    on strings and on chat messages, and know the usual formats of thinking and tool calls.

    Args:
        prompt: A string, or a list of chat messages. Other known layouts, such as ShareGPT's, become those.
        completion: What the policy replied: a string, or a list of chat messages.
        reference: What a reward checks the reply against, such as the right answer or a list of tests.
        group: Samples with the same value are compared with each other, as by `Normalize`. A trainer gives
            its own groups. With None, a group is the samples with the same prompt, reference and images.
        info: The row's other columns. A trainer adds `step` and `completion_ids` if it has them.
        prefill: The text with which the chat template opened the reply, such as "<think>". It is "" if the
            template opens nothing, and None if that is not known.
        truncated: Whether generation stopped at the token limit, or None if nobody knows.
        tags: The policy's own markup, as in the setting `tags` of a `Reward`, which fills this in.
        environment: The rollout's environment under TRL's `environment_factory`. From a log or on a server,
            it has only the attributes that the environment's class lists in `state_attributes`.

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
    truncated: bool | None = field(default=None, kw_only=True)
    tags: TagsSetting | None = field(default=None, kw_only=True)
    environment: Any = field(default=None, kw_only=True, repr=False, compare=False)

    def __post_init__(self) -> None:
        # Reading an empty slot is slow, so both are filled.
        cache_cues(self, None)
        _cache_rollout(self, None)
        if not isinstance(self.prompt, str):
            object.__setattr__(self, "prompt", read_text(self.prompt, "prompt"))
        if not isinstance(self.completion, str):
            completion = read_text(self.completion, "completion")
            object.__setattr__(self, "completion", without_deep_calls(completion))  # type: ignore[arg-type]
        if self.reference is not None and not isinstance(self.reference, str):
            object.__setattr__(self, "reference", widen_floats(self.reference))
        if self.truncated is not None and type(self.truncated) is not bool:
            if self.truncated not in (0, 1):
                raise UsageError(f"truncated must be True, False or None, not {excerpt(self.truncated, 80)}")
            object.__setattr__(self, "truncated", bool(self.truncated))
        if self.tags is not None:
            object.__setattr__(self, "tags", read_tags(self.tags).as_setting() or None)

    def __getstate__(self) -> dict[str, Any]:
        if self.environment is None:
            return vars(self)
        return {**vars(self), "environment": InTransit(self.environment)}

    def __copy__(self) -> "Sample":
        return _copy_with(self, {})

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
        """The pictures in the prompt, or else in an `images` or `image` column, and then those from tools."""
        returned = chat.tool_images(chat.without_repeat(self.prompt, self.completion))
        return prompt_images(self) + returned

    @property
    def group_key(self) -> str:
        """A short text that is the same, in every process, for the samples of one group."""
        if self.group is not None:
            return digest([self.group])
        return digest([self.prompt, self.reference, *prompt_images(self)])


def read(sample: Sample) -> Rollout:
    """Return the parsed completion behind a sample's views. It is made once."""
    rollout = getattr(sample, "_rollout", None)
    if rollout is None:
        tags = NO_TAGS if sample.tags is None else tags_of(sample)
        cues = getattr(sample, "_cues", None)
        rollout = Rollout(sample.prompt, sample.completion, sample.prefill, tags, sample.info, cues)
        _cache_rollout(sample, rollout)
    return rollout


def tags_of(sample: Sample) -> Tags:
    return NO_TAGS if sample.tags is None else read_tags(sample.tags)


def prompt_images(sample: Sample) -> list[Any]:
    """Return the pictures that the policy was shown at the start, which a group's samples share."""
    return chat.images(sample.prompt, sample.info)


def with_markup(sample: Sample, prefill: str | None, tags: Tags) -> Sample:
    """Return the sample with this prefill and these tags, wherever it has none of its own."""
    changes: dict[str, Any] = {} if prefill is None or sample.prefill is not None else {"prefill": prefill}
    if tags is not NO_TAGS:
        merged = tags_of(sample).filled_from(tags).as_setting() or None
        if merged != sample.tags:
            changes["tags"] = merged
    if not changes:
        return sample
    # A subclass may do more when it is built.
    return _copy_with(sample, changes) if type(sample) is Sample else replace(sample, **changes)


def _copy_with(sample: Sample, changes: dict[str, Any]) -> Sample:
    """Copy a sample without its cached reading, several times faster than `dataclasses.replace`."""
    copy = object.__new__(type(sample))
    object.__setattr__(copy, "__dict__", sample.__dict__ | changes)
    cache_cues(copy, None)
    _cache_rollout(copy, None)
    return copy
