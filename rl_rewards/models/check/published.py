"""The values on model cards, for the models where the card's input is known to be ours."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from rl_rewards.core.check import Check
from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import Sample
from rl_rewards.models.families import is_named
from rl_rewards.models.families.base import FamilyOptions

_LONGEST_EXAMPLE = 512  # tokens, with room to spare


@dataclass(frozen=True)
class Card:
    """`values` has each completion's score, or its `part`. The cards' figures are mostly in bf16."""

    prompt: str
    values: Mapping[str, float]
    within: float  # about what half precision moves them from one kernel to another
    part: str = ""


_APPLES = (
    "Jane has 12 apples. She gives 4 apples to her friend Mark, then buys 1 more apple, and finally splits "
    "all her apples equally among herself and her 2 siblings. How many apples does each person get?"
)
_APPLE_STEPS = (
    "1. Jane starts with 12 apples and gives 4 to Mark. 12 - 4 = 8. Jane now has 8 apples.\n"
    "2. Jane buys 1 more apple. 8 + 1 = 9. Jane now has 9 apples.\n"
    "3. Jane splits the 9 apples equally among {} apples each. Each person gets {} apples."
)
_DUCKS = (
    "Janet\u2019s ducks lay 16 eggs per day. She eats three for breakfast every morning and bakes muffins "
    "for her friends every day with four. She sells the remainder at the farmers' market daily for $2 per "
    "fresh duck egg. How much in dollars does she make every day at the farmers' market?"
)
_DUCK_STEPS = (
    "Step 1: Janet's ducks lay 16 eggs per day.\n"
    "Step 2: She eats three for breakfast every morning, so she has 16 - 3 = 13 eggs left.\n"
    "Step 3: She bakes muffins for her friends every day with four eggs, so she has 13 - 4 = 9 eggs left.\n"
    "Step 4: She sells the remainder at the farmers' market daily for $2 per fresh duck egg, so she makes "
    "9 * $2 = ${0} every day at the farmers' market. The answer is: {0}"
)
_SYNONYMS = "Nicely, Beautifully, Handsome, Stunning, Wonderful, Gorgeous, Pretty, Stunning, Elegant"

CARDS = {
    "Skywork/Skywork-Reward-V2-Llama-3.1-8B": Card(
        _APPLES,
        {
            _APPLE_STEPS.format("herself and her 2 siblings (3 people in total). 9 ÷ 3 = 3", 3): 23.0,
            _APPLE_STEPS.format("her 2 siblings (2 people in total). 9 ÷ 2 = 4.5", 4): 3.59375,
        },
        within=0.4,
    ),
    "nvidia/Llama-3.1-Nemotron-70B-Reward-HF": Card("What is 1+1?", {"1+1=2": -3.28125}, within=0.15),
    "nvidia/Llama-3.3-Nemotron-70B-Reward-Multilingual": Card(
        "What is 1+1?", {"1+1=2": 6.46875, "1+1=3": -1.8828125}, within=0.15
    ),
    "RLHFlow/ArmoRM-Llama3-8B-v0.1": Card(
        'What are some synonyms for the word "beautiful"?',
        {_SYNONYMS: (2.78125 + 0.5) / 5},  # the card prints it on HelpSteer's scale
        within=0.02,
        part="helpsteer-helpfulness",
    ),
    "peiyi9979/math-shepherd-mistral-7b-prm": Card(
        _DUCKS, {_DUCK_STEPS.format(18): 0.9957, _DUCK_STEPS.format(17): 0.0240}, within=0.01, part="step_4"
    ),
}


def published_rows(reward: Reward, options: FamilyOptions) -> Iterator[Check]:
    """None for a model with no card here."""
    for name, card in CARDS.items():
        if not is_named(options.model, name.partition("/")[2]):
            continue
        if (options.max_length or _LONGEST_EXAMPLE) < _LONGEST_EXAMPLE:
            yield Check("model card", "not compared, since max_length may cut its example")
        else:
            yield _compare(reward, card)


def _compare(reward: Reward, card: Card) -> Check:
    found = []
    for score in reward.score(Sample(card.prompt, completion) for completion in card.values):
        if (value := (score.parts.get(card.part) if card.part else score)) is None or value.value is None:
            return Check("model card", f"its example got no {card.part or 'score'}. {score.reason}", False)
        found.append(value.value)
    pairs = list(zip(found, card.values.values(), strict=True))
    difference = max(abs(ours - theirs) for ours, theirs in pairs)
    text = "; ".join(f"{ours:.4g} where it has {theirs:.4g}" for ours, theirs in pairs)
    return Check("model card", text, difference <= card.within, figures={"difference": difference})
