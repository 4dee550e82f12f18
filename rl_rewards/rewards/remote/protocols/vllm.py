"""vLLM's `POST /classify`, and `POST /pooling` for the models that it scores at every token."""

from collections.abc import Sequence
from typing import Any

from yarl import URL

from rl_rewards.core.columns import Missing
from rl_rewards.core.score import Score
from rl_rewards.rewards.remote.protocols.base import one_each
from rl_rewards.rewards.remote.protocols.token_ids import TokenIdProtocol
from rl_rewards.runtime.http.client import Client, Request
from rl_rewards.runtime.http.faults import Busy, Fault
from rl_rewards.runtime.http.urls import without_route

BYTES_A_TOKEN = 128
# Earlier servers never finish an input of exactly max_model_len tokens, once it is split over steps.
_TAKES_A_FULL_CONTEXT = (0, 32)


class VllmProtocol(TokenIdProtocol):
    _knows_server = False

    @staticmethod
    def base_url(url: URL) -> URL:
        return without_route(url, "/classify", "/pooling", "/v1")

    def served_model(self) -> Request[str]:
        def read(reply: Any) -> str:
            model = reply["data"][0]
            return str(model.get("root") or model["id"])  # a gateway may pass on only the name

        return Request("/v1/models", None, read)

    async def prepare(self, client: Client, began: float) -> None:
        await super().prepare(client, began)
        if self._knows_server:
            return
        try:
            if await client.send(Request("/version", None, _release, tries=1), began) < _TAKES_A_FULL_CONTEXT:
                context = await client.send(Request("/v1/models", None, _context, tries=1), began)
                self.family.max_length = min(self.family.max_length, context - 1)
        except Fault as fault:
            if isinstance(fault, Busy):
                raise
        self._knows_server = True  # or it is behind a gateway, which lacks those routes

    def request(self, items: Sequence[Any], missing: Missing) -> Request[list[Score]]:
        pooling = self.family.outputs_by_token

        def read(reply: Any) -> list[Score]:
            results = sorted(one_each(reply["data"], len(items)), key=lambda result: result["index"])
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
            return rows[-len(positions) :]  # one row for each step marker, any in the prompt included
        if len(rows) != len(ids):
            raise ValueError(f"it has {len(rows)} rows for {len(ids)} tokens")
        return [rows[position] for position in positions]


def _release(reply: Any) -> tuple[int, ...]:
    return tuple(map(int, str(reply["version"]).split(".")[:2]))


def _context(reply: Any) -> int:
    return int(reply["data"][0]["max_model_len"])
