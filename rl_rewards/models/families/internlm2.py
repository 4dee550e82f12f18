"""InternLM2 reward models, whose `v_head` reads an appended reward token.

Their remote code gives wrong scores on transformers 5. The network is a Llama with other names for its
weights, so it runs as a Llama.
"""

import re
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from rl_rewards.core.sample import Sample
from rl_rewards.errors import UsageError, require
from rl_rewards.models.checkpoint import Checkpoint
from rl_rewards.models.families.base import Family, FamilyOptions, has_architecture
from rl_rewards.models.families.weights import Tensors, make_backbone, pop_head
from rl_rewards.models.network import Network

if TYPE_CHECKING:
    from torch import Tensor

_LLAMA_NAMES = {
    ".tok_embeddings.": ".embed_tokens.",
    ".attention.wo.": ".self_attn.o_proj.",
    ".feed_forward.w1.": ".mlp.gate_proj.",
    ".feed_forward.w3.": ".mlp.up_proj.",
    ".feed_forward.w2.": ".mlp.down_proj.",
    ".attention_norm.": ".input_layernorm.",
    ".ffn_norm.": ".post_attention_layernorm.",
}
_FUSED_QKV = ".attention.wqkv."
# These config keys mean the same to InternLM2 and to Llama.
_SHARED_CONFIG_KEYS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "hidden_act",
    "max_position_embeddings",
    "rms_norm_eps",
    "rope_theta",
    "bos_token_id",
    "eos_token_id",
)
_DEFAULT_REWARD_TOKEN_ID = 92527
# POLAR has InternLM2's architecture, so only its name shows that it needs another input.
_POLAR_NAME = re.compile(r"(^|/|--)POLAR([-_](1[_.]8|7)B|/?$)", re.IGNORECASE)


class InternLM2(Family):
    adds_bos = False
    outputs_by_token = True
    preferred_over = ("classifier",)

    def __init__(self, checkpoint: Checkpoint, options: FamilyOptions) -> None:
        names = (checkpoint.name, checkpoint.config_source.name, checkpoint.raw_config.get("_name_or_path"))
        if any(_POLAR_NAME.search(name or "") for name in names):
            raise UsageError(
                f"'{checkpoint.name}' is a POLAR model, which scores a reply against a reference. It is not "
                "supported, and without the reference its scores mean nothing. Call its authors' client from "
                "a Reward of your own, or use a model that needs no reference, such as internlm2-7b-reward"
            )
        super().__init__(checkpoint, options)

    @classmethod
    def matches_config(cls, checkpoint: Checkpoint) -> bool:
        return has_architecture(checkpoint, "InternLM2ForRewardModel")

    def load_network(self) -> Network:
        tensors = self.checkpoint.tensors()
        head = pop_head(self.checkpoint, tensors, "v_head")
        llama_tensors: Tensors = {}
        for name, tensor in tensors.items():
            for internlm_name, llama_name in _LLAMA_NAMES.items():
                name = name.replace(internlm_name, llama_name)
            if _FUSED_QKV in name:
                llama_tensors.update(self._split_qkv(name, tensor))
            else:
                llama_tensors[name] = tensor
        return make_backbone(self.checkpoint, self.config, llama_tensors, head)

    def _split_qkv(self, name: str, fused: "Tensor") -> Tensors:
        """Split `wqkv` into Llama's three projections.

        For each key head in turn, `wqkv` holds that head's queries, then its key, then its value.
        """
        heads = fused.unflatten(0, (self.config.num_key_value_heads, -1, self.config.head_dim))
        projections = {"q_proj": heads[:, :-2], "k_proj": heads[:, -2:-1], "v_proj": heads[:, -1:]}
        return {
            name.replace(_FUSED_QKV, f".self_attn.{projection}."): tensor.flatten(0, 2).contiguous()
            for projection, tensor in projections.items()
        }

    def _load_config(self) -> Any:
        """Return the equivalent Llama config."""
        config = self.checkpoint.raw_config
        if config.get("model_type") != "internlm2":
            raise UsageError(f"'{self.checkpoint.name}' is a {config.get('model_type')} model, not internlm2")
        settings = {key: config[key] for key in _SHARED_CONFIG_KEYS if key in config}
        settings["attention_bias"] = config.get("bias", True)
        settings["dtype"] = config.get("dtype") or config.get("torch_dtype")
        rope_scaling = config.get("rope_scaling")
        # Dynamic scaling starts only past max_position_embeddings, and no input is that long.
        if rope_scaling and rope_scaling.get("type") != "dynamic":
            settings["rope_scaling"] = dict(rope_scaling)
        return require("transformers", "models").LlamaConfig(**settings)

    def _load_tokenizer(self, source: Checkpoint) -> Any:
        from rl_rewards.models.families.internlm2_tokenizer import load_without_remote_code

        return load_without_remote_code(source)

    @property
    def _reward_token_id(self) -> int:
        return self.checkpoint.raw_config.get("reward_token_id", _DEFAULT_REWARD_TOKEN_ID)

    def _reserved_ids(self, tokenizer: Any) -> Collection[int]:
        return [self._reward_token_id] if self._reward_token_id < len(tokenizer) else []

    def _token_ids(self, sample: Sample) -> list[int]:
        ids = super()._token_ids(sample)
        if ids[-1:] != [self._reward_token_id]:
            ids.append(self._reward_token_id)
        return ids
