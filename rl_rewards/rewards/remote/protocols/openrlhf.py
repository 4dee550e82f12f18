"""OpenRLHF's `POST /get_reward`: templated text out, one number a sample back."""

import json
from collections.abc import Sequence
from typing import Any

from yarl import URL

from rl_rewards.chat.messages import content
from rl_rewards.chat.quoting import defuse, well_formed
from rl_rewards.chat.thinking import prefill_ending
from rl_rewards.chat.tokenizers import load_tokenizer
from rl_rewards.core.columns import Missing
from rl_rewards.core.sample import Message, Sample, Text, read
from rl_rewards.core.score import Score
from rl_rewards.models.checkpoint import Checkpoint
from rl_rewards.models.engine_reward import LOADING
from rl_rewards.models.families.base import FamilyOptions
from rl_rewards.plain import json_line
from rl_rewards.rewards.remote.protocols.base import Protocol, number, one_each
from rl_rewards.runtime.http.client import Request
from rl_rewards.runtime.http.urls import with_route

BYTES_A_SCORE = 1 << 16  # some servers echo much in `extra_logs`


class OpenRLHFProtocol(Protocol):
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
        return (*map(well_formed, self._texts(sample)), _label(sample.reference))

    def request(self, items: Sequence[Any], missing: Missing) -> Request[list[Score]]:
        def scores(reply: Any) -> list[Score]:
            rewards = reply["rewards"]
            listed = [rewards] if type(rewards) in (int, float) else rewards
            return [number(_unwrapped(value)) for value in one_each(listed, len(items))]

        queries, prompts, labels = zip(*items, strict=True)
        body = {"query": queries, "prompts": prompts, "labels": labels}
        return Request("", body, scores, BYTES_A_SCORE * len(items))

    def _texts(self, sample: Sample) -> tuple[str, str]:
        """The query and its prompt, as OpenRLHF would have decoded them."""
        prefill, completion = read(sample).unshown, read(sample).written
        if self._tokenizer is None and isinstance(sample.prompt, str):  # already as the server expects it
            return sample.prompt + prefill + completion, sample.prompt + prefill
        prompt = self._render(sample.prompt)
        prompt += prefill if prefill_ending(prompt) is None else ""
        end = "<|im_end|>" if self._tokenizer is None else self._tokenizer.eos_token or ""
        return prompt + defuse(completion) + end, prompt

    def _render(self, prompt: Text) -> str:
        tokenizer = self._tokenizer
        if isinstance(prompt, str):
            return self._render([{"role": "user", "content": prompt}]) if tokenizer.chat_template else prompt
        if prompt and prompt[-1]["role"] == "assistant":  # a prefill, which the completion continues
            return self._render(prompt[:-1]) + content(prompt[-1])
        if tokenizer is None:
            return _chatml(prompt)
        return str(tokenizer.apply_chat_template(list(prompt), tokenize=False, add_generation_prompt=True))


def _chatml(messages: Sequence[Message]) -> str:
    turns = (f"<|im_start|>{message['role']}\n{content(message)}<|im_end|>\n" for message in messages)
    return "".join(turns) + "<|im_start|>assistant\n"


def _label(reference: Any) -> Any:
    label = reference if isinstance(reference, str) else json.loads(json_line(reference))
    return "" if label is None else label  # what OpenRLHF sends when it has no label


def _unwrapped(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value  # logits of shape [n, 1]
