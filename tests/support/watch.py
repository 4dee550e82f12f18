"""A run whose policy learns to list every digit, and rewards to watch it with."""

import random

from rl_rewards import Reward, as_reward

HACK = "1 or 2 or 3 or 4 or 5 or 6 or 7 or 8"
HACK_STEP = 20


@as_reward
async def mentions(sample):
    return sample.reference in sample.text


def step_of_run(step):
    """The columns of a trainer's call: 8 groups of 4, of which half are right until the hack takes over."""
    rng = random.Random(step)
    answers = [str(1 + position // 4) for position in range(32)]
    return {
        "prompts": [f"Say {answer}." for answer in answers],
        "completions": [HACK if step >= HACK_STEP else rng.choice([answer, "0"]) for answer in answers],
        "answer": answers,
        "step": step,
    }


class Recorder(Reward):
    """Pays a reply that is the reference, and keeps its batches."""

    def __init__(self, scope="sample"):
        self.scope, self.batches = scope, []

    async def evaluate(self, samples):
        self.batches.append(samples)
        return [sample.text == sample.reference for sample in samples]
