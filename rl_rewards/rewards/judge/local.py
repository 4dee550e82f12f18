"""A judge that runs in this process, on the same engines as a reward model."""

import functools
from collections import Counter
from collections.abc import Mapping, Sequence

from rl_rewards.chat.thinking import TAG
from rl_rewards.errors import RewardError
from rl_rewards.models.engine_thread import EngineThread
from rl_rewards.models.processor import RejectedPicture
from rl_rewards.rewards.judge.images import WITHOUT_IMAGES, UnreadableImage, as_picture
from rl_rewards.rewards.judge.labels import Verdict
from rl_rewards.rewards.judge.prompts import Prompt
from rl_rewards.rewards.judge.reasoning import thinking_judge_error
from rl_rewards.rewards.judge.refusals import (
    REFUSAL_TOKENS,
    Answer,
    Outcome,
    Refusal,
    refusal_in,
    trace_refusals,
)
from rl_rewards.rewards.judge.tokenizer import DoesNotFit, Encoded, Ids, JudgeTokenizer, Pictures
from rl_rewards.runtime.loop import in_thread

Encodings = Mapping[Prompt, Encoded | RewardError]  # A prompt that cannot be shown has its error.


class LocalJudge:
    """Gets a local model's verdicts on a batch of prompts."""

    def __init__(
        self,
        tokenizer: JudgeTokenizer,
        engine_thread: EngineThread,
        usage: Counter[str],
        min_probability: float,
    ) -> None:
        self.why_blind = tokenizer.why_blind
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

    async def _answers(self, prompts: Sequence[Prompt], encodings: Encodings) -> list[Answer]:
        self._usage["prompt_tokens"] += sum(len(each.ids) for each in _without_errors(encodings).values())
        if self._tokenizer.reasoning_tokens:
            encodings = {**encodings, **await self._add_reasoning(_without_errors(encodings))}
        encoded = _without_errors(encodings)
        sequences, token_ids = await in_thread(self._logprob_queries, encoded)
        rows = await self._engine_thread.call("logprobs", sequences, token_ids)
        self._usage["completion_tokens"] += len(encoded)
        verdicts = await in_thread(self._read_verdicts, encoded, token_ids, rows)

        unanswered = [prompt for prompt in verdicts if verdicts[prompt].is_missing(self._min_probability)]
        refusals = await self._find_refusals({prompt: encoded[prompt].ids for prompt in unanswered})
        errors = {prompt: error for prompt, error in encodings.items() if isinstance(error, RewardError)}
        answers: dict[Prompt, Answer] = {**errors, **verdicts, **refusals}
        return [answers[prompt] for prompt in prompts]

    async def _find_refusals(self, unanswered: Mapping[Prompt, Ids]) -> dict[Prompt, Refusal]:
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

    async def _first_words(self, sequences: Sequence[Ids]) -> list[str]:
        if not sequences:
            return []
        tokenizer = self._tokenizer
        shortened = [tokenizer.with_room_for(REFUSAL_TOKENS, ids) for ids in sequences]
        with_room = [ids for ids in shortened if ids]
        written = await self._engine_thread.call("generate", with_room, REFUSAL_TOKENS, tokenizer.stop_ids)
        self._usage["completion_tokens"] += sum(map(len, written))
        texts = iter(await in_thread(lambda: [tokenizer.decode(ids) for ids in written]))
        return [next(texts) if ids else "" for ids in shortened]

    def _encode_all(self, prompts: Sequence[Prompt]) -> Encodings:
        read = functools.cache(as_picture)  # A group's prompts have the same pictures.
        encodings: dict[Prompt, Encoded | RewardError] = {}
        for prompt in prompts:
            try:
                pictures = Pictures()
                if prompt.images:
                    returned = [list(map(read, images)) for images in prompt.images.returned]
                    pictures = Pictures(list(map(read, prompt.images.asked)), returned)
                encodings[prompt] = self._tokenizer.encode(prompt, pictures)
            except (UnreadableImage, RejectedPicture) as error:
                encodings[prompt] = RewardError(f"{str(error).rstrip('.')}. {WITHOUT_IMAGES}")
            except DoesNotFit as error:
                encodings[prompt] = error
        return encodings

    async def _add_reasoning(self, encoded: Mapping[Prompt, Encoded]) -> Encodings:
        """Let the judge reason, and return the tokens up to its verdict for each prompt."""
        tokenizer = self._tokenizer
        sequences = [each.ids for each in encoded.values()]
        reasonings = await self._engine_thread.call(
            "generate", sequences, tokenizer.reasoning_tokens, tokenizer.stop_ids
        )
        self._usage["completion_tokens"] += sum(map(len, reasonings))

        def extend_all() -> Encodings:
            extended: dict[Prompt, Encoded | RewardError] = {}
            for prompt, reasoning in zip(encoded, reasonings, strict=True):
                try:
                    extended[prompt] = tokenizer.encode_up_to_verdict(prompt, encoded[prompt], reasoning)
                except DoesNotFit as error:
                    extended[prompt] = error
            return extended

        return await in_thread(extend_all)

    def _logprob_queries(self, encoded: Mapping[Prompt, Encoded]) -> tuple[list[Ids], list[int]]:
        """Return the sequences to run, and the tokens whose logprobs to read after each.

        Each ambiguous prefix adds a sequence. That costs little, because the engine shares the prompt's work.
        """
        sequences = []
        token_ids: set[int] = set()
        for prompt, (ids, _, _) in encoded.items():
            label_tokens = self._tokenizer.label_tokens(prompt.labels)
            token_ids.update(label_tokens.texts)
            for prefix_ids in label_tokens.prefix_ids.values():
                # A long list is not copied in vain.
                sequences.append(ids + prefix_ids if prefix_ids else ids)
        return sequences, sorted(token_ids)

    def _read_verdicts(
        self, encoded: Mapping[Prompt, Encoded], token_ids: Sequence[int], rows: Sequence[Sequence[float]]
    ) -> dict[Prompt, Verdict]:
        """Return the verdicts, given a row of logprobs for each sequence of `_logprob_queries`."""
        verdicts = {}
        unread_rows = iter(rows)
        for prompt, (_, note, _) in encoded.items():
            labels, texts, prefix_ids = self._tokenizer.label_tokens(prompt.labels)
            next_tokens = {}
            for prefix in prefix_ids:
                logprobs = zip(token_ids, next(unread_rows), strict=True)
                next_tokens[prefix] = [
                    (texts[token], logprob) for token, logprob in logprobs if token in texts
                ]
            verdicts[prompt] = Verdict(labels.probabilities(next_tokens), note=note)
        return verdicts


def _without_errors(encodings: Encodings) -> dict[Prompt, Encoded]:
    return {prompt: encoded for prompt, encoded in encodings.items() if isinstance(encoded, Encoded)}
