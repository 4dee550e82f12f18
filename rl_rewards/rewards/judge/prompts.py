"""What a judge is shown for one sample: the template's fields, the images, and shorter versions."""

import copy
import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal
from weakref import WeakKeyDictionary

from rl_rewards.chat.layouts import is_conversation, read_conversation
from rl_rewards.chat.messages import Message, content, is_chat, tool_images, without_repeat
from rl_rewards.chat.quoting import MIN_CUT_CHARS, escape_control_tokens
from rl_rewards.chat.rollout import Rollout
from rl_rewards.core.columns import ABSENT, column
from rl_rewards.core.sample import Sample, prompt_images, read, tags_of, with_markup
from rl_rewards.errors import UsageError, suggest
from rl_rewards.plain import json_line
from rl_rewards.rewards.judge import transcripts
from rl_rewards.rewards.judge.images import ImageIndex, ImageSet
from rl_rewards.rewards.judge.labels import Labels
from rl_rewards.rewards.judge.templates import (
    INFO_PREFIX,
    PAIR_FIELDS,
    PROMPT_FIELDS,
    RESPONSE_FIELDS,
    Template,
    section_tag_pattern,
)
from rl_rewards.rewards.judge.transcripts import Segment
from rl_rewards.rewards.stored import is_padding

ResponseView = Literal["final", "last_line", "full"]
Messages = list[dict[str, Any]]
FieldContents = Mapping[str, Sequence[Segment]]
Cuts = Mapping[str, int]  # This maps each field that is cut to the characters that it keeps.

DOES_NOT_FIT = "the template and the reference are too long for the judge, even with the rest cut short"
IS_REFERENCE = "judge_is_reference"  # This column marks the one of a pair that the policy did not write.
MAX_TOOL_IMAGES = 8  # The policy decides how many there are, and must not be able to overfill the judge.

_HARMLESS_REPLY = (Segment("I do not know."),)
_POLICY_FIELDS = (*RESPONSE_FIELDS, *PAIR_FIELDS)  # These hold what the policy wrote.
_REPLY_POSITIONS = {"response": 0, "transcript": 0, "response_a": 0, "response_b": 1}
_MULTI_TURN_FIELDS = ("conversation", "transcript", *PAIR_FIELDS)
_MAX_SMALL_PROMPT_CHARS = 2_000


class PromptFormat:
    """A template, with the settings that say how a sample fills it."""

    def __init__(
        self,
        template: Template,
        is_built_in: bool,
        system: Template | None,
        view: ResponseView,
        max_response_chars: int,
    ) -> None:
        self.template = template
        self.max_response_chars = max_response_chars
        self._system = system
        self._system_text = system.fill({}) if system else None
        self._view = view
        self._section_tags = section_tag_pattern(template.text) if is_built_in else None
        self._shows_turns = any(field in _MULTI_TURN_FIELDS for field in template.fields)

    def describe_bare_column(self, info: Mapping[str, Any]) -> str:
        """Return a message on a column's name that stands in braces and would not be filled, or else ""."""
        problem = self.template.describe_bare_column(info)
        return problem or (self._system.describe_bare_column(info) if self._system else "")

    def contents(self, sample: Sample, hidden: Sequence[int] = ()) -> FieldContents:
        """Return what a sample puts in each field. The replies at the `hidden` positions are replaced."""
        sample = copy.copy(sample)  # A sample caches its parsed turns, which would double a batch's memory.
        return {
            field: _HARMLESS_REPLY if _REPLY_POSITIONS.get(field) in hidden else self._content(field, sample)
            for field in self.template.fields
        }

    def messages(self, contents: FieldContents, cuts: Cuts) -> Messages:
        """Return the chat for the judge. A field without contents is left empty."""
        texts = {
            field: transcripts.render(contents.get(field, ()), cuts.get(field), self._escape)
            for field in self.template.fields
        }
        user_message = {"role": "user", "content": self.template.fill(texts)}
        if self._system_text is None:
            return [user_message]
        return [{"role": "system", "content": self._system_text}, user_message]

    def _content(self, field: str, sample: Sample) -> Sequence[Segment]:
        if field == "question":
            return (Segment(sample.question),)
        if field == "reference":
            return (Segment(as_text(sample.reference)),)
        if field == "response":
            text = sample.text if self._view == "full" else read(sample).reply
            if self._view == "last_line":
                text = text.rpartition("\n")[2].strip()
            return (Segment(text),)
        if field == "conversation":
            return transcripts.conversation(sample)
        if field == "transcript":
            with_thinking = self._view == "full"
            is_empty = not sample.text.strip() if with_thinking else transcripts.is_empty_reply(sample)
            return () if is_empty else transcripts.transcript(sample, with_thinking)
        if field in PAIR_FIELDS:
            reply = compared_replies(sample)[PAIR_FIELDS.index(field)]
            return self._content("response" if transcripts.is_single_reply(reply) else "transcript", reply)

        name = field.removeprefix(INFO_PREFIX)
        value = column(sample.info, name)
        if value is ABSENT:
            choices = suggest(name, map(str, sample.info)) if sample.info else "The sample has none."
            raise UsageError(f"the judge's template has {{{field}}}, but no column is '{name}'. {choices}")
        return (Segment(as_text(value)),)

    def _escape(self, text: str) -> str:
        """Break up anything in untrusted text that could pass for the prompt's own markup."""
        if self._section_tags:
            text = self._section_tags.sub("< ", text)
        if self._shows_turns:
            text = transcripts.escape_transcript_tags(text)
        return escape_control_tokens(text)


