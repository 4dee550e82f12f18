"""Keeping torch's attention away from cuDNN.

torch prefers it on H100 and later GPUs. It plans anew for each shape, and a batch's shape rarely repeats.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from rl_rewards.runtime.process import ProcessLock

_lock = ProcessLock()
_settings_found: list[bool] = []  # one for each batch in progress


@contextmanager
def without_cudnn_attention(device: torch.device) -> Iterator[None]:
    """The setting is the whole process's, so the last engine to finish puts back what the first one found."""
    if device.type == "cpu":
        yield
        return
    with _lock:
        _settings_found.append(torch.backends.cuda.cudnn_sdp_enabled())
        torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        with _lock:
            torch.backends.cuda.enable_cudnn_sdp(_settings_found.pop())
