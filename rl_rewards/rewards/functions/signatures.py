"""What a function's signature says of how it is to be called."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, Literal

from rl_rewards.errors import UsageError

Style = Literal["sample", "trl", "verl"]

_CALLS = {
    "sample": "function(sample)",
    "trl": "function(prompts=, completions=, **columns)",
    "verl": "function(data_source=, solution_str=, ground_truth=, extra_info=)",
}
_TRL_NAMES = {"prompts", "completions", "completion_ids"}


class Parameters:
    def __init__(self, function: Callable[..., Any]) -> None:
        try:
            found = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):  # some built-in functions have none
            found = [inspect.Parameter("any", inspect.Parameter.VAR_KEYWORD)]
        self.named = {p.name: p for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        self.required = [name for name, p in self.named.items() if p.default is p.empty]
        self.takes_any = any(p.kind is p.VAR_KEYWORD for p in found)

    def accepted(self, keywords: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in keywords.items() if self.takes_any or key in self.named}

    def refuse_other_style(self, name: str, style: Style) -> None:
        if style != (fitting := self._style() or style):
            raise UsageError(
                f"'{name}' takes ({', '.join(self.named)}), but style='{style}' calls {_CALLS[style]}. "
                f"Set style='{fitting}'."
            )

    def _style(self) -> Style | None:
        """Only where it is plain: a function of one sample may call its argument anything."""
        is_more_than_one = self.takes_any or len(self.required) > 1
        if "solution_str" in self.named and is_more_than_one:
            return "verl"
        if _TRL_NAMES.intersection(self.required) and is_more_than_one:
            return "trl"
        return "sample" if self.required == ["sample"] else None
