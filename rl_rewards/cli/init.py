"""`rl-rewards init`: copy a starter out of the package."""

import os
from contextlib import ExitStack
from enum import Enum
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from rl_rewards.cli import common
from rl_rewards.errors import UsageError, suggest

STARTERS_FOLDER = Path(__file__).parents[1] / "starters"


class Starter(NamedTuple):
    pays_for: str
    needs: str = ""  # This completes the sentence "It needs ...".
    reply_tokens: int = 64  # This just fits an answer to its rows, because each token is slow on a CPU.
    has_environment: bool = False  # Only TRL runs it, with a script of the starter's own.


class StarterTrainer(str, Enum):
    trl = "trl"
    openrlhf = "openrlhf"


# Each starter and each trainer has a folder of the same name in `STARTERS_FOLDER`.
STARTERS = {
    "math": Starter("The right final answer, however it is written", reply_tokens=16),
    "code": Starter("A program that passes its tests", "Linux, with libseccomp"),
    "instructions": Starter("A reply that meets the prompt's constraints"),
    "tools": Starter("The expected tool calls"),
    "agent": Starter(
        "The state in which an agent leaves its environment", reply_tokens=96, has_environment=True
    ),
    "rubric": Starter(
        "The row's own criteria, as a model judges them",
        "the 'models' extra, and downloads a judge of 15 GB. JUDGE_MODEL names another",
    ),
    "reward-model": Starter(
        "What a reward model prefers",
        "the 'models' extra, and downloads a model of 1.2 GB. REWARD_MODEL names another",
    ),
}


def init(
    name: Annotated[
        str | None,
        typer.Argument(metavar="NAME", help=f"{', '.join(STARTERS)}. Without it, they are listed."),
    ] = None,
    output: Annotated[
        Path,
        typer.Option("--output", "-o", metavar="DIR", help="The folder to write in. It is made if need be."),
    ] = Path(),
    trainer: Annotated[
        StarterTrainer, typer.Option(case_sensitive=False, help="What train.sh trains with.")
    ] = StarterTrainer.trl,
) -> None:
    """Write a starter: a config, a few rows and a training script. It overwrites nothing."""
    if name is None:
        print(f"{'Starter':14}Pays for")
        for listed, starter in STARTERS.items():
            print(f"{listed:14}{starter.pays_for}")
        common.say("Write one with: rl-rewards init NAME -o DIR")
        return

    name = name.lower()
    if name not in STARTERS:
        raise UsageError(f"there is no starter '{name}'. {suggest(name, STARTERS)}")
    starter = STARTERS[name]
    if starter.has_environment and trainer is not StarterTrainer.trl:
        raise UsageError(
            f"the starter '{name}' has an environment, which only TRL runs. Leave out --trainer."
        )
    files = {}
    for folder in [name] if starter.has_environment else [name, trainer.value]:
        for path in sorted(
            (STARTERS_FOLDER / folder).glob("[!.]*.*")
        ):  # This leaves out hidden files and __pycache__.
            files[path.name] = path.read_bytes().replace(b"@REPLY_TOKENS@", b"%d" % starter.reply_tokens)
    _write_all_or_none(files, output)

    common.say(f"Wrote {', '.join(files)} in {output.resolve()}.")
    if starter.needs:
        common.say(f"It needs {starter.needs}.")
    common.say("Next, in that folder:")
    common.say("  rl-rewards check reward.yaml")
    if starter.has_environment:
        common.say("  ./train.sh\n  rl-rewards score reward.yaml runs/first/rewards.jsonl")
    else:
        common.say("  rl-rewards audit reward.yaml problems.jsonl\n  ./train.sh")


def _write_all_or_none(files: dict[str, bytes], folder: Path) -> None:
    if os.path.lexists(folder) and not folder.is_dir():
        raise UsageError(f"{folder} is not a folder. Choose another with -o.")
    existing = ", ".join(str(folder / name) for name in files if os.path.lexists(folder / name))
    if existing:
        raise UsageError(f"nothing was written, to keep {existing}. Choose another folder with -o.")
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as undo:
        for name, content in files.items():
            path = folder / name
            path.touch(0o777 if path.suffix == ".sh" else 0o666, exist_ok=False)
            undo.callback(path.unlink)
            path.write_bytes(content)
        undo.pop_all()  # Every file was written, so none is removed.
