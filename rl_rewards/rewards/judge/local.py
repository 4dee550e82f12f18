"""A judge that runs in this process, on the same engines as a reward model."""

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rl_rewards.errors import RewardError, UsageError
from rl_rewards.models.checkpoint import Checkpoint
from rl_rewards.models.engine_thread import EngineThread
from rl_rewards.models.tokenizer import Tokenizer, tokenizer_of
from rl_rewards.rewards.judge.labels import Labels, Verdict
from rl_rewards.rewards.judge.prompts import DOES_NOT_FIT, Messages, Prompt, PromptFormat
from rl_rewards.rewards.judge.reasoning import NO_THINKING, ask_for_verdict, find_verdict
from rl_rewards.runtime.loop import in_thread


class _Encoded(NamedTuple):
    """A prompt's tokens, with the note on how it was cut to fit."""

    ids: list[int]
    note: str


class _LabelTokens(NamedTuple):
    labels: Labels  # These are split by the model's tokenizer.
    texts: dict[int, str]  # This has each token whose probability counts for a label.
    prefix_ids: dict[str, list[int]]  # The next token is read after "" and after each ambiguous prefix.


class LocalJudge:
    """Gets a local model's verdicts on a batch of prompts."""

    def __init__(self, tokenizer: "JudgeTokenizer", engine_thread: EngineThread, usage: Counter[str]) -> None:
        self._tokenizer = tokenizer
        self._engine_thread = engine_thread
        self._usage = usage

    async def verdicts(self, prompts: Sequence[Prompt]) -> list[Verdict | RewardError]:
        """Return each prompt's verdict, or the error that prevented it.

        The engine gets the same calls even with no prompts, because colocated ranks meet there.
        """
        encoded = await in_thread(self._encode_all, prompts)
        self._usage["prompt_tokens"] += sum(len(each.ids) for each in encoded.values())
        async with self._engine_thread.awake():
            if self._tokenizer.reasoning_tokens:
                encoded = await self._add_reasoning(encoded)
            sequences, token_ids = await in_thread(self._logprob_queries, encoded)
            rows = await self._engine_thread.call("logprobs", sequences, token_ids)
        self._usage["completion_tokens"] += len(encoded)
        verdicts = await in_thread(self._read_verdicts, encoded, token_ids, rows)
        return [verdicts.get(prompt) or RewardError(DOES_NOT_FIT) for prompt in prompts]

    def _encode_all(self, prompts: Sequence[Prompt]) -> dict[Prompt, _Encoded]:
        """Return the tokens of each prompt that fits."""
        encoded = {prompt: self._tokenizer.encode(prompt) for prompt in prompts}
        return {prompt: tokens for prompt, tokens in encoded.items() if tokens}

    async def _add_reasoning(self, encoded: Mapping[Prompt, _Encoded]) -> dict[Prompt, _Encoded]:
        """Let the judge reason, and return the tokens up to its verdict for each prompt that still fits."""
        tokenizer = self._tokenizer
        sequences = [each.ids for each in encoded.values()]
        reasonings = await self._engine_thread.call(
            "generate", sequences, tokenizer.reasoning_tokens, tokenizer.stop_ids
        )
        self._usage["completion_tokens"] += sum(map(len, reasonings))

        def extend_all() -> dict[Prompt, _Encoded]:
            extended = {}
            for prompt, reasoning in zip(encoded, reasonings, strict=True):
                tokens = tokenizer.encode_up_to_verdict(prompt, encoded[prompt], reasoning)
                if tokens:
                    extended[prompt] = tokens
            return extended

        return await in_thread(extend_all)

    def _logprob_queries(self, encoded: Mapping[Prompt, _Encoded]) -> tuple[list[list[int]], list[int]]:
        """Return the sequences to run, and the tokens whose logprobs to read after each.

        Each ambiguous prefix adds a sequence. That costs little, because the engine shares the prompt's work.
        """
        sequences = []
        token_ids: set[int] = set()
        for prompt, (ids, _) in encoded.items():
            label_tokens = self._tokenizer.label_tokens(prompt.labels)
            token_ids.update(label_tokens.texts)
            for prefix_ids in label_tokens.prefix_ids.values():
                # A long list is not copied in vain.
                sequences.append(ids + prefix_ids if prefix_ids else ids)
        return sequences, sorted(token_ids)

    def _read_verdicts(
        self, encoded: Mapping[Prompt, _Encoded], token_ids: Sequence[int], rows: Sequence[Sequence[float]]
    ) -> dict[Prompt, Verdict]:
        """Return the verdicts, given a row of logprobs for each sequence of `_logprob_queries`."""
        verdicts = {}
        unread_rows = iter(rows)
        for prompt, (_, note) in encoded.items():
            labels, texts, prefix_ids = self._tokenizer.label_tokens(prompt.labels)
            next_tokens = {}
            for prefix in prefix_ids:
                logprobs = zip(token_ids, next(unread_rows), strict=True)
                next_tokens[prefix] = [
                    (texts[token], logprob) for token, logprob in logprobs if token in texts
                ]
            verdicts[prompt] = Verdict(labels.probabilities(next_tokens), note=note)
        return verdicts


