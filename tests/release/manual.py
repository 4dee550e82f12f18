"""What a release's manual shows: each page's examples as one program, and the signatures in its text."""

import ast
import inspect
import re
import subprocess
import sys
from pathlib import Path

import rl_rewards
from rl_rewards import trainers
from tests.support.commands import run
from tests.support.docs import ROOT, examples

PUBLIC = {name: getattr(module, name) for module in (rl_rewards, trainers) for name in module.__all__}
HEADER = '"""The examples of {page}."""\n\nfrom tests.release.manual import check_calls, save_config, shell\n'


# The programs call these three.


def save_config(text):
    Path("reward.yaml").write_text(text)
    assert isinstance(rl_rewards.load("reward.yaml"), rl_rewards.Reward)


def shell(command, status):
    result = _run_in_shell(command)
    assert result.returncode == status, f"{command}\n{result.stderr}"


def check_calls(source):
    """For an example that needs a model or a trainer: its names from this package take its arguments."""
    names = {}
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.ImportFrom(module) if module.startswith("rl_rewards"):
                exec(ast.unparse(node), names)
            case ast.Call(ast.Name(name), arguments, keywords) if name in names:
                inspect.signature(names[name]).bind(*arguments, **{item.arg: None for item in keywords})


def _run_in_shell(command):
    return run("bash", "-c", command.replace("rl-rewards ", "python -m rl_rewards "))


def signature_faults(shown):
    """How a signature from the manual, such as "Sum(parts, weights=None)", differs from today's."""
    call = ast.parse(shown, mode="eval").body
    parameters = inspect.signature(PUBLIC[call.func.id]).parameters
    names = [argument.id for argument in call.args] + [keyword.arg for keyword in call.keywords]
    if list(parameters)[: len(names)] != names:
        yield f"{shown} now starts with {', '.join(list(parameters)[: len(names)])}"
        return
    for keyword in call.keywords:
        default, was = parameters[keyword.arg].default, ast.literal_eval(keyword.value)
        if default != was and not (was == {} and repr(default) == "<factory>"):
            yield f"{shown}: the default of {keyword.arg} is now {default!r}"
    for name in list(parameters)[len(names) :]:
        if parameters[name].default is inspect.Parameter.empty:
            yield f"{shown}: {name} is new and required"


# `pin.py` calls the rest.


def pages():
    return [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def signatures():
    """The inline calls that show a public name's parameters, rather than values for them."""
    found = set()
    for page in pages():
        for shown, name in re.findall(r"`((\w+)\(\w[^`]*\))`", page.read_text()):
            call = ast.parse(shown, mode="eval").body if name in PUBLIC and "..." not in shown else None
            is_signature = call and all(isinstance(argument, ast.Name) for argument in call.args)
            if is_signature and not any(signature_faults(shown)):
                found.add(shown)
    return sorted(found)


def write_program(page, path):
    """Run the page's examples in the working folder, to note each command's exit status."""
    steps, names = [], {"__name__": "example"}
    for example in examples(page.relative_to(ROOT)):
        if example.tested_in:
            steps.append(f"check_calls(r'''\n{example.code}''')\n")
        elif example.language == "python":
            steps.append(example.code)
            exec(example.code, names)
        elif example.language == "yaml":
            steps.append(f"save_config(r'''\n{example.code}''')\n")
            save_config(example.code)
        elif example.language == "console":
            commands = re.findall(r"^\$ (.*)", example.code, re.MULTILINE)
            if "./train.sh" in commands:
                break  # The rest needs a trained model.
            steps += [f"shell({line!r}, status={_run_in_shell(line).returncode})\n" for line in commands]
    if steps:
        path.write_text("\n".join([HEADER.format(page=page.relative_to(ROOT)), *steps]))
        for tidy in (["check", "--select=F401", "--fix"], ["format"]):
            subprocess.run([sys.executable, "-m", "ruff", *tidy, "--quiet", path], check=True)
