"""A judge that runs here, on a reward model's engine."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from rl_rewards.core.sample import Sample
from rl_rewards.errors import RewardError, UsageError
from rl_rewards.judge.labels import Labels, Reading
from rl_rewards.judge.prompt import TOO_LONG, Case, Messages, Prompt
from rl_rewards.judge.reasoning import NO_THINKING, ask_for_verdict, find_verdict
from rl_rewards.models.checkpoint import Checkpoint
from rl_rewards.models.host import Host
from rl_rewards.models.tokenizer import Tokenizer, tokenizer_of
from rl_rewards.runtime.loop import in_thread


class _Input(NamedTuple):
    ids: list[int]
    note: str


class JudgeTokens:
    """The token side of a local judge. Building it loads the tokenizer, and its methods block."""

    def __init__(
        self, checkpoint: Checkpoint, max_length: int, prompt: Prompt, labels: Labels, reasoning_tokens: int
    ) -> None:
        self.labels, self.reasoning_tokens = labels, reasoning_tokens
        self._max_length = max_length
        self._tokenizer = Tokenizer(tokenizer_of(checkpoint))
        if not self._tokenizer.has_template:
            raise UsageError(f"'{checkpoint.name}' has no chat template; a judge must be a chat model")
        if self.opening(Case(prompt, Sample("", ""))) is None:
            raise UsageError(
                f"the judge takes {max_length} tokens, too few for its template and reasoning_tokens"
            )
        labels.learn_openings({spelling: self._first_token(spelling) for spelling in labels.spellings()})
        self.label_tokens = self._find_label_tokens(checkpoint)
        self.stop_ids = self._find_stop_ids(checkpoint)

    def opening(self, case: Case) -> _Input | None:
        """The first prompt for a case, shortened until the judge's reply has room."""
        return self._fit(case, self.reasoning_tokens, lambda messages: messages)

    def up_to_verdict(self, case: Case, opening: _Input, written: list[int]) -> _Input | None:
        """The tokens that the verdict follows, given the judge's reasoning."""
        if len(written) < self.reasoning_tokens:
            position = find_verdict(self._pieces(written), self.labels)
            if position is not None:
                return _Input(opening.ids + written[:position], opening.note)
        return self._fit(
            case, 0, lambda messages: ask_for_verdict(messages, self._decode(written), self.labels)
        )

    def _fit(
        self, case: Case, reasoning_tokens: int, extend: Callable[[Messages], Messages]
    ) -> _Input | None:
        thinking = {} if reasoning_tokens else NO_THINKING
        for messages, note in case.attempts():
            ids = self._tokenizer.encode_chat(extend(messages()), add_generation_prompt=True, **thinking)
            if len(ids) + max(reasoning_tokens, 1) <= self._max_length:
                return _Input(ids, note)
        return None

    def _decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.inner.decode(ids, clean_up_tokenization_spaces=False))

    def _pieces(self, ids: list[int]) -> list[str]:
        """Each token's text. It is decoded after its neighbour, since alone it may lose its space."""
        pairs = (ids[max(position - 1, 0) : position + 1] for position in range(len(ids)))
        return [self._decode(pair)[len(self._decode(pair[:-1])) :] for pair in pairs]

    def _first_token(self, text: str) -> str:
        return next(filter(str.strip, self._pieces(self._tokenizer.encode(text))), "")

    def _find_label_tokens(self, checkpoint: Checkpoint) -> dict[int, str]:
        size = min(len(self._tokenizer.inner), checkpoint.config.get_text_config().vocab_size)
        return {i: text for i in range(size) if self.labels.spelled_by(text := self._decode([i]))}

    def _find_stop_ids(self, checkpoint: Checkpoint) -> list[int]:
        stated = (checkpoint.json("generation_config.json") or checkpoint.raw_config).get("eos_token_id")
        ids = {*(stated if isinstance(stated, list) else [stated]), self._tokenizer.inner.eos_token_id}
        return sorted(ids - {None})


class LocalJudge:
    def __init__(self, tokens: JudgeTokens, host: Host) -> None:
        self._tokens, self._host = tokens, host

    async def read(self, cases: Sequence[Case]) -> list[Reading | RewardError]:
        """The engine is called alike with no cases, because colocated ranks meet there."""
        tokens, host = self._tokens, self._host
        inputs = await in_thread(lambda: {case: fit for case in cases if (fit := tokens.opening(case))})
        async with host.awake():
            if tokens.reasoning_tokens:
                inputs = await self._reason(inputs)
            rows = await host.call("logprobs", [fit.ids for fit in inputs.values()], [*tokens.label_tokens])
        readings = {
            case: Reading(
                tokens.labels.probabilities(zip(tokens.label_tokens.values(), row, strict=True)),
                note=fit.note,
            )
            for (case, fit), row in zip(inputs.items(), rows, strict=True)
        }
        return [readings.get(case) or RewardError(TOO_LONG) for case in cases]

    async def _reason(self, openings: dict[Case, _Input]) -> dict[Case, _Input]:
        tokens = self._tokens
        prompts = [opening.ids for opening in openings.values()]
        texts = await self._host.call("generate", prompts, tokens.reasoning_tokens, tokens.stop_ids)
        jobs = list(zip(openings, openings.values(), texts, strict=True))
        return await in_thread(lambda: {job[0]: fit for job in jobs if (fit := tokens.up_to_verdict(*job))})
