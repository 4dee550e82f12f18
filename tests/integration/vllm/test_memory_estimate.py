"""The memory estimate, beside vLLM's own reading of every architecture that it shares with transformers."""

import pytest
from transformers import AutoConfig
from transformers.models.auto import modeling_auto
from vllm import ModelRegistry
from vllm.transformers_utils import model_arch_config_convertor as convertors

from rl_rewards.errors import UsageError
from rl_rewards.models.engines.base import EngineOptions
from rl_rewards.models.engines.vllm.memory import MemoryEstimate
from rl_rewards.models.engines.vllm.model import VllmModel

CLASSES = (
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES | modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
)
SHARED = sorted(name for name, model in CLASSES.items() if model in ModelRegistry.get_supported_archs())
WITHOUT_A_CACHE = ("linear_attention", "mamba", "conv", "mlp", "moe")
# vLLM's code for these models caches more than its reader of configs reports.
FROM_THE_MODELS_CODE = {
    "inkling_mm_model": 2 * 128 * (11 * 8 + 55 * 16),  # Its 55 layers with a window have 16 key heads.
    "inkling_text": 2 * 128 * (11 * 8 + 55 * 16),
    "longcat_flash": 28 * 2 * (512 + 64),  # Each layer has two attentions.
    "mimo_v2_flash": 2 * 192 * (9 * 4 + 39 * 8),  # Its 39 layers with a window have 8 key heads.
    "minicpm3": 62 * 2 * 40 * (64 + 32),  # Its latent keys and values are cached at full size.
}


def numbers_that_vllm_caches(config):
    """Return the numbers cached for one token, from the sizes that vLLM reads in the config."""
    text = config.get_text_config()
    reader = convertors.MODEL_ARCH_CONFIG_CONVERTORS.get(
        config.model_type, convertors.ModelArchConfigConvertorBase
    )
    whole = reader(config, text)
    layers = whole.get_per_layer_hf_configs() or [(config, text)] * whole.get_num_hidden_layers()
    kinds = getattr(text, "layer_types", None) or getattr(text, "layers_block_type", None)
    total = 0
    for index, configs in enumerate(layers):
        if kinds and kinds[index] in WITHOUT_A_CACHE:
            continue
        layer = reader(*configs)
        copies = 1 if layer.is_deepseek_mla() else 2 * layer.get_total_num_kv_heads()
        total += copies * layer.get_head_size()
        if layer.is_deepseek_mla() and hasattr(text, "kv_lora_rank"):
            total += getattr(text, "index_head_dim", 0)  # A sparse attention's index has a cache of its own.
    return total


def test_the_shared_architectures_were_found():
    assert {"llama", "gemma3n", "gemma4", "gemma4_text", "deepseek_v3", "qwen3_5"} <= set(SHARED)


@pytest.mark.parametrize("architecture", SHARED)
def test_the_cache_holds_what_vllm_puts_in_it(architecture):
    config = AutoConfig.for_model(architecture)  # No weights are made, so the default sizes cost nothing.
    if architecture == "nemotron":
        config.num_key_value_heads = 8  # Its default is None, which vLLM cannot read.
    model = VllmModel(architecture, config, 0, {})
    if architecture in ("mamba", "mamba2", "falcon_mamba"):
        with pytest.raises(UsageError, match="has no attention"):
            MemoryEstimate(model, EngineOptions(512), itemsize=2)
        return
    estimate = MemoryEstimate(model, EngineOptions(512), itemsize=2)
    expected = FROM_THE_MODELS_CODE.get(architecture) or numbers_that_vllm_caches(config)
    assert estimate.cache_bytes_per_token == 2 * expected
    assert estimate.vllm_arguments(None)["kv_cache_memory_bytes"] > 512 * estimate.cache_bytes_per_token
