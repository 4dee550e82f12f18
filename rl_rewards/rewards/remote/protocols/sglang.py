"""SGLang's `POST /classify`. Its `/v1/classify` is no use: a softmax there turns every score into 1."""

from collections.abc import Sequence
from typing import Any

from yarl import URL

from rl_rewards.core.columns import Missing
from rl_rewards.core.score import Score
from rl_rewards.errors import UsageError
from rl_rewards.rewards.remote.protocols.base import one_each
from rl_rewards.rewards.remote.protocols.token_ids import TokenIdProtocol
from rl_rewards.runtime.http.client import Request
from rl_rewards.runtime.http.urls import without_route

BYTES_A_SCORE = 1 << 14


class SGLangProtocol(TokenIdProtocol):
    @staticmethod
    def base_url(url: URL) -> URL:
        return without_route(url, "/v1/classify", "/classify", "/v1")

    def served_model(self) -> Request[str]:
        return Request("/get_model_info", None, lambda reply: str(reply["model_path"]))

    def request(self, items: Sequence[Any], missing: Missing) -> Request[list[Score]]:
        if self.family.scores_steps:
            raise UsageError('SGLang gives one score a text, and none for each step. Use protocol="vllm"')

        def read(reply: Any) -> list[Score]:
            results = one_each([reply] if isinstance(reply, dict) else reply, len(items))
            return [
                self.score(item, [result["embedding"]]) for item, result in zip(items, results, strict=True)
            ]

        body = {"input_ids": [item["ids"] for item in items]}
        return Request("/classify", body, read, BYTES_A_SCORE * len(items))
