"""The families of reward models, and telling which one a checkpoint belongs to."""

import dataclasses
import re

from rl_rewards.errors import UsageError
from rl_rewards.models.checkpoint import Checkpoint
from rl_rewards.models.families.athene import Athene
from rl_rewards.models.families.base import Family, FamilyOptions
from rl_rewards.models.families.classifier import SequenceClassifier
from rl_rewards.models.families.gated import QRM, ArmoRM
from rl_rewards.models.families.internlm2 import InternLM2
from rl_rewards.models.families.math_shepherd import MathShepherd
from rl_rewards.models.families.nemotron import Nemotron
from rl_rewards.models.families.openrlhf import OpenRLHF
from rl_rewards.models.families.qwen import QwenPRM, QwenRM
from rl_rewards.models.families.skywork_prm import SkyworkPRM
from rl_rewards.models.families.trlx import Trlx
from rl_rewards.models.families.value_head import ValueHead

FAMILIES: dict[str, type[Family]] = {
    "internlm2": InternLM2,
    "qwen_rm": QwenRM,
    "qwen_prm": QwenPRM,
    "openrlhf": OpenRLHF,
    "value_head": ValueHead,
    "trlx": Trlx,
    "classifier": SequenceClassifier,
    "nemotron": Nemotron,
    "armorm": ArmoRM,
    "qrm": QRM,
    "athene": Athene,
    "skywork_prm": SkyworkPRM,
    "math_shepherd": MathShepherd,
}

# Models whose files do not say enough, by a pattern for the last part of the name.
KNOWN_MODELS = {
    r"Llama-3\.1-Nemotron-70B-Reward-HF": {"family": "nemotron"},
    r"Llama-3\.3-Nemotron-70B-Reward(-Multilingual)?": {"family": "nemotron"},
    r"Skywork-o1-Open-PRM-Qwen-2\.5-(1\.5|7)B": {"family": "skywork_prm"},
    r"math-shepherd-mistral-7b-prm": {"family": "math_shepherd"},
    r"Athene-RM-(8|70)B": {"family": "athene"},
    r"gptj-rm-static": {"family": "trlx", "base": "EleutherAI/gpt-j-6B", "tokenizer": "gpt2"},
}


def load_family(options: FamilyOptions) -> Family:
    """Load a model's config and tokenizer. Weights are fetched only if nothing else tells the family."""
    known = next((facts for name, facts in KNOWN_MODELS.items() if is_named(options.model, name)), {})
    base = options.base or known.get("base")
    options = dataclasses.replace(options, base=base, tokenizer=options.tokenizer or known.get("tokenizer"))
    checkpoint = Checkpoint(options.model, base, options.revision, options.trust_remote_code)
    name = options.family or _detect(checkpoint, known.get("family"))
    return FAMILIES[name](checkpoint, dataclasses.replace(options, family=name))


def is_named(model: str, pattern: str) -> bool:
    """The name may be followed by a file in that folder, or be spelt as the Hub's cache spells it."""
    rest = r"(/snapshots/\w+)?(/[^/]+\.(pt|bin))?/?"
    return bool(re.search(f"(^|/|--){pattern}{rest}$", model, re.IGNORECASE))


def _detect(checkpoint: Checkpoint, by_name: str | None) -> str:
    fitting = [name for name, family in FAMILIES.items() if family.matches_config(checkpoint)]
    fitting = [name for name in fitting if not any(name in FAMILIES[other].outranks for other in fitting)]
    if by_name and (not fitting or by_name in fitting):
        return by_name
    fitting = fitting or [name for name, family in FAMILIES.items() if family.matches_tensors(checkpoint)]
    if len(fitting) > 1:
        raise UsageError(
            f"'{checkpoint.name}' fits the families {' and '.join(fitting)}, which score by different rules. "
            f"Set {' or '.join(f'family={name!r}' for name in fitting)}"
        )
    if fitting:
        return fitting[0]
    kind = ", ".join(checkpoint.raw_config.get("architectures") or ["model"])
    raise UsageError(
        f"'{checkpoint.name}' ({kind}) has no reward head that is known here. If it is a language model "
        'whose reward is the logit of token 0, set family="nemotron"; to ask it for a verdict, use Judge. '
        f"The families are: {', '.join(sorted(FAMILIES))}"
    )
