"""What a wire protocol must say, and the two that send text: our own and OpenRLHF's."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, ClassVar

from yarl import URL

from rl_rewards.chat.messages import content
from rl_rewards.chat.quoting import escape_control_tokens, replace_surrogates
from rl_rewards.chat.thinking import prefill_ending
from rl_rewards.chat.tokenizers import load_tokenizer
from rl_rewards.chat.transcripts import Transcripts
from rl_rewards.core.call import current_call
from rl_rewards.core.columns import Missing
from rl_rewards.core.sample import Message, Sample, Text, read
from rl_rewards.core.score import Score
from rl_rewards.data.log import sample_fields
from rl_rewards.errors import UsageError
from rl_rewards.models.checkpoint import Checkpoint
from rl_rewards.models.engine_reward import LOADING
from rl_rewards.models.families.base import FamilyOptions
from rl_rewards.plain import json_line, plain
from rl_rewards.rewards.served import Compared
from rl_rewards.runtime.http.client import Client, Request
from rl_rewards.runtime.http.faults import Fault, Rejected
from rl_rewards.runtime.http.urls import with_route, without_route
from rl_rewards.runtime.ranks import process_count

NATIVE_ROUTE = "/v1/rewards"
BYTES_A_SCORE = 1 << 16  # Some servers echo much in `extra_logs`.


class Protocol(ABC):
    """Says where to post, what to send and how to read the reply. Its constructor may load a tokenizer."""

    model_settings: ClassVar[Sequence[str]] = ()  # The protocol takes these settings of `RewardModel`.
    whole_batch: bool | None = False  # True if a sample's score depends on its batch mates.
    holds_requests = False  # True if the server answers a request only once others have come.
    compares: Compared | None = None  # Our own server says which samples its reward compares.
    needs_native = False  # True once our own server has said that its reward compares samples.

    def __init__(self, options: FamilyOptions) -> None:
        self.options = options  # `options.model` is empty if no model was named.

    @staticmethod
    @abstractmethod
    def base_url(url: URL) -> URL:
        """Return the URL to which a request's route is added."""

    @abstractmethod
    def encode(self, sample: Sample) -> Any:
        """Return all that a sample's score depends on, as data that JSON can hold. It may block."""

    @abstractmethod
    def request(self, items: Sequence[Any], missing: Missing) -> Request[list[Score]]:
        """Return the request for some encoded samples."""

    async def prepare(self, client: Client, began: float) -> None:  # noqa: B027
        """Ask the server whatever is still unknown about it. This comes first in every call."""

    def check_fault(self, fault: Fault) -> None:  # noqa: B027
        """Raise if a fault must end the call, and not only fail its samples."""

    def score_of_shortened(self, score: Score) -> Score:
        """Return the score of a reply that was too long for the server, given that of a part of it."""
        return score


def check_count(results: Any, count: int) -> list[Any]:
    """Return a reply's results, or raise if there is not one for each sample."""
    if not isinstance(results, list):
        raise ValueError("the scores are not a list")
    if len(results) != count:
        raise ValueError(f"it has {len(results)} scores for {count} samples")
    return results


def number_score(value: Any) -> Score:
    """Read one result. NaN, null and the like fail their own sample only."""
    if type(value) in (int, float):
        return Score.of(value)
    return Score.failed(f"the server sent {'null' if value is None else type(value).__name__}, not a number")


class NativeProtocol(Protocol):
    """`POST /v1/rewards` of `rl-rewards serve`: whole samples go out, and whole scores come back."""

    whole_batch: bool | None = None  # The server says this in its first reply.

    @staticmethod
    def base_url(url: URL) -> URL:
        return without_route(url, NATIVE_ROUTE, "/v1", "/get_reward")

    def encode(self, sample: Sample) -> Any:
        # The policy may nest a call's arguments without end. Cut short, the call is still read as malformed.
        fields = sample_fields(sample).items()
        return {name: plain(value, cut=name in ("prompt", "completion")) for name, value in fields}

    def request(self, items: Sequence[Any], missing: Missing) -> Request[list[Score]]:
        def read(reply: Any) -> list[Score]:
            return [_native_score(data) for data in check_count(reply["scores"], len(items))]

        body: dict[str, Any] = {"samples": items, "missing": missing._asdict()}
        if self.whole_batch:  # Only the server knows whether a share of a group will do for its reward.
            body["split_by"] = _what_splits_groups()
        return Request(NATIVE_ROUTE, body, read, BYTES_A_SCORE * len(items))

    async def prepare(self, client: Client, began: float) -> None:
        if self.whole_batch is None:
            await client.send(Request(NATIVE_ROUTE, {"samples": []}, self._learn), began)

    def check_fault(self, fault: Fault) -> None:
        # Our server answers 400 only for bad input or a bad setting, which `Tolerate` must not hide.
        if type(fault) is Rejected:
            raise UsageError(str(fault)) from fault

    def _learn(self, reply: Any) -> None:
        self.holds_requests = bool(reply.get("group_size"))
        self.compares = reply.get("compares")
        self.whole_batch = bool(reply.get("whole_batch"))


