"""Compares a model's scores with the example on its model card, for `rl-rewards check`.

A model is listed only if its card's code is known to build the same input as this package.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from rl_rewards.core.check import Check
from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import Sample
from rl_rewards.models.families import is_named
from rl_rewards.models.families.base import FamilyOptions

_MAX_EXAMPLE_TOKENS = 512  # Every example is well below this length.


@dataclass(frozen=True)
class ModelCard:
    """The example on a model card. Most cards computed their values in bf16."""

    prompt: str
    values: Mapping[str, float]  # The published value for each completion.
    tolerance: float  # Half-precision kernels differ from each other by about this much.
    part: str = ""  # If this is set, the values are for this part of the score.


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

_BERLIN = (
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometers."
)

MODEL_CARDS = {
    "cross-encoder/ms-marco-MiniLM-L6-v2": ModelCard(
        "How many people live in Berlin?",
        {_BERLIN: 8.607138, "Berlin is well known for its museums.": -4.320078},
        tolerance=0.1,
    ),
    "Skywork/Skywork-Reward-V2-Llama-3.1-8B": ModelCard(
        _APPLES,
        {
            _APPLE_STEPS.format("herself and her 2 siblings (3 people in total). 9 ÷ 3 = 3", 3): 23.0,
            _APPLE_STEPS.format("her 2 siblings (2 people in total). 9 ÷ 2 = 4.5", 4): 3.59375,
        },
        tolerance=0.4,
    ),
    "nvidia/Llama-3.1-Nemotron-70B-Reward-HF": ModelCard("What is 1+1?", {"1+1=2": -3.28125}, tolerance=0.15),
    "nvidia/Llama-3.3-Nemotron-70B-Reward-Multilingual": ModelCard(
        "What is 1+1?", {"1+1=2": 6.46875, "1+1=3": -1.8828125}, tolerance=0.15
    ),
    "RLHFlow/ArmoRM-Llama3-8B-v0.1": ModelCard(
        'What are some synonyms for the word "beautiful"?',
        {_SYNONYMS: (2.78125 + 0.5) / 5},  # The card prints this value on HelpSteer's scale.
        tolerance=0.02,
        part="helpsteer-helpfulness",
    ),
    "peiyi9979/math-shepherd-mistral-7b-prm": ModelCard(
        _DUCKS,
        {_DUCK_STEPS.format(18): 0.9957, _DUCK_STEPS.format(17): 0.0240},
        tolerance=0.01,
        part="step_4",
    ),
}


def model_card_rows(reward: Reward, options: FamilyOptions) -> Iterator[Check]:
    """Yield the comparison with the model's card. A model that is not in `MODEL_CARDS` yields nothing."""
    for hub_name, card in MODEL_CARDS.items():
        _, _, model_name = hub_name.partition("/")
        if not is_named(options.model, model_name):
            continue
        if options.max_length and options.max_length < _MAX_EXAMPLE_TOKENS:
            yield Check("model card", "not compared, since max_length may cut its example")
        else:
            yield _compare(reward, card)


def _compare(reward: Reward, card: ModelCard) -> Check:
    scores = reward.score(Sample(card.prompt, completion) for completion in card.values)
    differences = []
    descriptions = []
    for score, expected in zip(scores, card.values.values(), strict=True):
        compared = score.parts.get(card.part) if card.part else score
        if compared is None or compared.value is None:
            return Check("model card", f"its example got no {card.part or 'score'}. {score.reason}", False)
        differences.append(abs(compared.value - expected))
        descriptions.append(f"{compared.value:.4g} where it has {expected:.4g}")

    difference = max(differences)
    passed = difference <= card.tolerance
    return Check("model card", "; ".join(descriptions), passed, figures={"difference": difference})
