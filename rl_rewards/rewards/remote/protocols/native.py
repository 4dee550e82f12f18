"""`POST /v1/rewards` of `rl-rewards serve`: whole samples out, whole scores back."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from yarl import URL

from rl_rewards.core.columns import Missing
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.data.log import sample_fields
from rl_rewards.errors import UsageError
from rl_rewards.plain import plain
from rl_rewards.rewards.remote.protocols.base import Protocol, one_each
from rl_rewards.runtime.http.client import Client, Request
from rl_rewards.runtime.http.faults import Fault, Rejected
from rl_rewards.runtime.http.urls import without_route

ROUTE = "/v1/rewards"
BYTES_A_SCORE = 1 << 16


class NativeProtocol(Protocol):
    whole_batch: bool | None = None

    @staticmethod
    def base_url(url: URL) -> URL:
        return without_route(url, ROUTE, "/v1", "/get_reward")

    def encode(self, sample: Sample) -> Any:
        # The policy may nest a call's arguments without end. Cut short, the call is still read as malformed.
        fields = sample_fields(sample).items()
        return {name: plain(value, cut=name in ("prompt", "completion")) for name, value in fields}

    def request(self, items: Sequence[Any], missing: Missing) -> Request[list[Score]]:
        def read(reply: Any) -> list[Score]:
            return [_score(data) for data in one_each(reply["scores"], len(items))]

        return Request(
            ROUTE, {"samples": items, "missing": missing._asdict()}, read, BYTES_A_SCORE * len(items)
        )

    async def prepare(self, client: Client, began: float) -> None:
        if self.whole_batch is None:
            await client.send(Request(ROUTE, {"samples": []}, self._learn), began)

    def check_fault(self, fault: Fault) -> None:
        # Our server answers 400 only for bad input or a bad setting, which `Tolerate` must not hide.
        if type(fault) is Rejected:
            raise UsageError(str(fault)) from fault

    def _learn(self, reply: Any) -> None:
        self.holds_requests = bool(reply.get("group_size"))
        self.whole_batch = bool(reply.get("whole_batch"))


def _score(data: Any) -> Score:
    with suppress(ValueError, OverflowError):  # its message would quote the reply, which may echo the key
        if not isinstance(data["score"], bool):
            return Score.from_dict(data)
    return Score.failed("the server sent a score that is not valid: an unknown status, or not a number")