def _what_splits_groups() -> str:
    """Name what may have kept some of a group's samples out of this call, or return "" if nothing has."""
    call = current_call.get()
    ranks = process_count() if call.is_trl_call else 1
    if call.ranks:  # Inside a reward that has gathered a group, the size is 1.
        ranks = call.ranks.size
    return f"the trainer's {ranks} ranks" if ranks > 1 else call.split_by


def _native_score(data: Any) -> Score:
    # The exception's message is dropped, because it would quote the reply, which may echo the key.
    with suppress(ValueError, OverflowError):
        if not isinstance(data["score"], bool):
            return Score.from_dict(data)
    return Score.failed("the server sent a score that is not valid: an unknown status, or not a number")


_TRANSCRIPTS = Transcripts()


class OpenRLHFProtocol(Protocol):
    """OpenRLHF's `POST /get_reward`: templated text goes out, and one number a sample comes back."""

    model_settings = ("tokenizer",)

    def __init__(self, options: FamilyOptions) -> None:
        super().__init__(options)
        self._tokenizer: Any = None
        if options.tokenizer:
            with LOADING:
                self._tokenizer = load_tokenizer(Checkpoint(options.tokenizer).location)

    @staticmethod
    def base_url(url: URL) -> URL:
        return url if url.path.strip("/") else with_route(url, "/get_reward")

    def encode(self, sample: Sample) -> Any:
        return (*map(replace_surrogates, self._texts(sample)), _label(sample.reference))

    def request(self, items: Sequence[Any], missing: Missing) -> Request[list[Score]]:
        def scores(reply: Any) -> list[Score]:
            rewards = reply["rewards"]
            self.needs_native = reply.get("compares_samples") is True
            listed = [rewards] if type(rewards) in (int, float) else rewards
            return [number_score(_unwrapped(value)) for value in check_count(listed, len(items))]

        queries, prompts, labels = zip(*items, strict=True)
        body = {"query": queries, "prompts": prompts, "labels": labels}
        return Request("", body, scores, BYTES_A_SCORE * len(items))

    def _texts(self, sample: Sample) -> tuple[str, str]:
        """Return the query and its prompt, as OpenRLHF would have decoded them."""
        prefill, completion = read(sample).hidden_prefill, read(sample).written
        if self._tokenizer is None and isinstance(sample.prompt, str):  # The caller has applied any template.
            end = "" if sample.truncated else _TRANSCRIPTS.end_token(sample.prompt)
            return sample.prompt + prefill + completion.removesuffix(end) + end, sample.prompt + prefill
        prompt = self._render(sample.prompt)
        if prefill_ending(prompt) is None:
            prompt += prefill
        end = "<|im_end|>" if self._tokenizer is None else self._tokenizer.eos_token or ""
        # A server tells a reply that was cut off by its lack of an end token.
        return prompt + escape_control_tokens(completion) + ("" if sample.truncated else end), prompt

    def _render(self, prompt: Text) -> str:
        tokenizer = self._tokenizer
        if isinstance(prompt, str):
            return self._render([{"role": "user", "content": prompt}]) if tokenizer.chat_template else prompt
        if prompt and prompt[-1]["role"] == "assistant":  # The completion continues this turn.
            return self._render(prompt[:-1]) + content(prompt[-1])
        if tokenizer is None:
            return _chatml(prompt)
        return str(tokenizer.apply_chat_template(list(prompt), tokenize=False, add_generation_prompt=True))


def _chatml(messages: Sequence[Message]) -> str:
    turns = (f"<|im_start|>{message['role']}\n{content(message)}<|im_end|>\n" for message in messages)
    return "".join(turns) + "<|im_start|>assistant\n"


def _label(reference: Any) -> Any:
    label = reference if isinstance(reference, str) else json.loads(json_line(reference))
    return "" if label is None else label  # OpenRLHF sends "" when it has no label.


def _unwrapped(value: Any) -> Any:
    """Some servers send their logits in the shape [n, 1]."""
    return value[0] if isinstance(value, list) and len(value) == 1 else value
