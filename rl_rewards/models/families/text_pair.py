"""An encoder's input: the prompt and the completion as a pair of texts."""

from itertools import groupby

from rl_rewards.errors import UsageError
from rl_rewards.models.network import Tokens
from rl_rewards.models.tokenizer import Tokenizer


class PairLayout:
    """Learns from one example which tokens the tokenizer puts around a pair, such as [CLS] and [SEP]."""

    def __init__(self, tokenizer: Tokenizer, max_length: int) -> None:
        self._tokenizer = tokenizer
        example = tokenizer.inner("a", "b", return_special_tokens_mask=True)
        self._has_types = "token_type_ids" in example
        types = example.get("token_type_ids") or [0] * len(example["input_ids"])
        rows = zip(example["special_tokens_mask"], types, example["input_ids"], strict=True)
        # Each run is special tokens of one type, or None where a text goes.
        self._runs = [
            ([row[2] for row in run] if special else None, type_id)
            for (special, type_id), run in groupby(rows, key=lambda row: row[:2])
        ]
        if sum(ids is None for ids, _ in self._runs) != 2:
            raise UsageError("the model is an encoder, but its tokenizer does not separate a pair of texts")
        self._room = max_length - sum(example["special_tokens_mask"])
        if self._room < 1:
            raise UsageError(f"max_length is {max_length}, which leaves no room for text")

    def encode(self, prompt: str, completion: str) -> Tokens:
        first = self._tokenizer.encode(prompt)
        second = self._tokenizer.encode(self._tokenizer.quote(completion))
        excess = max(0, len(first) + len(second) - self._room)
        texts = iter((first[excess:], second[-self._room :]))
        ids: list[int] = []
        types: list[int] = []
        for special, type_id in self._runs:
            run = next(texts) if special is None else special
            ids += run
            types += [type_id] * len(run)
        return Tokens(tuple(ids), (0,), excess > 0, tuple(types) if self._has_types else None)
