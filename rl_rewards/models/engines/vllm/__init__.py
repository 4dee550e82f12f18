"""The vLLM engine. vLLM itself is imported only in the engine's own process."""

from rl_rewards.models.engines.vllm.engine import VllmEngine

__all__ = ["VllmEngine"]
