"""Lists the families of reward models, and detects which one a checkpoint belongs to."""

import dataclasses
import re

from rl_rewards.errors import UsageError
from rl_rewards.models.checkpoint import Checkpoint
from rl_rewards.models.families.base import Family, FamilyOptions, has_architecture
from rl_rewards.models.families.classifier import SequenceClassifier
from rl_rewards.models.families.gated import QRM, ArmoRM
from rl_rewards.models.families.internlm2 import InternLM2
from rl_rewards.models.families.outcome import Athene, Nemotron, OpenRLHF, QwenRM, Trlx, ValueHead
from rl_rewards.models.families.process import MathShepherd, QwenPRM, SkyworkPRM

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

# Default settings for models whose files do not say enough. A key matches the last part of a model's name.
KNOWN_MODELS = {
    r"Llama-3\.1-Nemotron-70B-Reward-HF": {"family": "nemotron"},
    r"Llama-3\.3-Nemotron-70B-Reward(-Multilingual)?": {"family": "nemotron"},
    r"Skywork-o1-Open-PRM-Qwen-2\.5-(1\.5|7)B": {"family": "skywork_prm"},
    r"math-shepherd-mistral-7b-prm": {"family": "math_shepherd"},
    r"Athene-RM-(8|70)B": {"family": "athene"},
    r"gptj-rm-static": {"family": "trlx", "base": "EleutherAI/gpt-j-6B", "tokenizer": "gpt2"},
}


def load_family(options: FamilyOptions) -> Family:
    """Load a model's config and tokenizer. Weights are fetched only if nothing else shows the family."""
    defaults = {}
    for pattern, settings in KNOWN_MODELS.items():
        if is_named(options.model, pattern):
            defaults = settings
            break
    base = options.base or defaults.get("base")
    tokenizer = options.tokenizer or defaults.get("tokenizer")
    checkpoint = Checkpoint(options.model, base, options.revision, options.trust_remote_code)
    family = options.family or _detect_family(checkpoint, defaults.get("family"))
    options = dataclasses.replace(options, family=family, base=base, tokenizer=tokenizer)
    return FAMILIES[family](checkpoint, options)


def is_named(model: str, pattern: str) -> bool:
    """Return whether the last part of a model's Hub name or path matches the pattern.

    "rm" matches "org/rm", "/data/rm/weights.pt" and the Hub cache's "models--org--rm/snapshots/1f".
    """
    ending = r"(/snapshots/\w+)?(/[^/]+\.(pt|bin))?/?"
    return bool(re.search(f"(^|/|--){pattern}{ending}$", model, re.IGNORECASE))


def _detect_family(checkpoint: Checkpoint, family_by_name: str | None) -> str:
    """Go by the config, then by the model's name, then by the weights."""
    matches = [name for name, family in FAMILIES.items() if family.matches_config(checkpoint)]
    overruled = {other for name in matches for other in FAMILIES[name].preferred_over}
    matches = [name for name in matches if name not in overruled]
    if family_by_name and (not matches or family_by_name in matches):
        return family_by_name
    if matches in ([], ["classifier"]):
        _refuse_token_classifier(checkpoint)
    if not matches:
        matches = [name for name, family in FAMILIES.items() if family.matches_tensors(checkpoint)]

    if len(matches) > 1:
        choices = " or ".join(f"family={name!r}" for name in matches)
        raise UsageError(
            f"'{checkpoint.name}' fits the families {' and '.join(matches)}, which score by different rules. "
            f"Set {choices}"
        )
    if not matches:
        architectures = ", ".join(checkpoint.raw_config.get("architectures") or ["model"])
        raise UsageError(
            f"'{checkpoint.name}' ({architectures}) has no reward head that is known here. If it is a "
            'language model whose reward is the logit of token 0, set family="nemotron"; to ask it for a '
            f"verdict, use Judge. The families are: {', '.join(sorted(FAMILIES))}"
        )
    return matches[0]


def _refuse_token_classifier(checkpoint: Checkpoint) -> None:
    """Its head has the same name as a sequence classifier's, so the weights cannot tell the two apart."""
    # An adapter has only its base model's config, but it states its own task.
    task = (checkpoint.adapter_config or {}).get("task_type")
    is_token_classifier = (
        task == "TOKEN_CLS" if task else has_architecture(checkpoint, "ForTokenClassification")
    )
    if is_token_classifier:
        raise UsageError(
            f"'{checkpoint.name}' is a token classifier, such as a model that scores steps. Its files do not "
            "say how steps are laid out or which tokens are read, so any score would be a guess. Score it in "
            "a Reward of your own. If it is a decoder that was trained to give one reward at the last token, "
            'set family="classifier"'
        )
