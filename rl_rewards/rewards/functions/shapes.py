"""Whether a function written for TRL reads its completions as text or as messages.

TRL passes whichever its data set has, so a function is written for one. A request or a file may have the
other, and a function given the wrong one can score every answer 0 without raising.
"""

import inspect
import re
from collections.abc import Callable
from types import CodeType
from typing import Any, Literal

from rl_rewards.core.sample import Sample
from rl_rewards.core.trainer_logs import current_logs
from rl_rewards.errors import describe
from rl_rewards.rewards.functions.signatures import Parameters

Shape = Literal["text", "messages"]

# What Python says when code that wants this shape is given the other. An error from a worker process
# comes as text, so its type is matched by name.
_COMPLAINTS = {
    "messages": re.compile(r"TypeError: string indices|AttributeError: 'str' object has no attribute 'get'"),
    "text": re.compile(r"(TypeError|AttributeError): .*(\blist\b|expected string)"),
}


def shapes_to_try(
    function: Callable[..., Any], parameters: Parameters, sample: Sample
) -> tuple[Shape | None, ...]:
    """The likelier first; None leaves the completions as they came. A trainer's call gets only one try."""
    came_as: Shape = "text" if isinstance(sample.completion, str) else "messages"
    call = current_logs.get()
    # TRL's prompts and completions have one shape. ms-swift's do not.
    is_as_trl_passes = call is not None and isinstance(sample.prompt, str) == (came_as == "text")
    likelier = None if is_as_trl_passes else _shown_by_code(function, parameters)
    if call is not None and call.state is not None:
        return (likelier,)
    return likelier, "messages" if (likelier or came_as) == "text" else "text"


def is_wrong_shape(error: Exception, wanted: Shape | None) -> bool:
    """Whether the error is one that code which reads `wanted` raises for the other shape."""
    return wanted is not None and bool(_COMPLAINTS[wanted].match(describe(error)))


def _shown_by_code(function: Callable[..., Any], parameters: Parameters) -> Shape | None:
    annotation = str(getattr(parameters.named.get("completions"), "annotation", "")).lower()
    if "dict" in annotation or "content" in _constants(function):
        return "messages"
    return "text" if "[str]" in annotation else None


def _constants(code: Any) -> list[Any]:
    """The literals in a function's source. One that reads messages has "content" among them."""
    if not isinstance(code, CodeType):
        function = inspect.unwrap(getattr(code, "func", code))
        code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    own = list(code.co_consts) if code else []
    return own + [inner for nested in own if isinstance(nested, CodeType) for inner in _constants(nested)]
