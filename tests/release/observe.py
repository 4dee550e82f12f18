"""What the package does with a release's inputs. `pin.py` stores it, and the tests compare with that.

Only public names and the command are used, so nothing here depends on where a module lies.
"""

import asyncio
import inspect
import json
import os
import re
import subprocess
import sys
import urllib.error
import urllib.request
import warnings
from collections.abc import Mapping
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from prometheus_client.parser import text_string_to_metric_families

import rl_rewards
from rl_rewards import Reward, Sample, Score, as_reward, trainers

COMMAND = [sys.executable, "-m", "rl_rewards"]
SCORE_FILES = {
    "scores.jsonl": ["inputs/tree.yaml", "inputs/rows.jsonl"],
    "rrhf.json": ["inputs/brief.yaml", "inputs/rrhf.jsonl", "--format", "rrhf"],
}
PROMPT = "<|im_start|>user\n6 x 7?<|im_end|>\n<|im_start|>assistant\n"
QUERIES = [f"{PROMPT}It is 42.<|im_end|>", f"{PROMPT}TIMEOUT<|im_end|>"]


def read_rows(path):
    """A line that was cut short is left out."""
    text = path.read_text(encoding="utf-8")
    return json.loads(text) if path.suffix == ".json" else [json.loads(row) for row in text.split("\n")[:-1]]


def environment():
    # The command must run the package that was imported here, and print no help wrapped.
    package = str(Path(rl_rewards.__file__).parents[1])
    return os.environ | {"PYTHONPATH": package, "COLUMNS": "400", "TERMINAL_WIDTH": "400", "PYTHONUTF8": "1"}


def run(release, *arguments, status=0, stdin=""):
    options = {"cwd": release, "env": environment(), "encoding": "utf-8", "timeout": 120}
    done = subprocess.run([*COMMAND, *map(str, arguments)], input=stdin, capture_output=True, **options)
    assert done.returncode == status, done.stderr
    return done.stdout


def load(config, **variables):
    with mock.patch.dict(os.environ), mock.patch.object(sys, "path", list(sys.path)):
        for name in re.findall(r"\$\{(\w+)", config.read_text()):
            os.environ.pop(name, None)
        os.environ.update(variables)
        return rl_rewards.load(config)


def write_log(release, folder):
    for call in read_rows(release / "inputs/calls.jsonl"):
        state = SimpleNamespace(global_step=call.pop("step"))
        with (
            mock.patch.dict(os.environ, RANK=str(call.pop("rank"))),
            warnings.catch_warnings(),
            load(release / "inputs/logged.yaml", OUT=str(folder)) as reward,
        ):
            warnings.simplefilter("ignore")  # about masking
            reward(**call, trainer_state=state)


def write_scores(release, output, *flags):
    run(release, "score", *SCORE_FILES[output.name], "-o", output, *flags)


def audit(release):
    return run(release, "audit", "inputs/flawed.yaml", "inputs/problems.jsonl", "--json", "-", status=1)


def compare_labelled(release):
    rewards = ["verifier", "inputs/flawed.yaml"]
    return run(release, "compare", *rewards, "inputs/problems.jsonl", "--json", "-", status=1)


def compare_log(release):
    return run(release, "compare", "verifier", "stored/rewards.jsonl", "--json", "-")


def check(release):
    return run(release, "check", "inputs/checked.yaml", "--json", "-")


# The results that the commands write with --json. Each is stored under its name.
RESULTS = {
    "audit.json": audit,
    "compare.json": compare_labelled,
    "compare_log.json": compare_log,
    "check.json": check,
}


