"""Measures what a group of replies about one picture costs a local judge, beside what one reply costs.

    python -m benchmarks.judge_images --engine transformers --dtype bfloat16

The figures are CPU seconds, of this process and the engine's. Every call has a picture of its own, so no
call gains from an earlier one. `--plain` also runs a plain forward pass, and compares its score and its cost.
"""

import argparse
from collections.abc import Callable
from typing import TypeVar

import psutil
from PIL import Image

from rl_rewards import Judge, Sample

T = TypeVar("T")

TEMPLATE = "{question}\nProposed answer: {response}\nIs the proposed answer right? Answer yes or no."
QUESTION = "What colour is the picture?"
COLOURS = ["red", "blue", "green", "yellow", "black", "white", "purple", "orange"]
DETAIL = "I looked at the whole picture, from its corners to its middle, and it has one colour throughout. "


def reply(number: int) -> str:
    """Return a reply of about 70 tokens. Replies differ from their first word on, so they share nothing."""
    return f"{COLOURS[number % len(COLOURS)].title()}, reply {number}. {DETAIL * 3}".strip()


def group(picture: Image.Image, size: int) -> list[Sample]:
    return [Sample(QUESTION, reply(number), info={"image": picture.copy()}) for number in range(size)]


def timed(work: Callable[[], T]) -> tuple[T, float]:
    def cpu_seconds() -> float:
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        return sum(times.user + times.system for times in map(psutil.Process.cpu_times, processes))

    before = cpu_seconds()
    result = work()
    return result, cpu_seconds() - before


def plain_forward(name: str, dtype: str, sample: Sample) -> tuple[float, float]:
    """Return the score that transformers gives one reply by itself, and the CPU seconds that it takes."""
    import torch
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(name)
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=dtype)
    text = TEMPLATE.format(question=sample.question, response=sample.text)
    content = [{"type": "image", "image": sample.images[0]}, {"type": "text", "text": text}]

    def probabilities() -> torch.Tensor:
        chat = [{"role": "user", "content": content}]
        inputs = processor.apply_chat_template(
            chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        with torch.inference_mode():
            return model(**inputs, logits_to_keep=1).logits[0, -1].float().softmax(-1)

    chances, seconds = timed(probabilities)
    words = [processor.decode([token]).strip().lower() for token in range(len(processor.tokenizer))]
    yes, no = (chances[[i for i, word in enumerate(words) if word == label]].sum() for label in ("yes", "no"))
    return (yes / (yes + no)).item(), seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--engine", choices=["transformers", "vllm"], default="transformers")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--replies", type=int, default=8)
    parser.add_argument("--plain", action="store_true")
    arguments = parser.parse_args()

    settings = {"engine": arguments.engine, "dtype": arguments.dtype, "device": "cpu", "max_length": 2048}
    one = group(Image.new("RGB", (512, 512), (255, 0, 0)), 1)
    many = group(Image.new("RGB", (512, 512), (254, 0, 0)), arguments.replies)
    with Judge(arguments.model, template=TEMPLATE, min_label_probability=0, **settings) as judge:
        judge.score(group(Image.new("RGB", (512, 64), "blue"), 1))  # This warms up on a picture of few tiles.
        tokens_before = judge.traits.counters["prompt_tokens"]
        (score,), one_seconds = timed(lambda: judge.score(one))
        tokens = judge.traits.counters["prompt_tokens"] - tokens_before
        _, many_seconds = timed(lambda: judge.score(many))

    print(f"{arguments.engine}, {arguments.dtype}, {tokens:,} tokens a prompt")
    print(f"1 reply: {one_seconds:.1f} s, and a score of {score.value:.6f}")
    print(
        f"{arguments.replies} replies: {many_seconds:.1f} s, {many_seconds / one_seconds:.2f} times as much"
    )
    if arguments.plain:
        value, seconds = plain_forward(arguments.model, arguments.dtype, one[0])
        print(f"A plain forward pass on 1 reply: {seconds:.1f} s, and a score of {value:.6f}")


if __name__ == "__main__":
    main()
