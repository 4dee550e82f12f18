"""Running `compare` in this process, on rewards that the test made."""

import json

from rl_rewards import Reward, as_reward
from tests.support.pages import command, write_rows


def field(position):
    """A reward for completions such as "3 0.5", which hold each reward's score, or "fail" or "skip"."""

    def read(sample):
        word = sample.text.split()[position]
        return None if word == "skip" else float(word)

    return read


def config_for(path, reward):
    """`reward` may be a function of a sample."""
    name = f"compared_{abs(hash(path))}"
    globals()[name] = reward if isinstance(reward, Reward) else as_reward(reward)
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"{{type: python, path: 'tests.support.comparisons:{name}'}}")
    return path


def compare(folder, rows, *options, **rewards):
    """The JSON result, with each reward's entry under its name too, and what was printed."""
    rewards = rewards or {"a": field(0)}
    configs = [config_for(folder / f"{name}.yaml", reward) for name, reward in rewards.items()]
    source = write_rows(folder / "rows.jsonl", rows) if isinstance(rows, list) else rows
    ran = command("compare", *configs, source, "--json", folder / "result.json", *options)
    result = json.loads((folder / "result.json").read_text(), parse_constant=int)  # which refuses NaN
    assert ran.exit_code == any(reward["failures"] for reward in result["rewards"])
    named = {reward["name"]: reward for reward in result["rewards"]}
    return result | named | {"stdout": ran.stdout, "stderr": ran.stderr}


def preferences(*pairs, **columns):
    return [
        {"prompt": f"q{number}", "chosen": chosen, "rejected": rejected, **columns}
        for number, (chosen, rejected) in enumerate(pairs)
    ]
