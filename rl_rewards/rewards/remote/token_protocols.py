"""The protocols of inference servers: a model's tokens go out, and its head's outputs come back."""

import dataclasses
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from yarl import URL

from rl_rewards.core.columns import Missing
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.errors import UsageError
from rl_rewards.models.engine_reward import LOADING
from rl_rewards.models.families import load_family
from rl_rewards.models.families.base import Family, FamilyOptions
from rl_rewards.models.families.process import UNREAD_STEPS
from rl_rewards.models.network import Tokens
from rl_rewards.rewards.remote.protocols import Protocol, check_count, number_score
from rl_rewards.runtime.http.client import Client, Request
from rl_rewards.runtime.http.faults import Busy, Fault
from rl_rewards.runtime.http.urls import without_route
from rl_rewards.runtime.loop import in_thread

BYTES_A_TOKEN = 128
BYTES_A_SCORE = 1 << 14
# Before this release, vLLM never finishes an input of exactly max_model_len tokens that is split over steps.
_TAKES_A_FULL_CONTEXT = (0, 32)


class TokenIdProtocol(Protocol):
    """Text would get a second BOS, and no reward token, so it is tokenised here as `RewardModel` does it."""

    model_settings = tuple(field.name for field in dataclasses.fields(FamilyOptions))
    family: Family

    def __init__(self, options: FamilyOptions) -> None:
        super().__init__(options)
        model = options.model or options.tokenizer
        if model:
            self._load(model)

    @abstractmethod
    def served_model(self) -> Request[str]:
        """Return the request for the name or folder that the server loaded."""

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
            for output in map(number_score, row):
                if output.status != "ok":
                    return output
        return self.family.score(Tokens(**item), rows)

    def score_of_shortened(self, score: Score) -> Score:
        return UNREAD_STEPS if self.family.scores_steps else score

    def _load(self, model: str) -> None:
        with LOADING:
            if not hasattr(self, "family"):
                self.family = load_family(dataclasses.replace(self.options, model=model))


class VllmProtocol(TokenIdProtocol):
    """vLLM's `POST /classify`, and `POST /pooling` for the models that it scores at every token."""

    _knows_server = False

    @staticmethod
    def base_url(url: URL) -> URL:
        return without_route(url, "/classify", "/pooling", "/v1")

    def served_model(self) -> Request[str]:
        def read(reply: Any) -> str:
            model = reply["data"][0]
            return str(model.get("root") or model["id"])  # A gateway may pass on only the name.

        return Request("/v1/models", None, read)

    async def prepare(self, client: Client, began: float) -> None:
        await super().prepare(client, began)
        if self._knows_server:
            return
        try:
            release = await client.send(Request("/version", None, _release, tries=1), began)
            if release < _TAKES_A_FULL_CONTEXT:
                context = await client.send(Request("/v1/models", None, _context, tries=1), began)
                self.family.max_length = min(self.family.max_length, context - 1)
        except Busy:
            raise
        except Fault:
            pass  # The server is behind a gateway, which lacks those routes.
        self._knows_server = True

    def request(self, items: Sequence[Any], missing: Missing) -> Request[list[Score]]:
        pooling = self.family.outputs_by_token

        def read(reply: Any) -> list[Score]:
            results = sorted(check_count(reply["data"], len(items)), key=lambda result: result["index"])
            if [result["index"] for result in results] != list(range(len(items))):
                raise ValueError("its indices are not those of the inputs")
            return [
                self.score(item, self._scored_rows(item, result["data"]) if pooling else [result["probs"]])
                for item, result in zip(items, results, strict=True)
            ]

        # Left on, the activation would squeeze the score through a sigmoid.
        body = {
            "input": [item["ids"] for item in items],
            "use_activation": False,
            "add_special_tokens": False,
        }
        limit = BYTES_A_TOKEN * sum(len(item["ids"]) for item in items)
        if pooling:
            return Request("/pooling", body | {"task": "token_classify"}, read, limit)
        return Request("/classify", body, read, limit)

    def _scored_rows(self, item: Any, rows: list[Any]) -> list[Any]:
        ids, positions = item["ids"], item["positions"]
        if self.family.scores_steps and len(rows) == ids.count(ids[positions[-1]]):
            # The server gave one row for each step marker, including any in the prompt.
            return rows[-len(positions) :]
        if len(rows) != len(ids):
            raise ValueError(f"it has {len(rows)} rows for {len(ids)} tokens")
        return [rows[position] for position in positions]


def _release(reply: Any) -> tuple[int, ...]:
    return tuple(map(int, str(reply["version"]).split(".")[:2]))


def _context(reply: Any) -> int:
    return int(reply["data"][0]["max_model_len"])


class SGLangProtocol(TokenIdProtocol):
    """SGLang's `POST /classify`. Its `/v1/classify` is no use: a softmax there turns every score into 1."""

    @staticmethod
    def base_url(url: URL) -> URL:
        return without_route(url, "/v1/classify", "/classify", "/v1")

    def served_model(self) -> Request[str]:
        return Request("/get_model_info", None, lambda reply: str(reply["model_path"]))

    def request(self, items: Sequence[Any], missing: Missing) -> Request[list[Score]]:
        if self.family.scores_steps:
            raise UsageError('SGLang gives one score a text, and none for each step. Use protocol="vllm"')

        def read(reply: Any) -> list[Score]:
            results = check_count([reply] if isinstance(reply, dict) else reply, len(items))
            return [
                self.score(item, [result["embedding"]]) for item, result in zip(items, results, strict=True)
            ]

        body = {"input_ids": [item["ids"] for item in items]}
        return Request("/classify", body, read, BYTES_A_SCORE * len(items))
