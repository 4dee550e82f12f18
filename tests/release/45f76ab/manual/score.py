"""The examples of docs/score.md."""

from tests.release.manual import shell

shell("printf 'prompt,completion,answer\\nWhat is 1/2 + 1/4?,It is 0.75.,3/4\\n' > rows.csv", status=0)

shell("rl-rewards score verifier rows.csv", status=0)

shell(
    'echo \'{"prompt": "6 x 7?", "completions": ["It is 41.", "It is 42."], "answer": "42"}\' > sampled.jsonl',
    status=0,
)

shell(
    'echo \'{"prompt": "7 x 8?", "completions": ["It is 54.", "It is 58."], "answer": "56"}\' >> sampled.jsonl',
    status=0,
)

shell("rl-rewards score verifier sampled.jsonl --select pair -o pairs.jsonl", status=0)

shell("cat pairs.jsonl", status=0)

shell("rl-rewards score verifier sampled.jsonl --select best --min-score 1 --min-margin 0", status=0)

shell(
    'echo \'["Hi", ["<think>Greet.</think> Hello"], "Hey", "Go away"]\' | rl-rewards score format --format rrhf',
    status=0,
)
