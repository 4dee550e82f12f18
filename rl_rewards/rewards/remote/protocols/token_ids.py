"""What the protocols of inference servers share: a family's tokens go out, its head's outputs come back."""

import dataclasses
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.errors import UsageError
from rl_rewards.models.engine_reward import LOADING
from rl_rewards.models.families import load_family
from rl_rewards.models.families.base import Family, FamilyOptions
from rl_rewards.models.network import Tokens
from rl_rewards.rewards.remote.protocols.base import Protocol, number
from rl_rewards.runtime.http.client import Client, Request
from rl_rewards.runtime.loop import in_thread


class TokenIdProtocol(Protocol):
    """Text would get a second BOS, and no reward token, so it is tokenised here as `RewardModel` does it."""

    model_settings = tuple(field.name for field in dataclasses.fields(FamilyOptions))
    family: Family

    def __init__(self, options: FamilyOptions) -> None:
        super().__init__(options)
        if model := options.model or options.tokenizer:
            self._load(model)

    @abstractmethod
    def served_model(self) -> Request[str]:
        """The request for the name or folder that the server loaded."""

    async def prepare(self, client: Client, began: float) -> None:
        if not hasattr(self, "family"):
            model = await client.send(self.served_model(), began)
            try:
                await in_thread(self._load, model)
            except UsageError as error:
                raise UsageError(
                    f"set model to where the server's model is found from here: {error}"
                ) from error

    def encode(self, sample: Sample) -> Any:
        if not self.family.runs_on_servers:
            raise UsageError(
                f"an inference server cannot run the head of the {self.family.name} family. "
                'Put a RewardModel behind rl-rewards serve, and use protocol="native"'
            )
        tokens = self.family.encode(sample)
        if any(tokens.type_ids or ()):
            raise UsageError("this model needs token types, which a server cannot be sent. Use RewardModel")
        return vars(tokens)

    def score(self, item: Any, rows: Sequence[Sequence[Any]]) -> Score:
        """`rows` are the head's outputs at the scored positions."""
        for row in rows:
            if len(row) > self.family.head_outputs:
                raise ValueError(f"it has {len(row)} outputs, so the server is not running the reward head")
            if failure := next((score for score in map(number, row) if score.status != "ok"), None):
                return failure
        return self.family.score(Tokens(**item), rows)

    def _load(self, model: str) -> None:
        with LOADING:
            if not hasattr(self, "family"):
                self.family = load_family(dataclasses.replace(self.options, model=model))
