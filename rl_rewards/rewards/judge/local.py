"""A judge that runs in this process, on the same engines as a reward model."""

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rl_rewards.chat.thinking import TAG, left_open, prefill_ending
from rl_rewards.errors import RewardError, UsageError
from rl_rewards.models.checkpoint import Checkpoint
from rl_rewards.models.engine_thread import EngineThread
from rl_rewards.models.tokenizer import Tokenizer, tokenizer_of
from rl_rewards.rewards.judge.labels import Labels, Verdict
from rl_rewards.rewards.judge.prompts import DOES_NOT_FIT, Messages, Prompt, PromptFormat
from rl_rewards.rewards.judge.reasoning import (
    NO_THINKING,
    TRIAL_CHAT,
    ask_for_verdict,
    find_verdict,
    starts_with_thinking,
    thinking_judge_error,
)
from rl_rewards.rewards.judge.refusals import (
    REFUSAL_TOKENS,
    Answer,
    Outcome,
    Refusal,
    refusal_in,
    trace_refusals,
)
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

    def __init__(
        self,
        tokenizer: "JudgeTokenizer",
        engine_thread: EngineThread,
        usage: Counter[str],
        min_probability: float,
    ) -> None:
        self._min_probability = min_probability
        self._tokenizer = tokenizer
        self._engine_thread = engine_thread
        self._usage = usage

    async def verdicts(self, prompts: Sequence[Prompt]) -> Sequence[Outcome]:
        """Return each prompt's verdict, or what prevented it.

        The engine is woken even with no prompts, because colocated ranks meet there.
        """
        encoded = await in_thread(self._encode_all, prompts)
        async with self._engine_thread.awake():
            answers = await self._answers(prompts, encoded)
            return await trace_refusals(prompts, answers, self._encode_and_answer)

    async def _encode_and_answer(self, prompts: Sequence[Prompt]) -> list[Answer]:
        return await self._answers(prompts, await in_thread(self._encode_all, prompts))

    async def _answers(self, prompts: Sequence[Prompt], encoded: Mapping[Prompt, _Encoded]) -> list[Answer]:
        self._usage["prompt_tokens"] += sum(len(each.ids) for each in encoded.values())
        if self._tokenizer.reasoning_tokens:
            encoded = await self._add_reasoning(encoded)
        sequences, token_ids = await in_thread(self._logprob_queries, encoded)
        rows = await self._engine_thread.call("logprobs", sequences, token_ids)
        self._usage["completion_tokens"] += len(encoded)
        verdicts = await in_thread(self._read_verdicts, encoded, token_ids, rows)

        unanswered = [prompt for prompt in verdicts if verdicts[prompt].is_missing(self._min_probability)]
        refusals = await self._find_refusals({prompt: encoded[prompt].ids for prompt in unanswered})
        answers: dict[Prompt, Answer] = {**verdicts, **refusals}
        return [answers.get(prompt) or RewardError(DOES_NOT_FIT) for prompt in prompts]

    async def _find_refusals(self, unanswered: Mapping[Prompt, list[int]]) -> dict[Prompt, Refusal]:
        """Read what the judge writes in place of its verdicts. Raise if it turns out always to think."""
        tokenizer = self._tokenizer
        texts = await self._first_words(list(unanswered.values()))
        if not tokenizer.reasoning_tokens and any(map(TAG.search, texts)):
            # The policy may have talked it into that, so only the trial question can tell.
            (trial,) = await self._first_words([tokenizer.trial_ids])
            if TAG.search(trial):
                raise thinking_judge_error(tokenizer.model)
        refusals = dict(zip(unanswered, map(refusal_in, texts), strict=True))
        return {prompt: refusal for prompt, refusal in refusals.items() if refusal}

    async def _first_words(self, sequences: Sequence[list[int]]) -> list[str]:
        if not sequences:
            return []
        tokenizer = self._tokenizer
        shortened = [tokenizer.with_room_for(REFUSAL_TOKENS, ids) for ids in sequences]
        written = await self._engine_thread.call("generate", shortened, REFUSAL_TOKENS, tokenizer.stop_ids)
        self._usage["completion_tokens"] += sum(map(len, written))
        return await in_thread(lambda: [tokenizer.decode(ids) for ids in written])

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
        self.model = checkpoint.name
        self.reasoning_tokens = reasoning_tokens
        self._max_length = max_length
        self._tokenizer = Tokenizer(tokenizer_of(checkpoint))
        if not self._tokenizer.has_template:
            raise UsageError(f"'{checkpoint.name}' has no chat template; a judge must be a chat model")
        self._trial_prompt = self._tokenizer.render(TRIAL_CHAT, add_generation_prompt=True, **NO_THINKING)
        if starts_with_thinking(self._trial_prompt) and not reasoning_tokens:
            raise thinking_judge_error(self.model)
        self.trial_ids = self._tokenizer.encode(self._trial_prompt, add_bos=True)
        self._end_of_thinking = self._find_end_of_thinking()
        size = min(len(self._tokenizer.inner), checkpoint.config.get_text_config().vocab_size)
        self._vocabulary = [self.decode([token]) for token in range(size)]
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
        text = self.decode(reasoning)
        begun_reply = self._end_of_thinking or self._empty_thought(text)
        for cuts in prompt.cuts_to_try():
            messages = ask_for_verdict(prompt.messages(cuts), text, labels)
            ids = self._encode_chat(messages, prompt.labels, reasoning_tokens=0, begun_reply=begun_reply)
            if ids:
                return _Encoded(ids, prompt.describe(cuts))
        return None

    def with_room_for(self, count: int, ids: list[int]) -> list[int]:
        """Return the tokens, without as many in the middle as `count` more would need."""
        excess = len(ids) + count - self._max_length
        if excess <= 0:
            return ids
        start = max((len(ids) - excess) // 2, 1)
        return ids[:start] + ids[start + excess :]

    def _find_end_of_thinking(self) -> str:
        """Return the text that skips the thinking which the chat template starts, or "" if it starts none."""
        if not starts_with_thinking(self._trial_prompt):
            return ""
        reply = {"role": "assistant", "content": "SLOT"}
        answered = self._tokenizer.render([*TRIAL_CHAT, reply], **NO_THINKING)
        if answered.startswith(self._trial_prompt):  # The template shows how it writes a reply with none.
            return answered.removeprefix(self._trial_prompt).partition("SLOT")[0]
        thinking = left_open(prefill_ending(self._trial_prompt) or "")
        return f"\n{thinking.close}\n\n" if thinking else ""

    def _empty_thought(self, reasoning: str) -> str:
        """Return an empty thought for a judge that opened one itself and has no switch for that, or ""."""
        opening = TAG.match(reasoning.lstrip())
        thinking = left_open(opening[0]) if opening else None
        has_switch = self._trial_prompt != self._tokenizer.render(TRIAL_CHAT, add_generation_prompt=True)
        return f"{thinking.open}\n\n{thinking.close}\n\n" if thinking and not has_switch else ""

    def _encode_chat(
        self, messages: Messages, labels: Labels, reasoning_tokens: int, begun_reply: str = ""
    ) -> list[int] | None:
        """Return a chat's tokens, or None if they leave no room for the reply."""
        template_kwargs = {} if reasoning_tokens else NO_THINKING
        ids = self._tokenizer.encode_chat(
            messages, begun_reply, add_generation_prompt=True, **template_kwargs
        )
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
            prefix_ids[prefix] = [token for token in ids if self.decode([token]).strip()]
        return _LabelTokens(labels, texts, prefix_ids)

    def _token_texts(self, ids: list[int]) -> list[str]:
        """Return each token's text. It is decoded after its neighbour, since alone it may lose its space."""
        texts = []
        previous: list[int] = []
        for token in ids:
            texts.append(self.decode([*previous, token])[len(self.decode(previous)) :])
            previous = [token]
        return texts

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.inner.decode(ids, clean_up_tokenization_spaces=False))
