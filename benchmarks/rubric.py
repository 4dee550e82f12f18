"""A local `Rubric` on a 1,000-token response: 12 criteria beside one, and beside a padded batch of the 12.

python -m benchmarks.rubric [--model HuggingFaceTB/SmolLM2-135M-Instruct] [--repeats 3]
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

from rl_rewards import Judge, Rubric, Sample
from rl_rewards.rewards.judge.templates import built_in_template

QUESTION = "I twisted my ankle on a run yesterday, and it is swollen. What should I do?"
TOPICS = "rest ice compression elevation painkillers crutches X-rays numbness bruising exercises shoes sleep"
CRITERIA = [
    f"The response gives accurate, specific advice on {t}, and says when it applies." for t in TOPICS.split()
]
WORDS = "the ankle should rest and you can use ice for a day if it hurts to walk see doctor soon"


def response(seed: int) -> str:
    """Return a response of 1,000 tokens. Each seed gives another, so that no cache helps."""
    return " ".join(random.Random(seed).choices(WORDS.split(), k=1000))


def run_padded_batch(model: Any, tokenizer: Any, text: str) -> None:
    """Judge all criteria as plain transformers code would, with no shared prefix."""
    template = built_in_template("criterion", None, ["no", "yes"])
    prompts = (template.format(question=QUESTION, response=text, criterion=each) for each in CRITERIA)
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    batch = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    with torch.inference_mode():
        model(**batch, logits_to_keep=1, use_cache=False)


def median_cpu_seconds(work: Callable[[str], object], seeds: range) -> float:
    times = []
    for seed in seeds:
        start = time.process_time()
        work(response(seed))
        times.append(time.process_time() - start)
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # Otherwise threads that spin while they wait would count as CPU time.

    with Rubric(Judge(arguments.model, dtype="fp32", device="cpu", min_label_probability=0)) as reward:

        def score(text: str, count: int) -> None:
            (result,) = reward.score([Sample(QUESTION, text, info={"rubrics": CRITERIA[:count]})])
            assert result.status == "ok"

        score("Rest.", 2)
        one = median_cpu_seconds(lambda text: score(text, 1), range(arguments.repeats))
        twelve = median_cpu_seconds(lambda text: score(text, 12), range(100, 100 + arguments.repeats))
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model, padding_side="left")
    batch = median_cpu_seconds(lambda text: run_padded_batch(model, tokenizer, text), range(1))
    print(f"CPU seconds: one criterion {one:.2f}, 12 criteria {twelve:.2f}, a padded batch {batch:.2f}")
    print(f"12 criteria cost {twelve / one:.2f}x one, and are {batch / twelve:.1f}x as fast as the batch")


if __name__ == "__main__":
    main()