class Prompt:
    """One sample's prompt. It keeps no long text, so that a batch of any size can wait its turn.

    Without an `image_index`, the sample's images are left out.

    Attributes:
        size: The characters in all fields, before any cut.
        blank_fields: The fields that hold only white space.
        digests: A hash of each field's contents.
        key: A value that is equal for equal prompts.
    """

    def __init__(
        self,
        prompt_format: PromptFormat,
        labels: Labels,
        sample: Sample,
        image_index: ImageIndex | None,
        hidden: Sequence[int] = (),
    ) -> None:
        self.labels = labels
        self._format = prompt_format
        self._sample = sample
        self._image_index = image_index
        self._hidden = hidden
        self.images = (
            _images_shown(sample, prompt_format.template, hidden, image_index) if image_index else None
        )

        contents = prompt_format.contents(sample, hidden)
        self.blank_fields: tuple[str, ...] = ()
        self.digests: dict[str, bytes] = {}
        self._field_sizes: dict[str, int] = {}
        for field, segments in contents.items():
            size = 0
            hashed = hashlib.sha256()
            is_blank = True
            for text, before, after in segments:
                size += len(before) + len(text) + len(after)
                hashed.update(f"{before}{len(text)}:{text}".encode(errors="surrogatepass"))
                if text and not text.isspace():
                    is_blank = False
            self._field_sizes[field] = size
            self.digests[field] = hashed.digest()
            if is_blank:
                self.blank_fields += (field,)
        self.size = sum(self._field_sizes.values())
        self.key = (prompt_format, self.images, self.policy_positions, *self.digests.values())
        self._cached_contents = contents if self.size <= _MAX_SMALL_PROMPT_CHARS else None

    @property
    def is_small(self) -> bool:
        """Whether the request is so quick to build that a trip to another thread would cost more."""
        return self._cached_contents is not None and self.images is None

    @property
    def has_empty_response(self) -> bool:
        return all(field in self.blank_fields for field in RESPONSE_FIELDS if field in self.digests)

    @property
    def replies_differ_in_images(self) -> bool:
        return self.images is not None and len(set(self.images.returned)) > 1

    @property
    def prefix_key(self) -> str:
        """A text that is equal within a group, which keeps the group on the replica that has it cached."""
        return b"".join([self.digests.get(field, b"") for field in (*PROMPT_FIELDS, "reference")]).hex()

    @property
    def policy_positions(self) -> tuple[int, ...]:
        """The positions of the replies that the policy wrote: 0, or in a pair 0, 1 or both."""
        if PAIR_FIELDS[0] not in self.digests:
            return (0,)
        pair = self._sample.info["pair"]
        return tuple(position for position in (0, 1) if IS_REFERENCE not in pair[position].info)

    def hiding(self, positions: Sequence[int]) -> "Prompt":
        """Return this prompt with a harmless reply in place of those at these positions."""
        return Prompt(self._format, self.labels, self._sample, self._image_index, positions)

    def messages(self, cuts: Cuts) -> Messages:
        contents = self._cached_contents or self._format.contents(self._sample, self._hidden)
        return self._format.messages(contents, cuts)

    def cuts_to_try(self) -> Iterator[Cuts]:
        """Yield the cuts that `max_response_chars` demands, and then ever deeper ones.

        What the policy wrote is halved down to `MIN_CUT_CHARS` characters, and only then what it was asked.
        """
        max_response_chars = self._format.max_response_chars
        cuts = self._cut(_POLICY_FIELDS, max_response_chars)
        yield cuts

        limit = min(self._longest(_POLICY_FIELDS), max_response_chars)
        while limit > MIN_CUT_CHARS:
            limit = max(limit // 2, MIN_CUT_CHARS)
            cuts = self._cut(_POLICY_FIELDS, limit)
            yield cuts

        limit = self._longest(PROMPT_FIELDS)
        while limit > MIN_CUT_CHARS:
            limit = max(limit // 2, MIN_CUT_CHARS)
            yield cuts | self._cut(PROMPT_FIELDS, limit)

    def describe(self, cuts: Cuts) -> str:
        """Return the note on these cuts for a score's reason."""
        return "; ".join(
            f"{field} cut from {self._field_sizes[field]:,} to {limit:,} characters"
            for field, limit in cuts.items()
        )

    def _cut(self, fields: Sequence[str], limit: int) -> dict[str, int]:
        return {field: limit for field in fields if self._field_sizes.get(field, 0) > limit}

    def _longest(self, fields: Sequence[str]) -> int:
        return max(self._field_sizes.get(field, 0) for field in fields)


# A reply is in many pairs. Each copy of it would be parsed anew, so the copy is kept while the reply lives.
_with_judges_markup: WeakKeyDictionary[Rollout, dict[Any, Sample]] = WeakKeyDictionary()


def compared_replies(sample: Sample) -> list[Sample]:
    """Return the two samples that `Pairwise` asks about, with the judge's own `prefill` and `tags`."""
    markup = (sample.prefill, tags_of(sample))
    replies = []
    for reply in sample.info["pair"]:
        filled = with_markup(reply, *markup)
        if filled is not reply:
            filled = _with_judges_markup.setdefault(read(reply), {}).setdefault(markup, filled)
        replies.append(filled)
    return replies


def _images_shown(
    sample: Sample, template: Template, hidden: Sequence[int], index: ImageIndex
) -> ImageSet | None:
    """Return the prompt's pictures and the last ones that tools returned to each reply, or None if none."""
    replies = sample.info["pair"] if PAIR_FIELDS[0] in template.fields else [sample]
    returned = []
    for position, reply in enumerate(replies):
        if position not in hidden:
            from_tools = tool_images(without_repeat(reply.prompt, reply.completion))
            returned.append(index.identify(from_tools[-MAX_TOOL_IMAGES:], is_from_tool=True))
    asked = index.identify(prompt_images(sample), is_from_tool=False)
    return ImageSet(asked, tuple(returned)) if asked or any(returned) else None


def as_conversation(cell: Any) -> Sequence[Message] | None:
    """Return the messages in a cell, in any known layout, or None if the cell holds other data."""
    if not is_conversation(cell):
        return None
    try:
        messages = read_conversation(cell)
    except UsageError:  # Other data has such keys too, as in {"from": "Paris", "value": 120}.
        return cell if is_chat(cell) else None
    has_reply = any(message["role"] == "assistant" for message in messages or ())
    return messages if has_reply or is_chat(cell) else None


def as_text(cell: Any) -> str:
    """Return a reference or another column's value as the judge sees it. An empty cell gives ""."""
    if is_padding(cell):
        return ""
    if isinstance(cell, str):
        return cell
    if type(cell) is int:  # This common case skips the round trip through JSON.
        return str(cell)
    data = json.loads(json_line(cell))
    if isinstance(data, str):
        return data
    if data == []:
        return ""
    messages = as_conversation(data)
    if messages:
        text = "\n".join(map(content, messages))
        if text.strip() or not any(message.get("tool_calls") for message in messages):
            return text
    return json.dumps(data, ensure_ascii=False)
