"""The engines, by the name that `engine=` takes."""

import importlib

from rl_rewards.errors import require
from rl_rewards.models.engines.base import Engine

ENGINES = {
    "transformers": ("transformers.engine", "TransformersEngine"),
    "vllm": ("vllm", "VllmEngine"),
}


def engine_class(name: str) -> type[Engine]:
    require("torch", "models")
    module, class_name = ENGINES[name]
    return getattr(importlib.import_module(f"{__name__}.{module}"), class_name)
