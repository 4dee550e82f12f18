"""Runs a vision-language model on prompts with pictures, and computes each group's pictures only once.

The model reads a prompt's opening as in a plain forward pass, so its own code embeds the pictures, numbers
their positions and masks their attention. Each prompt's text then continues from a copy of the opening's
key-value cache, as it would in generation.
"""

import copy
import inspect
import itertools
from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rl_rewards.errors import UsageError
from rl_rewards.models.checkpoint import Checkpoint
from rl_rewards.models.engines.devices import TOLERANCE
from rl_rewards.models.engines.transformers.pack import common_prefix_length
from rl_rewards.models.engines.transformers.runners import LogitsReadout
from rl_rewards.models.pictures import Opening, PicturePrompt
from rl_rewards.models.processor import load_processor, model_inputs

Ids = tuple[int, ...]

# The tests compare each of these with its plain forward pass. Any other model is compared on its first
# picture, and is refused if it differs.
TESTED = ("gemma3", "idefics3", "llava", "qwen2_5_vl", "qwen2_vl", "qwen3_vl")

_MIN_SHARED_TOKENS = 32  # Sharing fewer tokens would not repay a forward pass.
# Texts share their question, then a reply, and then a criterion. Each level keeps a copy of the cache.
_MAX_SHARING_LEVELS = 3
_MAX_STEP_TOKENS = 2048  # Continuing from a cache needs a mask, whose size is bounded by this.
_MAX_PADDING_TOKENS = 64
_CACHED_TOKENS_PER_COST = 4  # A cached token keeps only keys and values, so it takes less of the budget.


@dataclass(frozen=True)
class PictureBatch:
    """Sorted prompts that have one opening, what they take of the token budget, and that budget."""

    inputs: Sequence[PicturePrompt]
    cost: int
    budget: int


@dataclass(frozen=True)
class _Prefix:
    """The model's state after it has read the start of a prompt. It is copied before it is continued."""

    cache: Any
    length: int
    # Qwen-VL gives a picture fewer positions than tokens, and keeps the difference in the model itself.
    rope_deltas: Tensor | None

    @property
    def nbytes(self) -> int:
        values = (value for layer in self.cache.layers for value in vars(layer).values())
        return sum(value.nbytes for value in values if isinstance(value, Tensor))


