"""A family says which tokens a sample becomes, which head reads them, and what its outputs mean."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, Literal

from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.errors import UsageError
from rl_rewards.models.checkpoint import Checkpoint
from rl_rewards.models.families.layout import chat_text, plain_completion, plain_text
from rl_rewards.models.network import Network, Outputs, Tokens
from rl_rewards.models.tokenizer import Tokenizer, tokenizer_of
from rl_rewards.runtime.process import fork_safe

Reduction = Literal["min", "mean", "product", "last"]
LabelChoice = int | str | Mapping[int | str, float]  # one of a classifier's labels, or weights over them

_UNSTATED_LIMIT = 32_768  # for recurrent models, whose configs name none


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
    """Only `network` needs torch and the weights."""

    trained_length: ClassVar[int | None] = None  # where the authors cut inputs shorter than the config says
    adds_bos: ClassVar[bool] = True  # whether the tokenizer's BOS goes before a template that has none
    own_options: ClassVar[Collection[str]] = ()  # which of label, normalize and reduce it takes
    outputs_by_token: ClassVar[bool] = False  # whether a server gives the head's outputs at every token
    scores_steps: ClassVar[bool] = False  # whether it is read at the end of each step, not once
    runs_on_servers: ClassVar[bool] = True  # whether vLLM's or SGLang's server can give its head's outputs
    outranks: ClassVar[Collection[str]] = ()  # the families that its own configs also pass for
    head_outputs = 1
    part_names: Sequence[str] = ()  # those that every score has

    def __init__(self, checkpoint: Checkpoint, options: FamilyOptions) -> None:
        self.checkpoint, self.options, self.name = checkpoint, options, options.family
        for option in ("label", "normalize", "reduce"):
            is_set = getattr(options, option) is not getattr(FamilyOptions, option)
            if is_set and option not in self.own_options:
                raise UsageError(f"'{checkpoint.name}' is of the {self.name} family, which takes no {option}")
        self.config = self._load_config()
        inner = self._load_tokenizer(self._tokenizer_source())
        self._vocab_size = getattr(self.config.get_text_config(), "vocab_size", len(inner))
        unembedded = [i for i in inner.added_tokens_decoder if i >= self._vocab_size]
        self.tokenizer = Tokenizer(inner, [*unembedded, *self._reserved_ids(inner)])
        self.max_length = length_limit(self.config, options.max_length, self._default_length())

    @classmethod
    def matches_config(cls, checkpoint: Checkpoint) -> bool:
        """Whether the small files show that the checkpoint is of this family."""
        return False

    @classmethod
    def matches_tensors(cls, checkpoint: Checkpoint) -> bool:
        """Whether its weights do, for when no small file tells."""
        return False

    @abstractmethod
    def network(self) -> Network:
        """Fetch the weights and split them into backbone and head."""

    def encode(self, sample: Sample) -> Tokens:
        tokens = self._encode(sample)
        if (highest := max(tokens.ids)) >= self._vocab_size:
            raise UsageError(
                f"the tokenizer gave id {highest}, but '{self.checkpoint.name}' has only {self._vocab_size} "
                "tokens. Set tokenizer= to the one it was trained with"
            )
        return tokens

    def score(self, tokens: Tokens, outputs: Outputs) -> Score:
        """Read the head's raw outputs, one row for each of `tokens.positions`."""
        return Score.of(self._value(outputs[-1]), self._reason(tokens))

    def _value(self, row: Sequence[float]) -> float:
        return row[0]

    def _reason(self, tokens: Tokens) -> str:
        return (
            f"truncated: the input was cut to its last {self.max_length} tokens" if tokens.truncated else ""
        )

    def _encode(self, sample: Sample) -> Tokens:
        return self._fit(self._ids(sample))

    def _ids(self, sample: Sample) -> list[int]:
        if self.tokenizer.has_template:
            return self.tokenizer.encode(self._text(sample), add_bos=self.adds_bos)
        return self.tokenizer.encode(self._text(sample), add_bos=True) + self.tokenizer.suffix_ids

    def _text(self, sample: Sample) -> str:
        if self.tokenizer.has_template:
            return chat_text(self.tokenizer, sample)
        completion = self.tokenizer.quote(plain_completion(sample))
        return plain_text(sample.prompt) + self._separator(sample) + completion

    def _separator(self, sample: Sample) -> str:
        return self.options.separator

    def _fit(self, ids: list[int]) -> Tokens:
        """Read the last token. What is over the limit comes off the start, behind the BOS."""
        ids = ids or [self.tokenizer.inner.eos_token_id or 0]  # an empty sample still gets a verdict
        excess = len(ids) - self.max_length
        if excess > 0:
            kept = self._kept_start(ids)
            ids = ids[:kept] + ids[kept + excess :]
        return Tokens.read_at_end(ids, truncated=excess > 0)

    def _kept_start(self, ids: Sequence[int]) -> int:
        return int(ids[0] == self.tokenizer.inner.bos_token_id and self.max_length > 1)

    def _last_unpadded(self, ids: Sequence[int]) -> int:
        """Where transformers reads a classifier, in training too, even if the pad also closes a turn."""
        pad = getattr(self.config.get_text_config(), "pad_token_id", None)
        # An adapter has only its base model's config, but is saved with the tokenizer that trained it.
        if self.checkpoint.config_source is not self.checkpoint and self._has_own_tokenizer:
            pad = pad if (trained := self.tokenizer.inner.pad_token_id) is None else trained
        return next((position for position in reversed(range(len(ids))) if ids[position] != pad), 0)

    def _default_length(self) -> int | None:
        return self.trained_length

    def _reserved_ids(self, tokenizer: Any) -> Collection[int]:
        """Tokens that mean something to the head, so that a completion must not contain them."""
        return ()

    def _load_config(self) -> Any:
        return self.checkpoint.config

    def _load_tokenizer(self, source: Checkpoint) -> Any:
        return tokenizer_of(source)

    def _tokenizer_source(self) -> Checkpoint:
        if name := self.options.tokenizer:
            return Checkpoint(name, trust_remote_code=self.options.trust_remote_code)
        return self.checkpoint if self._has_own_tokenizer else self.checkpoint.config_source

    @cached_property
    def _has_own_tokenizer(self) -> bool:
        return any(map(self.checkpoint.file, ("tokenizer_config.json", "tokenizer.json")))


def length_limit(config: Any, max_length: int | None, default: int | None = None) -> int:
    """The most tokens an input may have: `max_length` if it is set, and never more than the model takes."""
    positions = getattr(config.get_text_config(), "max_position_embeddings", None)
    if max_length is None:
        return min(filter(None, (positions, default)), default=_UNSTATED_LIMIT)
    if positions and max_length > positions:
        raise UsageError(f"max_length is {max_length}, but the model has only {positions} positions")
    return max_length


def has_architecture(checkpoint: Checkpoint, suffix: str) -> bool:
    return any(name.endswith(suffix) for name in checkpoint.raw_config.get("architectures") or ())
