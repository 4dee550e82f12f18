"""A name for a reward that every rank arrives at, and that no other reward has."""

import hashlib
import inspect
import io
import sys
from pathlib import Path
from typing import Any

from rl_rewards.core.reward import Reward
from rl_rewards.core.tree import build
from rl_rewards.errors import require


def fingerprint(reward: Reward, *extra: Any) -> str:
    """A hash of its settings, of what its functions capture, and of the files that define its code."""
    sources: set[str] = set()

    def stable_form(value: Any) -> bytes | None:
        """Stand-ins for what pickles differently from one process to the next."""
        if inspect.isclass(value) or inspect.isfunction(value):
            sources.add(getattr(sys.modules.get(value.__module__), "__file__", None) or "")
        if inspect.isclass(value):
            return f"{value.__module__}.{value.__qualname__}".encode()
        if isinstance(value, set | frozenset):
            return repr(sorted(map(repr, value))).encode()
        return ascii(value).encode() if isinstance(value, str) else None

    class Pickler(require("ray", "ray").cloudpickle.CloudPickler):  # type: ignore[misc]
        persistent_id = staticmethod(stable_form)

    data = io.BytesIO()
    Pickler(data).dump(([node.reward for node in build(reward).walk()], extra))
    code = sorted(
        Path(source).read_bytes() for source in sources if source.endswith(".py") and Path(source).is_file()
    )
    return hashlib.blake2b(b"".join([data.getvalue(), *code]), digest_size=8).hexdigest()
