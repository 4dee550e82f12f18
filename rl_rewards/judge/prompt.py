"""What the judge is shown for a sample, and how that is shortened when it does not fit."""

import copy
import hashlib
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from rl_rewards.chat.messages import content
from rl_rewards.chat.quoting import SHORTEST_CUT, defuse, shorten
from rl_rewards.core.sample import Sample, lacks_prefill, read
from rl_rewards.data.encoding import open_text
from rl_rewards.errors import UsageError
from rl_rewards.judge.templates import SECTION_TAG
from rl_rewards.plain import json_line

View = Literal["final", "last_line", "full"]
Messages = list[dict[str, str]]

MAX_TEMPLATE_CHARS = 1_000_000
TOO_LONG = "the template and the reference are too long for the judge, even with the rest cut short"
_FIELD = re.compile(r"\{(question|response|reference)\}")


@dataclass(frozen=True)
class Prompt:
    template: str
    system: str | None
    view: View
    max_response_chars: int
    built_in: bool

    def uses(self, field: str) -> bool:
        return f"{{{field}}}" in self.template

    def texts(self, sample: Sample) -> dict[str, str]:
        """The text for each field. One that the template lacks is empty, so equal prompts are equal cases."""
        twin = copy.copy(sample)  # a sample keeps its reading, which can be as large as its completion
        texts = {
            "question": twin.question if self.uses("question") else "",
            "reference": _reference_text(twin.reference) if self.uses("reference") else "",
            "response": _response(twin, self.view),
        }
        if lacks_prefill(twin):
            _response(sample, self.view)  # the warning of that goes by the sample's own reading
        return texts

    def messages(self, sample: Sample, limits: Mapping[str, int]) -> Messages:
        fields = self.texts(sample)
        fields |= {field: shorten(fields[field], limit) for field, limit in limits.items()}
        text = _FIELD.sub(lambda match: self._as_text(fields[match[1]]), self.template)
        system = [] if self.system is None else [{"role": "system", "content": self.system}]
        return [*system, {"role": "user", "content": text}]

    def _as_text(self, field: str) -> str:
        return defuse(SECTION_TAG.sub("< ", field) if self.built_in else field)


class Draft(NamedTuple):
    messages: Callable[[], Messages]
    note: str  # on what was cut


class Case:
    """A sample to judge. It holds no text, so that a batch of any size can wait its turn."""

    def __init__(self, prompt: Prompt, sample: Sample) -> None:
        self._prompt, self._sample = prompt, sample
        texts = prompt.texts(sample)
        self._sizes = {field: len(texts[field]) for field in ("response", "question")}
        self.blank = [field for field, text in texts.items() if not text.strip()]
        self.opening = _digest(texts["question"], texts["reference"])  # alike for prompts that begin alike
        self.key = _digest(self.opening, texts["response"])

    def attempts(self) -> Iterator[Draft]:
        """The whole prompt, then ever shorter ones.

        The response is halved down to `SHORTEST_CUT` characters, and only then the question.
        """
        limits = self._sizes | {"response": min(self._sizes["response"], self._prompt.max_response_chars)}
        yield self._attempt(limits)
        for field in limits:
            while limits[field] > SHORTEST_CUT:
                limits[field] = max(limits[field] // 2, SHORTEST_CUT)
                yield self._attempt(limits)

    def _attempt(self, limits: Mapping[str, int]) -> Draft:
        cuts = {field: limit for field, limit in limits.items() if limit < self._sizes[field]}
        notes = (f"{field} cut from {self._sizes[field]:,} to {cuts[field]:,} characters" for field in cuts)
        return Draft(partial(self._prompt.messages, self._sample, cuts), "; ".join(notes))


def _digest(*texts: str) -> str:
    hashed = hashlib.sha256()
    for text in texts:
        hashed.update(f"{len(text)}:{text}".encode(errors="surrogatepass"))
    return hashed.hexdigest()


def read_template(path: Path) -> str:
    with open_text(path.expanduser()) as file:
        try:
            text = file.read(MAX_TEMPLATE_CHARS + 1)
            text.encode()
        except (UnicodeError, OSError, EOFError):
            raise UsageError(f"the template {path} is not UTF-8 text; save it as UTF-8") from None
    if len(text) > MAX_TEMPLATE_CHARS:
        raise UsageError(f"the template {path} has over {MAX_TEMPLATE_CHARS:,} characters")
    return re.sub(r"\r\n?", "\n", text)


def _response(sample: Sample, view: View) -> str:
    if view == "full":
        return sample.text
    text = read(sample).turns[-1].reply
    return text.rpartition("\n")[2].strip() if view == "last_line" else text


def _reference_text(reference: Any) -> str:
    if reference is None or (isinstance(reference, float) and math.isnan(reference)):
        return ""
    if isinstance(reference, str):
        return reference
    data = json.loads(json_line(reference))
    if isinstance(data, list) and all(isinstance(item, Mapping) and "role" in item for item in data):
        return "\n".join(map(content, data))
    return data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)
