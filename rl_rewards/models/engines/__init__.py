"""The engines that the `engine` setting can name."""

import importlib

from rl_rewards.errors import require
from rl_rewards.models.engines.base import Engine

# Each engine's module and class. The modules import torch, so they are imported on first use.
ENGINES = {
    "transformers": ("transformers.engine", "TransformersEngine"),
    "vllm": ("vllm.engine", "VllmEngine"),
}


def engine_class(name: str) -> type[Engine]:
    require("torch", "models")
    module_name, class_name = ENGINES[name]
    module = importlib.import_module(f"{__name__}.{module_name}")
    return getattr(module, class_name)
