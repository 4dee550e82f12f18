"""The families of reward models, and telling which one a checkpoint belongs to."""

import dataclasses
import re

from rl_rewards.errors import UsageError
from rl_rewards.models.checkpoint import Checkpoint
from rl_rewards.models.families.base import Family, FamilyOptions
from rl_rewards.models.families.classifier import SequenceClassifier
from rl_rewards.models.families.internlm2 import InternLM2
from rl_rewards.models.families.nemotron import Nemotron
from rl_rewards.models.families.openrlhf import OpenRLHF
from rl_rewards.models.families.qwen import QwenPRM, QwenRM
from rl_rewards.models.families.trlx import Trlx
from rl_rewards.models.families.value_head import ValueHead

# Where several recognise a checkpoint, the first has it.
FAMILIES: dict[str, type[Family]] = {
    "internlm2": InternLM2,
    "qwen_rm": QwenRM,
    "qwen_prm": QwenPRM,
    "openrlhf": OpenRLHF,
    "value_head": ValueHead,
    "trlx": Trlx,
    "classifier": SequenceClassifier,
    "nemotron": Nemotron,
}

# Models whose files do not say enough, by a pattern for the last part of the name.
KNOWN_MODELS = {
    r"Llama-3\.1-Nemotron-70B-Reward-HF": {"family": "nemotron"},
    r"Llama-3\.3-Nemotron-70B-Reward(-Multilingual)?": {"family": "nemotron"},
    r"gptj-rm-static": {"family": "trlx", "base": "EleutherAI/gpt-j-6B", "tokenizer": "gpt2"},
}


def load_family(options: FamilyOptions) -> Family:
    """Load a model's config and tokenizer. Weights are fetched only if nothing else tells the family."""
    known = _known(options.model)
    base = options.base or known.get("base")
    options = dataclasses.replace(options, base=base, tokenizer=options.tokenizer or known.get("tokenizer"))
    checkpoint = Checkpoint(options.model, base, options.revision, options.trust_remote_code)
    name = options.family or _by_config(checkpoint) or known.get("family") or _by_tensors(checkpoint)
    return FAMILIES[name](checkpoint, dataclasses.replace(options, family=name))


def _known(model: str) -> dict[str, str]:
    # The name may be followed by a file in that folder, or be spelt as the Hub's cache spells it.
    rest = r"(/snapshots/\w+)?(/[^/]+\.(pt|bin))?/?"
    for pattern, known in KNOWN_MODELS.items():
        if re.search(f"(^|/|--){pattern}{rest}$", model, re.IGNORECASE):
            return known
    return {}


def _by_config(checkpoint: Checkpoint) -> str | None:
    return next((name for name, family in FAMILIES.items() if family.matches_config(checkpoint)), None)


def _by_tensors(checkpoint: Checkpoint) -> str:
    for name, family in FAMILIES.items():
        if family.matches_tensors(checkpoint.shapes):
            return name
    kind = ", ".join(checkpoint.raw_config.get("architectures") or ["model"])
    raise UsageError(
        f"'{checkpoint.name}' ({kind}) has no reward head that is known here. If it is a language model "
        'whose reward is the logit of token 0, set family="nemotron"; to ask it for a verdict, use Judge. '
        f"The families are: {', '.join(sorted(FAMILIES))}"
    )
