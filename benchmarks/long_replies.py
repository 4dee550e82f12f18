"""Memory and CPU time on long and looping replies, beside the plain way: python -m benchmarks.long_replies"""

import json
import multiprocessing
import os
import random
import resource
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import regex

from rl_rewards import Format, Length, Log, Sample, as_reward
from rl_rewards.chat.tokenizers import load_tokenizer

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHARACTERS, TOKENS = 30_000, 8_000
PATTERN = "<think>.*?</think>.*?<answer>.*?</answer>"
LOOP = "<think></think><answer>"

Job = Callable[[], object]


def replies(count: int) -> list[Sample]:
    rng = random.Random(0)
    words = ["so", "the", "value", "of", "x", "is", "17", "+", "wait,", "\\frac{1}{2}", "check", "again."]
    text = " ".join(rng.choices(words, k=CHARACTERS))
    info = {"completion_ids": [rng.randrange(150_000) for _ in range(TOKENS)]}
    return [Sample("p", text[n : n + CHARACTERS], info=info) for n in range(count)]


def looping(count: int, characters: int) -> list[Sample]:
    return [Sample("p", LOOP * (characters // len(LOOP))) for _ in range(count)]


def format_pattern(count: int, characters: int) -> Job:
    batch, reward = looping(count, characters), Format(PATTERN)
    reward.start()
    return lambda: reward.score(batch)


def backtracking(count: int, characters: int) -> Job:
    def search(sample: Sample) -> None:
        with suppress(TimeoutError):
            regex.search(PATTERN, sample.completion, regex.DOTALL, timeout=1)

    batch = looping(count, characters)
    return lambda: list(map(search, batch))


def length(count: int) -> Job:
    batch, reward = replies(count), Length(TOKENS, tokenizer=TOKENIZER)
    reward.start()
    return lambda: reward.score(batch)


def one_tokenizer_call(count: int) -> Job:
    texts, tokenizer = [sample.completion for sample in replies(count)], load_tokenizer(TOKENIZER)
    return lambda: tokenizer(texts, add_special_tokens=False, verbose=False)


def log(count: int, completion_ids: bool) -> Job:
    batch, reward = replies(count), Log(as_reward(bool), "log.jsonl", completion_ids=completion_ids)
    return lambda: reward.score(batch)


def one_write(count: int) -> Job:
    batch = replies(count)
    return lambda: Path("log.jsonl").write_bytes(b"\n".join([json.dumps(vars(s)).encode() for s in batch]))


CASES = {
    "Format, 8 looping replies": (format_pattern, 8, CHARACTERS),
    "Format, 8 that are 100 times as long": (format_pattern, 8, 100 * CHARACTERS),
    "  backtracking for at most 1 s each, 8": (backtracking, 8, CHARACTERS),
    "Length, 128 replies": (length, 128),
    "Length, 512": (length, 512),
    "  one tokenizer call, 512": (one_tokenizer_call, 512),
    "Log, 8,192 replies": (log, 8192, True),
    "Log, 8,192 with completion_ids=False": (log, 8192, False),
    "  json.dumps and one write, 8,192": (one_write, 8192),
}


def measure(name: str) -> None:
    prepare, *arguments = CASES[name]
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        job = prepare(*arguments)
        before, started = peak_megabytes(), time.process_time()
        job()
        more, seconds = peak_megabytes() - before, time.process_time() - started
        written = sum(path.stat().st_size for path in Path().iterdir()) / 2**20
    print(f"{name:42} {more:6,.0f} MB more {seconds:7.3f} CPU-s {written:5,.0f} MB written", flush=True)


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    for name in CASES:  # each in a new process, since a peak never comes down
        process = multiprocessing.get_context("spawn").Process(target=measure, args=(name,))
        process.start()
        process.join()


if __name__ == "__main__":
    main()
