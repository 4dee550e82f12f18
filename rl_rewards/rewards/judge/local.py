"""A judge that runs here, on a reward model's engine."""

import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from rl_rewards.errors import RewardError, UsageError
from rl_rewards.models.checkpoint import Checkpoint
from rl_rewards.models.engine_thread import EngineThread
from rl_rewards.models.tokenizer import Tokenizer, tokenizer_of
from rl_rewards.rewards.judge.case import TOO_LONG, Case
from rl_rewards.rewards.judge.labels import Labels
from rl_rewards.rewards.judge.prompt import Messages, Prompt
from rl_rewards.rewards.judge.reasoning import NO_THINKING, ask_for_verdict, find_verdict
from rl_rewards.rewards.judge.scoring import Reading
from rl_rewards.runtime.loop import in_thread


class _Input(NamedTuple):
    ids: list[int]
    note: str


class _LabelTokens(NamedTuple):
    labels: Labels
    texts: dict[int, str]  # of the tokens whose probabilities matter
    stems: dict[str, list[int]]  # what is added to a prompt: nothing, and each of the labels' forks


class JudgeTokens:
    """The token side of a local judge. Building it loads the tokenizer, and its methods block."""

    def __init__(self, checkpoint: Checkpoint, max_length: int, reasoning_tokens: int) -> None:
        self.reasoning_tokens, self._max_length = reasoning_tokens, max_length
        self._tokenizer = Tokenizer(tokenizer_of(checkpoint))
        if not self._tokenizer.has_template:
            raise UsageError(f"'{checkpoint.name}' has no chat template; a judge must be a chat model")
        size = min(len(self._tokenizer.inner), checkpoint.config.get_text_config().vocab_size)
        self._vocabulary = [self._decode([token]) for token in range(size)]
        self.stop_ids = self._find_stop_ids(checkpoint)
        self.of_labels = functools.cache(self._find_label_tokens)

    def check(self, prompt: Prompt, labels: Labels) -> None:
        if self._encode(prompt.messages({}, {}), labels, self.reasoning_tokens) is None:
            raise UsageError(
                f"the judge takes {self._max_length} tokens, too few for its template and reasoning_tokens"
            )

    def opening(self, case: Case) -> _Input | None:
        """The first prompt for a case, shortened until the judge's reply has room."""
        return self._fit(case, self.reasoning_tokens, lambda messages: messages)

    def up_to_verdict(self, case: Case, opening: _Input, written: list[int]) -> _Input | None:
        """The tokens that the verdict follows, given the judge's reasoning."""
        labels = self.of_labels(case.labels).labels
        if len(written) < self.reasoning_tokens:
            position = find_verdict(self._pieces(written), labels)
            if position is not None:
                return _Input(opening.ids + written[:position], opening.note)
        return self._fit(case, 0, lambda messages: ask_for_verdict(messages, self._decode(written), labels))

    def _fit(
        self, case: Case, reasoning_tokens: int, extend: Callable[[Messages], Messages]
    ) -> _Input | None:
        for draft in case.drafts():
            if ids := self._encode(extend(draft.messages()), case.labels, reasoning_tokens):
                return _Input(ids, draft.note)
        return None

    def _encode(self, messages: Messages, labels: Labels, reasoning_tokens: int) -> list[int] | None:
        """None if there is no room for the reply."""
        thinking = {} if reasoning_tokens else NO_THINKING
        ids = self._tokenizer.encode_chat(messages, add_generation_prompt=True, **thinking)
        reply = max(reasoning_tokens, 1) + max(map(len, self.of_labels(labels).stems.values()))
        return ids if len(ids) + reply <= self._max_length else None

    def _decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.inner.decode(ids, clean_up_tokenization_spaces=False))

    def _pieces(self, ids: list[int]) -> list[str]:
        """Each token's text. It is decoded after its neighbour, since alone it may lose its space."""
        pairs = (ids[max(position - 1, 0) : position + 1] for position in range(len(ids)))
        return [self._decode(pair)[len(self._decode(pair[:-1])) :] for pair in pairs]

    def _find_label_tokens(self, given: Labels) -> _LabelTokens:
        labels = Labels(given.values, lambda text: self._pieces(self._tokenizer.encode(text)))
        texts = {token: text for token, text in enumerate(self._vocabulary) if labels.reads(text)}
        stems = {fork: self._bare_ids(written) for fork, written in labels.forks.items()}
        return _LabelTokens(labels, texts, {"": [], **stems})

    def _bare_ids(self, text: str) -> list[int]:
        """Without the space that SentencePiece puts before a text."""
        return [token for token in self._tokenizer.encode(text) if self._decode([token]).strip()]

    def _find_stop_ids(self, checkpoint: Checkpoint) -> list[int]:
        stated = (checkpoint.json("generation_config.json") or checkpoint.raw_config).get("eos_token_id")
        ids = {*(stated if isinstance(stated, list) else [stated]), self._tokenizer.inner.eos_token_id}
        return sorted(ids - {None})


