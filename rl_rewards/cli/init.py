"""`rl-rewards init`: copy a starter out of the package."""

import os
import sqlite3
import tempfile
from contextlib import ExitStack, closing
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
    environment: str = ""  # An agent's environment, as module:class. Only TRL runs one.
    reads_columns: bool = False  # Its reward needs more of a row than the reference.
    can_audit: bool = True  # The audit writes replies, and cannot act in an environment.


class StarterTrainer(str, Enum):
    trl = "trl"
    openrlhf = "openrlhf"


TRAINER_NEEDS = {
    StarterTrainer.trl: "the 'trl' extra, rl-rewards[trl]",
    StarterTrainer.openrlhf: "a GPU and OpenRLHF, openrlhf[vllm]",
}

# Each starter and each trainer has a folder of the same name in `STARTERS_FOLDER`. Agents share `trl-agent`.
STARTERS = {
    "math": Starter("The right final answer, however it is written", reply_tokens=16),
    "code": Starter("A program that passes its tests", "Linux, with libseccomp"),
    "instructions": Starter("A reply that meets the prompt's constraints"),
    "tools": Starter("The expected tool calls"),
    "sql": Starter("A query that returns the right rows", reply_tokens=24, reads_columns=True),
    "agent": Starter(
        "The state in which an agent leaves its environment",
        reply_tokens=96,
        environment="thermostat:Thermostat",
        can_audit=False,
    ),
    "search": Starter(
        "The short answer that an agent finds with a search tool",
        reply_tokens=96,
        environment="library:Library",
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
        typer.Argument(
            metavar="NAME", help=f"One of {', '.join(STARTERS)}. Without a name, the starters are listed."
        ),
    ] = None,
    output: Annotated[
        Path,
        typer.Option("--output", "-o", metavar="DIR", help="The folder to write in. It is made if need be."),
    ] = Path(),
    trainer: Annotated[
        StarterTrainer,
        typer.Option(case_sensitive=False, help="The trainer that train.sh starts: trl or openrlhf."),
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
    if starter.environment and trainer is not StarterTrainer.trl:
        raise UsageError(
            f"the starter '{name}' has an environment, which only TRL runs. Leave out --trainer."
        )
    files = _files_of(name, trainer)
    _write_all_or_none(files, output)

    common.say(f"Wrote {', '.join(files)} in {output.resolve()}.")
    if starter.needs:
        common.say(f"The reward needs {starter.needs}.")
    common.say(f"train.sh needs {TRAINER_NEEDS[trainer]}.")
    common.say("Next, in that folder:")
    common.say("  rl-rewards check reward.yaml")
    if starter.can_audit:
        common.say("  rl-rewards audit reward.yaml problems.jsonl\n  ./train.sh")
    else:
        common.say("  ./train.sh\n  rl-rewards score reward.yaml runs/first/rewards.jsonl")


def _files_of(name: str, trainer: StarterTrainer) -> dict[str, bytes]:
    """Return the content of each of a starter's files, by its path in the user's folder."""
    starter = STARTERS[name]
    placeholders = {
        b"@REPLY_TOKENS@": str(starter.reply_tokens),
        b"@ENVIRONMENT@": starter.environment,
        b"@SERVE_FLAGS@": "--references $DATA" if starter.reads_columns else "",
    }
    files = {}
    for folder in (name, "trl-agent" if starter.environment else trainer.value):
        # The pattern leaves out hidden files and __pycache__.
        for path in sorted((STARTERS_FOLDER / folder).glob("[!.]*.*")):
            if path.suffix == ".sql":
                files[f"databases/{path.stem}/{path.stem}.sqlite"] = _build_database(path.read_text())
                continue
            content = path.read_bytes()
            for placeholder, value in placeholders.items():
                content = content.replace(placeholder, value.encode())
            files[path.name] = content
    return files


def _build_database(script: str) -> bytes:
    # `Connection.serialize` would need no file, but Python 3.10 lacks it.
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "database.sqlite")
        with closing(sqlite3.connect(path)) as connection:
            connection.executescript(script)
        return path.read_bytes()


def _write_all_or_none(files: dict[str, bytes], folder: Path) -> None:
    for parent in sorted({folder / parent for name in files for parent in Path(name).parents}):
        if os.path.lexists(parent) and not parent.is_dir():
            raise UsageError(f"{parent} is not a folder. Choose another with -o.")
    existing = ", ".join(str(folder / name) for name in files if os.path.lexists(folder / name))
    if existing:
        raise UsageError(f"nothing was written, to keep {existing}. Choose another folder with -o.")
    with ExitStack() as undo:
        for name, content in files.items():
            path = folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(0o777 if path.suffix == ".sh" else 0o666, exist_ok=False)
            undo.callback(path.unlink)
            path.write_bytes(content)
        undo.pop_all()  # Every file was written, so none is removed.