class PictureRunner:
    """Keeps the latest opening between batches and calls, and earlier ones up to `cache_bytes`."""

    def __init__(
        self, checkpoint: Checkpoint, model: nn.Module, readout: LogitsReadout, pad_id: int, cache_bytes: int
    ) -> None:
        self.cache_bytes = cache_bytes
        self._model_name = checkpoint.name
        self._model = model
        self._readout = readout
        self._pad_id = pad_id
        self._processor = load_processor(checkpoint)
        self._openings: OrderedDict[Opening, _Prefix] = OrderedDict()  # The least recently used is first.
        self._is_trusted = model.config.model_type in TESTED
        # transformers renamed this argument between the versions that we admit.
        self._cache_name = (
            "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        )

    def next_batch(self, prompts: Iterable[PicturePrompt], budget: int) -> PictureBatch:
        """Take as many of the sorted prompts as share an opening and fit the budget, and at least one."""
        prompts = iter(prompts)
        batch = [next(prompts)]
        cost = len(batch[0].rest)
        for prompt in prompts:
            new_tokens = len(prompt.rest) - _shared_length([batch[-1].rest, prompt.rest])
            if prompt.opening != batch[0].opening or cost + new_tokens > budget:
                break
            batch.append(prompt)
            cost += new_tokens
        # The copies of the cache take memory too, so running out must lower the budget that limits them.
        whole_tokens = sum(map(len, batch)) // _CACHED_TOKENS_PER_COST
        return PictureBatch(batch, max(cost, whole_tokens), budget)

    def logprobs(
        self, batch: PictureBatch, device: torch.device, token_ids: Sequence[int]
    ) -> list[list[float]]:
        """Return, for each prompt, the log-probability that each of the tokens comes next."""
        opening = self._read_opening(batch.inputs[0].opening, device)
        texts = [prompt.rest for prompt in batch.inputs]
        rows: dict[Ids, Tensor] = {}
        for prefix, alike in self._read_shared_text(opening, texts, device):
            read = prefix.length - opening.length
            for together in _split_by_length(alike, opening.length, batch.budget, _MAX_PADDING_TOKENS):
                logits, _ = self._read_text(prefix, [text[read:] for text in together], device)
                rows.update(zip(together, logits.log_softmax(-1)[:, token_ids], strict=True))
        return torch.stack([rows[text] for text in texts]).tolist()

    def generate(
        self, batch: PictureBatch, device: torch.device, max_new_tokens: int, stop_ids: Collection[int]
    ) -> list[list[int]]:
        """Return each prompt's greedy continuation, without the stop token."""
        opening = self._read_opening(batch.inputs[0].opening, device)
        texts = [prompt.rest for prompt in batch.inputs]
        written: dict[Ids, list[int]] = {}
        for prefix, alike in self._read_shared_text(opening, texts, device):
            read = prefix.length - opening.length
            for together in _split_by_length(
                alike, opening.length + max_new_tokens, batch.budget, max_new_tokens
            ):
                unread = [text[read:] for text in together]
                continuations = self._write(prefix, unread, device, max_new_tokens, stop_ids)
                written.update(zip(together, continuations, strict=True))
        return [written[text] for text in texts]

    def free(self) -> None:
        """Release the memory that is kept between batches."""
        self._openings.clear()

    def _read_opening(self, opening: Opening, device: torch.device) -> _Prefix:
        if opening in self._openings:
            self._openings.move_to_end(opening)
            return self._openings[opening]

        trial = self._trial_inputs(opening, device)
        length = len(opening.ids)
        inputs = {
            name: value[:, :length] if _is_per_token(value, trial) else value for name, value in trial.items()
        }
        _, cache = self._forward(inputs, [length - 1], device)
        prefix = _Prefix(cache, length, getattr(self._model.base_model, "rope_deltas", None))
        if not self._is_trusted:
            self._compare_with_plain_forward(prefix, trial, device)
            self._is_trusted = True

        self._openings[opening] = prefix
        excess = sum(kept.nbytes for kept in self._openings.values()) - self.cache_bytes
        while excess > 0 and len(self._openings) > 1:
            excess -= self._openings.popitem(last=False)[1].nbytes
        return prefix

    def _trial_inputs(self, opening: Opening, device: torch.device) -> dict[str, Any]:
        """Return the model's arguments for a whole prompt that has this opening."""
        pixels = [picture.pixels() for picture in opening.pictures]
        inputs = model_inputs(self._processor, opening.trial_text, pixels)
        if tuple(inputs["input_ids"][0, : len(opening.ids)].tolist()) != opening.ids:
            raise self._refusal("gives pictures of one size different tokens")
        for name, value in inputs.items():
            if isinstance(value, Tensor):
                inputs[name] = value.to(device, self._model.dtype if value.is_floating_point() else None)
        return inputs

    def _compare_with_plain_forward(
        self, prefix: _Prefix, trial: dict[str, Any], device: torch.device
    ) -> None:
        """Raise unless the trial prompt gets the same logits in two steps as it does in one."""
        for name, value in trial.items():
            is_plain = name in ("input_ids", "attention_mask")
            if not is_plain and _is_per_token(value, trial) and value[:, prefix.length :].any():
                raise self._refusal(f"needs `{name}` for the text after a picture")
        if "longrope" in str(getattr(self._model.config.get_text_config(), "rope_parameters", "")):
            raise self._refusal("encodes a picture's positions differently in a long prompt")

        ids = trial["input_ids"][0].tolist()
        expected = self._readout(torch.tensor([len(ids) - 1], device=device), **trial)
        actual, _ = self._read_text(prefix, [tuple(ids[prefix.length :])], device)
        allowed = TOLERANCE[self._model.dtype] * max(1, expected.abs().max().item())
        if not (actual - expected).abs().max().item() <= allowed:
            raise self._refusal("gives other logits when its pictures are computed before its text")

    def _refusal(self, problem: str) -> UsageError:
        return UsageError(
            f"'{self._model_name}' {problem}, so the transformers engine would give wrong scores. "
            'Use engine="vllm", or serve the model and set url'
        )

    def _read_shared_text(
        self, opening: _Prefix, texts: Sequence[Ids], device: torch.device
    ) -> Iterator[tuple[_Prefix, list[Ids]]]:
        """Read once what the sorted texts share. Yield each prefix, with the texts that continue from it."""

        def visit(prefix: _Prefix, texts: Sequence[Ids], level: int) -> Iterator[tuple[_Prefix, list[Ids]]]:
            read = prefix.length - opening.length
            shared = _shared_length(texts)
            if len(texts) > 1 and shared - read >= _MIN_SHARED_TOKENS:
                _, cache = self._read_text(prefix, [texts[0][read:shared]], device)
                prefix = _Prefix(cache, opening.length + shared, prefix.rope_deltas)

            alone: list[Ids] = []
            for _, run in itertools.groupby(texts, key=lambda text: text[: shared + _MIN_SHARED_TOKENS + 1]):
                alike = list(run)
                if len(alike) > 1 and level < _MAX_SHARING_LEVELS:
                    yield from visit(prefix, alike, level + 1)
                else:
                    alone += alike
            yield prefix, alone

        return visit(opening, texts, level=1)

    def _read_text(self, prefix: _Prefix, texts: Sequence[Ids], device: torch.device) -> tuple[Tensor, Any]:
        """Continue a prefix with each of the texts. Return the logits at their ends, and the new cache.

        Padding goes on the right, where it cannot affect the real tokens.
        """
        cache = copy.deepcopy(prefix.cache)
        if len(texts) > 1:
            cache.reorder_cache(torch.zeros(len(texts), dtype=torch.long, device=device))
        if prefix.rope_deltas is not None:
            self._model.base_model.rope_deltas = prefix.rope_deltas

        start = 0
        while min(map(len, texts)) - start > _MAX_STEP_TOKENS:
            _, cache = self._step(cache, [text[start : start + _MAX_STEP_TOKENS] for text in texts], device)
            start += _MAX_STEP_TOKENS
        return self._step(cache, [text[start:] for text in texts], device)

    def _write(
        self,
        prefix: _Prefix,
        texts: Sequence[Ids],
        device: torch.device,
        max_new_tokens: int,
        stop_ids: Collection[int],
    ) -> list[list[int]]:
        """Continue each text greedily.

        Padding between a picture and its text would shift sliding windows. So all rows advance together from
        the end of the shortest text, and a longer one is fed its own tokens until they run out.
        """
        position = min(map(len, texts))
        logits, cache = self._read_text(prefix, [text[:position] for text in texts], device)
        written: list[list[int]] = [[] for _ in texts]
        unfinished = set(range(len(texts)))
        while True:
            tokens = logits.argmax(-1).tolist()
            for row in list(unfinished):
                if position < len(texts[row]):
                    tokens[row] = texts[row][position]
                elif tokens[row] in stop_ids:
                    unfinished.remove(row)
                else:
                    written[row].append(tokens[row])
                    if len(written[row]) == max_new_tokens:
                        unfinished.remove(row)
            if not unfinished:
                return written
            logits, cache = self._step(cache, [(token,) for token in tokens], device)
            position += 1

    def _step(self, cache: Any, texts: Sequence[Ids], device: torch.device) -> tuple[Tensor, Any]:
        width = max(map(len, texts))
        padded = [[*text, *[self._pad_id] * (width - len(text))] for text in texts]
        last_rows = [row * width + len(text) - 1 for row, text in enumerate(texts)]
        inputs = {"input_ids": torch.tensor(padded, device=device), self._cache_name: cache}
        return self._forward(inputs, last_rows, device)

    def _forward(self, inputs: dict[str, Any], rows: list[int], device: torch.device) -> tuple[Tensor, Any]:
        outputs = self._readout.run(torch.tensor(rows, device=device), **inputs, use_cache=True)
        return outputs.logits[0], outputs[self._cache_name]


def _is_per_token(value: Any, inputs: dict[str, Any]) -> bool:
    """Tell whether one of a model's arguments has an entry for each token, as its token types do."""
    # Pixels may have that shape by chance.
    is_index = isinstance(value, Tensor) and not value.is_floating_point()
    return is_index and value.shape[:2] == inputs["input_ids"].shape


def _shared_length(texts: Sequence[Ids]) -> int:
    """Return how many tokens all the texts begin with, short of any text's last token."""
    shared = min(common_prefix_length(texts[0], text) for text in texts)
    return min(shared, min(map(len, texts)) - 1)


def _split_by_length(
    texts: Sequence[Ids], other_tokens: int, budget: int, spread: int
) -> Iterator[list[Ids]]:
    """Yield batches that fit the budget, and whose texts differ in length by at most `spread`.

    Each text also needs room in the cache for `other_tokens`.
    """
    batch: list[Ids] = []
    for text in sorted(texts, key=len, reverse=True):
        if batch:
            cost = (len(batch) + 1) * (other_tokens + len(batch[0])) // _CACHED_TOKENS_PER_COST
            if cost > budget or len(batch[0]) - len(text) > spread:
                yield batch
                batch = []
        batch.append(text)
    if batch:
        yield batch
