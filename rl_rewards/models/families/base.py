"""The base class of model families, and the ways in which they format a sample as text."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, Literal

from rl_rewards.chat.messages import Message, Text, as_messages, content
from rl_rewards.chat.rollout import join_messages
from rl_rewards.core.sample import Sample, read
from rl_rewards.core.score import Score
from rl_rewards.errors import UsageError
from rl_rewards.models.checkpoint import Checkpoint
from rl_rewards.models.families.truncation import kept_positions
from rl_rewards.models.network import Network, Outputs, Tokens
from rl_rewards.models.tokenizer import TemplateError, Tokenizer, tokenizer_of
from rl_rewards.runtime.process import fork_safe

Reduction = Literal["min", "mean", "product", "last"]
# One of a classifier's labels, or a weight for each label that counts.
LabelChoice = int | str | Mapping[int | str, float]

_FALLBACK_MAX_LENGTH = 32_768  # The config of a recurrent model states no limit.


@dataclasses.dataclass(frozen=True)
class FamilyOptions:
    """The settings of `RewardModel` that decide the score, whichever engine or server computes it."""

    model: str
    family: str | None = None
    tokenizer: str | None = None
    base: str | None = None
    revision: str | None = None
    trust_remote_code: bool = False
    max_length: int | None = None
    separator: str = ""
    label: LabelChoice | None = None
    normalize: bool = False
    reduce: Reduction | None = None


@fork_safe
class Family(ABC):
    """Defines how one kind of reward model tokenises a sample, where its head is, and what its outputs mean.

    Only `load_network` needs torch and the weights, so a client of an inference server needs neither.
    """

    # The length to which the authors cut inputs, if it is below the config's limit.
    trained_length: ClassVar[int | None] = None
    # Whether the tokenizer's BOS is added when the chat template writes none.
    adds_bos: ClassVar[bool] = True
    # Which of "label", "normalize" and "reduce" the family accepts.
    supported_options: ClassVar[Collection[str]] = ()
    # If a config matches both this family and one of these, detection chooses this family.
    preferred_over: ClassVar[Collection[str]] = ()
    # Whether the head is read at the end of each step, rather than once.
    scores_steps: ClassVar[bool] = False
    # Whether a vLLM or SGLang server can compute the head's outputs.
    runs_on_servers: ClassVar[bool] = True
    # Whether such a server returns the head's outputs at every token.
    outputs_by_token: ClassVar[bool] = False

    head_outputs = 1  # The number of outputs that the head has at one position.
    part_names: Sequence[str] = ()  # The parts that every score has.

    def __init__(self, checkpoint: Checkpoint, options: FamilyOptions) -> None:
        self.checkpoint = checkpoint
        self.options = options
        self.name = options.family
        for option in ("label", "normalize", "reduce"):
            default = getattr(FamilyOptions, option)
            if getattr(options, option) is not default and option not in self.supported_options:
                raise UsageError(f"'{checkpoint.name}' is of the {self.name} family, which takes no {option}")
        self.config = self._load_config()

        if options.tokenizer:
            tokenizer_source = Checkpoint(options.tokenizer, trust_remote_code=options.trust_remote_code)
        elif self._has_own_tokenizer:
            tokenizer_source = checkpoint
        else:
            tokenizer_source = checkpoint.config_source
        inner = self._load_tokenizer(tokenizer_source)
        self._vocab_size = getattr(self.config.get_text_config(), "vocab_size", len(inner))
        # A completion must not produce an added token for which the model has no embedding.
        ids_without_embedding = [i for i in inner.added_tokens_decoder if i >= self._vocab_size]
        self.tokenizer = Tokenizer(inner, [*ids_without_embedding, *self._reserved_ids(inner)])

        self.max_length = length_limit(self.config, options.max_length, self._default_max_length())

    @classmethod
    def matches_config(cls, checkpoint: Checkpoint) -> bool:
        """Return whether the config and other small files show that the checkpoint is of this family."""
        return False

    @classmethod
    def matches_tensors(cls, checkpoint: Checkpoint) -> bool:
        """Return whether the weights' names show that. It is called only if no family matches the config."""
        return False

    @abstractmethod
    def load_network(self) -> Network:
        """Fetch the weights and split them into a backbone and a head."""

    def encode(self, sample: Sample) -> Tokens:
        """Return the model's input for a sample."""
        tokens = self._encode(sample)
        highest_id = max(tokens.ids)
        if highest_id >= self._vocab_size:
            raise UsageError(
                f"the tokenizer gave id {highest_id}, but '{self.checkpoint.name}' has only "
                f"{self._vocab_size} tokens. Set tokenizer= to the one it was trained with"
            )
        return tokens

    def score(self, tokens: Tokens, outputs: Outputs) -> Score:
        """Turn the head's raw outputs, one row for each of `tokens.positions`, into a score."""
        return Score.of(self._value(outputs[-1]), self._truncation_note(tokens))

    # A subclass overrides whichever of the next methods it needs.

    def _load_config(self) -> Any:
        return self.checkpoint.config

    def _load_tokenizer(self, source: Checkpoint) -> Any:
        return tokenizer_of(source)

    def _reserved_ids(self, tokenizer: Any) -> Collection[int]:
        """Return the tokens that have a meaning for the head. A completion cannot produce them."""
        return ()

    def _default_max_length(self) -> int | None:
        return self.trained_length

    def _encode(self, sample: Sample) -> Tokens:
        """Return the input's ids, cut to `max_length`, with the positions that the head reads."""
        ids = self._token_ids(sample)
        if not ids:
            ids = [self.tokenizer.inner.eos_token_id or 0]  # An empty sample still gets a score.
        return self._truncate(sample, ids)

    def _kept_positions(self, sample: Sample, ids: list[int]) -> list[int]:
        """Return the positions that an input keeps if it has over `max_length` ids."""
        prompt_length = min(self._prompt_length(sample), len(ids) - 1)
        return kept_positions(prompt_length, len(ids) - prompt_length, self.max_length)

    def _prompt_length(self, sample: Sample) -> int:
        """Return how many tokens come before the completion, in any template.

        Two made-up completions differ first at that position. The policy's own text has no say in it.
        """
        one, other = (self._token_ids(dataclasses.replace(sample, completion=text)) for text in "a1")
        shortest = min(len(one), len(other))
        return next((position for position in range(shortest) if one[position] != other[position]), shortest)

    def _truncation_note(self, tokens: Tokens) -> str:
        return (
            f"truncated: the input lost its middle, to fit {self.max_length} tokens"
            if tokens.truncated
            else ""
        )

    def _token_ids(self, sample: Sample) -> list[int]:
        """Return the input's ids before truncation."""
        text = self._text(sample)
        if self.tokenizer.has_template:
            return self.tokenizer.encode(text, add_bos=self.adds_bos)
        return self.tokenizer.encode(text, add_bos=True) + self.tokenizer.suffix_ids

    def _text(self, sample: Sample) -> str:
        """Return the input as one text, with the completion quoted."""
        if self.tokenizer.has_template:
            return chat_text(self.tokenizer, sample)
        completion = self.tokenizer.quote(plain_completion(sample))
        return plain_text(sample.prompt) + self._separator(sample) + completion

    def _separator(self, sample: Sample) -> str:
        return self.options.separator

    def _value(self, row: Sequence[float]) -> float:
        """Return the reward, given the head's outputs at the last scored position."""
        return row[0]

    # The remaining methods are helpers for subclasses.

    def _truncate(self, sample: Sample, ids: list[int]) -> Tokens:
        """Return an input of at most `max_length` tokens that is scored at its last token."""
        if len(ids) <= self.max_length:
            return Tokens.read_at_end(ids)
        kept = self._kept_positions(sample, ids)
        return Tokens.read_at_end([ids[position] for position in kept], truncated=True)

    def _last_non_pad_position(self, ids: Sequence[int]) -> int:
        """Return where transformers reads a classifier, in training too, even if the pad also ends a turn."""
        pad = getattr(self.config.get_text_config(), "pad_token_id", None)
        # An adapter has only its base model's config, but it is saved with the tokenizer that trained it.
        if self.checkpoint.config_source is not self.checkpoint and self._has_own_tokenizer:
            trained_pad = self.tokenizer.inner.pad_token_id
            if trained_pad is not None:
                pad = trained_pad
        for position in reversed(range(len(ids))):
            if ids[position] != pad:
                return position
        return 0

    @cached_property
    def _has_own_tokenizer(self) -> bool:
        return any(self.checkpoint.file(name) for name in ("tokenizer_config.json", "tokenizer.json"))


