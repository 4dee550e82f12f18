"""What the judge is shown for a sample, and how that is shortened when it does not fit."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from rl_rewards.chat.messages import content
from rl_rewards.chat.quoting import SHORTEST_CUT, defuse, shorten
from rl_rewards.core.sample import Sample, read
from rl_rewards.data.encoding import open_text
from rl_rewards.errors import UsageError
from rl_rewards.judge.templates import SECTION_TAG
from rl_rewards.plain import json_line

View = Literal["final", "last_line", "full"]
Messages = list[dict[str, str]]

MAX_TEMPLATE_CHARS = 1_000_000
TOO_LONG = "the template and the reference are too long for the judge, even with the rest cut short"
_FIELD = re.compile(r"\{(question|response|reference)\}")


class Case(NamedTuple):
    """The text for each field. One that the template lacks is empty, so equal prompts are equal cases."""

    question: str
    reference: str
    response: str


@dataclass(frozen=True)
class Prompt:
    template: str
    system: str | None
    view: View
    max_response_chars: int
    built_in: bool

    def uses(self, field: str) -> bool:
        return f"{{{field}}}" in self.template

    def case(self, sample: Sample) -> Case:
        return Case(
            sample.question if self.uses("question") else "",
            _reference_text(sample.reference) if self.uses("reference") else "",
            _response(sample, self.view),
        )

    def attempts(self, case: Case) -> Iterator[tuple[Messages, str]]:
        """The messages for a case, then ever shorter ones, each with a note on what was cut.

        The response is halved down to `SHORTEST_CUT` characters, and only then the question.
        """
        limits = {
            "response": min(len(case.response), self.max_response_chars),
            "question": len(case.question),
        }
        yield self._attempt(case, limits)
        for field in limits:
            while limits[field] > SHORTEST_CUT:
                limits[field] = max(limits[field] // 2, SHORTEST_CUT)
                yield self._attempt(case, limits)

    def _attempt(self, case: Case, limits: Mapping[str, int]) -> tuple[Messages, str]:
        fields, cuts = case._asdict(), []
        for field, limit in limits.items():
            if len(fields[field]) > limit:
                cuts.append(f"{field} cut from {len(fields[field]):,} to {limit:,} characters")
                fields[field] = shorten(fields[field], limit)
        text = _FIELD.sub(lambda match: self._as_text(fields[match[1]]), self.template)
        system = [] if self.system is None else [{"role": "system", "content": self.system}]
        return [*system, {"role": "user", "content": text}], "; ".join(cuts)

    def _as_text(self, field: str) -> str:
        return defuse(SECTION_TAG.sub("< ", field) if self.built_in else field)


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