class JudgeTokenizer:
    """Turns prompts and labels into tokens. Building it loads files, and its methods block."""

    def __init__(self, checkpoint: Checkpoint, max_length: int, reasoning_tokens: int) -> None:
        self.reasoning_tokens = reasoning_tokens
        self._max_length = max_length
        self._tokenizer = Tokenizer(tokenizer_of(checkpoint))
        if not self._tokenizer.has_template:
            raise UsageError(f"'{checkpoint.name}' has no chat template; a judge must be a chat model")
        size = min(len(self._tokenizer.inner), checkpoint.config.get_text_config().vocab_size)
        self._vocabulary = [self._decode([token]) for token in range(size)]
        self.label_tokens = functools.cache(self._find_label_tokens)

        config = checkpoint.json("generation_config.json") or checkpoint.raw_config
        stated = config.get("eos_token_id")
        stated_ids = stated if isinstance(stated, list) else [stated]
        self.stop_ids: list[int] = sorted({*stated_ids, self._tokenizer.inner.eos_token_id} - {None})

    def check_fits(self, prompt_format: PromptFormat, labels: Labels) -> None:
        """Raise if the template leaves no room for the judge's reply even with its fields empty."""
        if self._encode_chat(prompt_format.messages({}, {}), labels, self.reasoning_tokens) is None:
            raise UsageError(
                f"the judge takes {self._max_length} tokens, too few for its template and reasoning_tokens"
            )

    def encode(self, prompt: Prompt) -> _Encoded | None:
        """Return a prompt's tokens, shortened until the judge's reply has room, or None if it never has."""
        for cuts in prompt.cuts_to_try():
            ids = self._encode_chat(prompt.messages(cuts), prompt.labels, self.reasoning_tokens)
            if ids:
                return _Encoded(ids, prompt.describe(cuts))
        return None

    def encode_up_to_verdict(
        self, prompt: Prompt, encoded: _Encoded, reasoning: list[int]
    ) -> _Encoded | None:
        """Return the tokens that the verdict follows. Reasoning with no clear verdict gets a second turn."""
        labels = self.label_tokens(prompt.labels).labels
        is_cut_off = len(reasoning) >= self.reasoning_tokens
        position = None if is_cut_off else find_verdict(self._token_texts(reasoning), labels)
        if position is not None:
            return _Encoded(encoded.ids + reasoning[:position], encoded.note)
        for cuts in prompt.cuts_to_try():
            messages = ask_for_verdict(prompt.messages(cuts), self._decode(reasoning), labels)
            ids = self._encode_chat(messages, prompt.labels, reasoning_tokens=0)
            if ids:
                return _Encoded(ids, prompt.describe(cuts))
        return None

    def _encode_chat(self, messages: Messages, labels: Labels, reasoning_tokens: int) -> list[int] | None:
        """Return a chat's tokens, or None if they leave no room for the reply."""
        template_kwargs = {} if reasoning_tokens else NO_THINKING
        ids = self._tokenizer.encode_chat(messages, add_generation_prompt=True, **template_kwargs)
        longest_prefix = max(map(len, self.label_tokens(labels).prefix_ids.values()))
        reply_tokens = max(reasoning_tokens, 1) + longest_prefix
        return ids if len(ids) + reply_tokens <= self._max_length else None

    def _find_label_tokens(self, given: Labels) -> _LabelTokens:
        labels = Labels(given.values, lambda text: self._token_texts(self._tokenizer.encode(text)))
        texts = {token: text for token, text in enumerate(self._vocabulary) if labels.is_relevant(text)}
        prefix_ids: dict[str, list[int]] = {"": []}
        for prefix, spelling in labels.ambiguous_prefixes.items():
            # This drops the space that SentencePiece puts before a text.
            ids = self._tokenizer.encode(spelling)
            prefix_ids[prefix] = [token for token in ids if self._decode([token]).strip()]
        return _LabelTokens(labels, texts, prefix_ids)

    def _token_texts(self, ids: list[int]) -> list[str]:
        """Return each token's text. It is decoded after its neighbour, since alone it may lose its space."""
        texts = []
        previous: list[int] = []
        for token in ids:
            texts.append(self._decode([*previous, token])[len(self._decode(previous)) :])
            previous = [token]
        return texts

    def _decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.inner.decode(ids, clean_up_tokenization_spaces=False))