def plain(value, release):
    """A setting as JSON. A mapping becomes pairs, so that it cannot gain an entry unnoticed."""
    if isinstance(value, Reward):
        kind = type(value)
        public = kind.__name__ if kind.__name__ in rl_rewards.__all__ else None
        keys = inspect.signature(kind).parameters
        values = {key: plain(getattr(value, key), release) for key in keys if key != "function"}
        return {"class": public, "__name__": value.__name__, **values}
    if isinstance(value, Mapping):
        return [[key, plain(item, release)] for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [plain(item, release) for item in value]
    if isinstance(value, Path):
        return str(value.relative_to(release) if value.is_absolute() else value)
    if callable(value):
        return "a function"
    return json.loads(json.dumps(value))  # a size in bytes is a subclass of int


def settings(release):
    configs = [*release.glob("configs/**/*.yaml"), *release.glob("inputs/every*")]
    found = {str(path.relative_to(release)): plain(load(path), release) for path in sorted(configs)}
    return found | {"as_reward": plain(as_reward(len), release)}


def help_rows(release, *command):
    """The rows of each panel of --help, each with whether it is starred as required."""
    text = re.sub(r"\x1b\[[\d;]*m", "", run(release, *command, "--help"))
    return {
        title: [(bool(star), row) for star, row in re.findall(r"^│ (\*?) *(\S.*?) *│$", body, re.MULTILINE)]
        for title, body in re.findall(r"╭─ (\w+)(.*?)╰", text, re.DOTALL)
    }


def cli(release):
    found = {}
    for _, line in help_rows(release)["Commands"]:
        command, taken = line.split()[0], {}
        for title, rows in help_rows(release, command).items():
            for position, (required, row) in enumerate(rows):
                facts = {"required": required, **dict(re.findall(r"\[(default|env var): (.*?)\]", row))}
                if choices := re.search(r"[<\[](\w+(?:\|\w+)+)[>\]]", row):
                    facts["choices"] = dict.fromkeys(choices[1].split("|"), True)
                names = [f"argument {position}"]
                if title != "Arguments":
                    names = re.match(r"(-[\w-]+[ ,]+)+", row)[0].replace(",", " ").split()
                taken |= dict.fromkeys(names, facts)
        found[command] = {"parameters": taken}
    return found


@contextmanager
def serving(release, *arguments):
    command = [*COMMAND, "serve", *arguments, "--host", "127.0.0.1", "--port", "0"]
    with subprocess.Popen(command, cwd=release, env=environment(), stderr=subprocess.PIPE, text=True) as job:
        try:
            said = ""
            while not (url := re.search(r"http://127\.0\.0\.1:\d+", said)):
                line = job.stderr.readline()
                assert line, said
                said += line
            yield url[0]
        finally:
            job.kill()


def server(release):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(route, body=None, token="pinned"):
        data = None if body is None else json.dumps(body).encode()
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        try:
            reply = opener.open(urllib.request.Request(url + route, data, headers), timeout=60)
        except urllib.error.HTTPError as error:
            reply = error
        with reply:
            text = reply.read().decode()
        return text if route == "/metrics" else {"code": reply.status, "body": json.loads(text)}

    rollouts = {"query": QUERIES, "prompts": [PROMPT] * 2, "labels": ["42"] * 2}
    sample = {"prompt": "6 x 7?", "reference": "42", "group": "a", "info": {"task": "math"}}
    samples = [sample | {"completion": text} for text in ("It is 42.", "CRASH")]
    with serving(release, "inputs/tree.yaml", "--token", "pinned") as url:
        # A POST goes first, since it waits for the reward to load.
        found = {
            "POST /get_reward": ask("/get_reward", rollouts),
            "POST /get_reward, token in the URL": ask("/get_reward?token=pinned", rollouts, token=None),
            "POST /get_reward, one query": ask("/get_reward", {"query": QUERIES[0], "labels": "42"}),
            "POST /get_reward, masked": ask("/get_reward", {"query": f"{PROMPT}CRASH", "labels": "42"}),
            "POST /v1/rewards": ask("/v1/rewards", {"samples": samples}),
            "POST /v1/rewards, wrong shape": ask("/v1/rewards", {"samples": 1}),
            "POST /v1/rewards, no token": ask("/v1/rewards", {"samples": samples}, token=None),
            "GET /health": ask("/health", token=None),
        }
        families = list(text_string_to_metric_families(ask("/metrics")))
    found["GET /metrics"] = {
        sample.name: {"type": family.type, "labels": dict.fromkeys(sorted(sample.labels), True)}
        for family in families
        for sample in family.samples
        if sample.name.startswith("rl_rewards_") and not sample.name.endswith("_created")
    }
    return found


def adapters(release):
    metrics, extra = {}, {}
    row = {"data_source": "math", "solution_str": "It is 42.", "ground_truth": "42", "extra_info": {}}
    with load(release / "inputs/tree.yaml") as reward:
        values = reward(
            prompts=["6 x 7?"] * 3,
            completions=["It is 42.", "\\boxed{42}", "TIMEOUT"],
            completion_ids=[[1], [2], [3]],
            answer=["42"] * 3,
            log_metric=metrics.__setitem__,
            log_extra=extra.__setitem__,
        )
        reward.close()
        reward.prefill = ""  # CHANGELOG.md asks this of verl's users.
        verl, verl_async = (trainers.verl_compute_score(reward, asynchronous=on) for on in (False, True))
        openrlhf = trainers.openrlhf_reward_func(reward)
        (score,) = reward.score([Sample("6 x 7?", "It is 42.", "42")])
        return {
            "trl": values,
            "trl log_metric": {k: None if k.endswith("/seconds") else v for k, v in metrics.items()},
            "trl log_extra": dict.fromkeys(extra),
            "verl": verl(**row),
            "verl, by position": verl(*row.values()),
            "verl, asynchronous": asyncio.run(verl_async(**row)),
            "openrlhf": openrlhf(QUERIES, [PROMPT] * 2, ["42"] * 2),
            "Score.to_dict": Score.from_dict(score.to_dict()).to_dict(),
        }


def log_report(release):
    """The page's figures. It has no JSON form, so they are read from its text."""
    run(release, "report", "stored/rewards.jsonl", "--html", "report.html")
    text = " ".join(re.sub(r"<[^>]*>", " ", (release / "report.html").read_text(encoding="utf-8")).split())
    number = r"([-+]?\d+(?:\.\d+)?)%?"
    patterns = {
        **{unit: rf"{number} {unit}" for unit in ("samples", "rank", "file", "line", "masked", "fallback")},
        **{trend: rf"{trend} {number} → {number}" for trend in ("Reward", "Flat groups", "Length")},
        **{part: rf"Part: {part} \D*?{number}" for part in re.findall(r"Part: (\S+)", text)},
        "steps": rf"steps {number} to {number}",
        "mean": rf"mean reward {number}",
        "groups": rf"{number} of all {number} group",
        "length against reward": rf"r = {number}",
        "failures": rf"Failures {number}",
    }
    found = {name: re.search(pattern, text) for name, pattern in patterns.items()}
    return {name: match and [float(figure) for figure in match.groups()] for name, match in found.items()}


def log_scored(release):
    rows = run(release, "score", "inputs/tree.yaml", "stored/rewards.rank1.jsonl")
    return [json.loads(row) for row in rows.splitlines()]


def log_audited(release):
    both = "".join(path.read_text(encoding="utf-8") for path in sorted(release.glob("stored/rewards*")))
    result = json.loads(run(release, "audit", "verifier", "-", "--json", "-", stdin=both))
    return {key: result[key] for key in ("rows", "prompts", "groups")}


# Each is stored as expected/NAME.json.
OBSERVERS = {f.__name__: f for f in (settings, cli, server, adapters, log_report, log_scored, log_audited)}
