"""The examples of docs/code.md."""

from tests.release.manual import save_config

from rl_rewards import Code, Sample

tests = ["assert add(1, 2) == 3", "assert add(2, 5) == 7"]
replies = ["def add(a, b):\n    return a + b", "def add(a, b):\n    return 3"]

with Code() as reward:
    right, wrong = reward.score([Sample("Write add(a, b).", reply, tests) for reply in replies])

assert (right.value, wrong.value) == (1.0, 0.0)
assert wrong.reason == "test 2 of 2 (assert add(2, 5) == 7): wrong answer"


def adds_up(given, expected, output):
    return sum(map(int, output.split())) == int(given)


with Code(checker=adds_up) as reward:
    tests = [{"input": "5", "output": "2 3"}]
    assert reward(prompts=["Split the number in two."], completions=["print(1, 4)"], tests=[tests]) == [1.0]

save_config(r"""
type: code
url: http://127.0.0.1:8080
""")