class LocalJudge:
    def __init__(self, tokens: JudgeTokens, engine_thread: EngineThread, usage: Counter[str]) -> None:
        self._tokens, self._engine_thread, self._usage = tokens, engine_thread, usage

    async def read(self, cases: Sequence[Case]) -> list[Reading | RewardError]:
        """The engine is called alike with no cases, because colocated ranks meet there."""
        tokens, engine_thread = self._tokens, self._engine_thread
        inputs = await in_thread(lambda: {case: fit for case in cases if (fit := tokens.opening(case))})
        self._usage["prompt_tokens"] += sum(len(fit.ids) for fit in inputs.values())
        async with engine_thread.awake():
            if tokens.reasoning_tokens:
                inputs = await self._reason(inputs)
            prompts, wanted = await in_thread(self._questions, inputs)
            rows = await engine_thread.call("logprobs", prompts, wanted)
        self._usage["completion_tokens"] += len(inputs)
        readings = await in_thread(self._readings, inputs, wanted, rows)
        return [readings.get(case) or RewardError(TOO_LONG) for case in cases]

    def _questions(self, inputs: Mapping[Case, _Input]) -> tuple[list[list[int]], list[int]]:
        """The prompts, and the tokens to read after each. A fork shares its prompt, so it costs little."""
        of_labels, prompts = self._tokens.of_labels, []
        for case, fit in inputs.items():
            prompts += [fit.ids + stem if stem else fit.ids for stem in of_labels(case.labels).stems.values()]
        return prompts, sorted(
            {t for labels in {case.labels for case in inputs} for t in of_labels(labels).texts}
        )

    def _readings(
        self, inputs: Mapping[Case, _Input], wanted: Sequence[int], rows: Sequence[Sequence[float]]
    ) -> dict[Case, Reading]:
        readings, unread = {}, iter(rows)
        for case, fit in inputs.items():
            labels, texts, stems = self._tokens.of_labels(case.labels)
            after = {
                stem: [
                    (texts[t], logprob) for t, logprob in zip(wanted, next(unread), strict=True) if t in texts
                ]
                for stem in stems
            }
            readings[case] = Reading(labels.probabilities(after), note=fit.note)
        return readings

    async def _reason(self, openings: dict[Case, _Input]) -> dict[Case, _Input]:
        tokens = self._tokens
        prompts = [opening.ids for opening in openings.values()]
        texts = await self._engine_thread.call("generate", prompts, tokens.reasoning_tokens, tokens.stop_ids)
        self._usage["completion_tokens"] += sum(map(len, texts))
        jobs = list(zip(openings, openings.values(), texts, strict=True))
        return await in_thread(lambda: {job[0]: fit for job in jobs if (fit := tokens.up_to_verdict(*job))})
