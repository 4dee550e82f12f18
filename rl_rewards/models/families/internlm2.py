"""InternLM2 reward models: `v_head` at an appended reward token.

Their remote code scores wrongly on transformers 5. The network is a Llama under other names, so it
is run as one.
"""

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from rl_rewards.core.sample import Sample
from rl_rewards.errors import UsageError, require
from rl_rewards.models.checkpoint import Checkpoint
from rl_rewards.models.families.base import Family, has_architecture
from rl_rewards.models.families.weights import Tensors, backbone, take_head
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
_FUSED = ".attention.wqkv."
_SAME_SETTINGS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "hidden_act", "max_position_embeddings", "rms_norm_eps", "rope_theta"),
    *("bos_token_id", "eos_token_id"),
)


class InternLM2(Family):
    adds_bos = False
    outputs_by_token = True
    outranks = ("classifier",)

    @classmethod
    def matches_config(cls, checkpoint: Checkpoint) -> bool:
        return has_architecture(checkpoint, "InternLM2ForRewardModel")

    def network(self) -> Network:
        tensors = self.checkpoint.tensors()
        head = take_head(self.checkpoint, tensors, "v_head")
        renamed: Tensors = {}
        for name, tensor in tensors.items():
            for theirs, llamas in _LLAMA_NAMES.items():
                name = name.replace(theirs, llamas)
            renamed |= self._unfuse(name, tensor) if _FUSED in name else {name: tensor}
        return backbone(self.checkpoint, self.config, renamed, head)

    def _unfuse(self, name: str, fused: "Tensor") -> Tensors:
        """For each key head in turn, `wqkv` has that head's queries, then its key, then its value."""
        slots = fused.unflatten(0, (self.config.num_key_value_heads, -1, self.config.head_dim))
        parts = {"q": slots[:, :-2], "k": slots[:, -2:-1], "v": slots[:, -1:]}
        return {
            name.replace(_FUSED, f".self_attn.{kind}_proj."): part.flatten(0, 2).contiguous()
            for kind, part in parts.items()
        }

    @property
    def _reward_token(self) -> int:
        return self.checkpoint.raw_config.get("reward_token_id", 92527)

    def _ids(self, sample: Sample) -> list[int]:
        ids = super()._ids(sample)
        return ids if ids[-1:] == [self._reward_token] else [*ids, self._reward_token]

    def _reserved_ids(self, tokenizer: Any) -> Collection[int]:
        return [self._reward_token] if self._reward_token < len(tokenizer) else []

    def _load_config(self) -> Any:
        raw = self.checkpoint.raw_config
        if raw.get("model_type") != "internlm2":
            raise UsageError(f"'{self.checkpoint.name}' is a {raw.get('model_type')} model, not internlm2")
        settings = {name: raw[name] for name in _SAME_SETTINGS if name in raw}
        # Dynamic scaling starts only past max_position_embeddings, and no input is that long.
        if (scaling := raw.get("rope_scaling")) and scaling.get("type") != "dynamic":
            settings["rope_scaling"] = dict(scaling)
        dtype = raw.get("dtype") or raw.get("torch_dtype")
        llama_config = require("transformers", "models").LlamaConfig
        return llama_config(**settings, attention_bias=raw.get("bias", True), dtype=dtype)

    def _load_tokenizer(self, source: Checkpoint) -> Any:
        from rl_rewards.models.families.internlm2_tokenizer import load_without_remote_code

        return load_without_remote_code(source)