def length_limit(config: Any, max_length: int | None, default: int | None = None) -> int:
    """Return the most tokens that an input may have.

    That is `max_length` if it is set. Otherwise it is the smaller of `default` and the model's context.
    """
    positions = getattr(config.get_text_config(), "max_position_embeddings", None)
    if max_length is None:
        limits = [limit for limit in (positions, default) if limit]
        return min(limits, default=_FALLBACK_MAX_LENGTH)
    if positions and max_length > positions:
        raise UsageError(f"max_length is {max_length}, but the model has only {positions} positions")
    return max_length


def has_architecture(checkpoint: Checkpoint, suffix: str) -> bool:
    return any(name.endswith(suffix) for name in checkpoint.raw_config.get("architectures") or ())


def chat_text(tokenizer: Tokenizer, sample: Sample) -> str:
    """Apply the chat template to a sample. The completion is quoted, and the user's own prompt is not."""
    try:
        reply = read(sample).for_template(tokenizer.shown_keys)
        return render_chat(tokenizer, sample.prompt, tokenizer.quote(reply))
    except (TemplateError, RecursionError):
        # The policy must not be able to fail a sample with turns that the template refuses, such as tool
        # calls. So its turns are tried again as a single message.
        reply = to_messages(tokenizer.quote(policy_text(sample)), "assistant")
        return render_chat(tokenizer, sample.prompt, reply)


def render_chat(tokenizer: Tokenizer, prompt: Text, reply: list[Message]) -> str:
    """Apply the chat template to a prompt and a reply that is already quoted."""
    return tokenizer.render(join_messages(to_messages(prompt, "user"), reply))


def to_messages(text: Text, role: str) -> list[Message]:
    """Return at least one message. Each has a string as content, and none of the nulls that data sets add."""
    messages: list[Message] = []
    for message in as_messages(text or "", role):
        fields = {key: value for key, value in message.items() if value is not None}
        messages.append({**fields, "content": content(message)})
    return messages


def policy_text(sample: Sample) -> str:
    """Return the assistant's turns of the completion as one text."""
    turns = read(sample).for_template()
    return "\n".join(turn["content"] for turn in turns if turn["role"] == "assistant")


def plain_text(text: Text) -> str:
    """Join messages with blank lines, for a model that has no chat template."""
    if isinstance(text, str):
        return text
    return "\n\n".join(content(message) for message in text)


def plain_completion(sample: Sample) -> str:
    """Return every turn of the completion, joined as `plain_text` does."""
    return plain_text(read(sample).for_template())
