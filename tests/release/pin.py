"""Pin a release. In a checkout of it:

    mkdir tests/release/NEW && cp -r tests/release/PREVIOUS/inputs tests/release/NEW
    python -m tests.release.pin tests/release/NEW

Before the second command, add the release's new types and keys to inputs/every*.
"""

import inspect
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import yaml

import rl_rewards
from tests.release import manual, observe


def keys_by_type(spec, found):
    if isinstance(spec, dict):
        keys = {str(key).lower(): value for key, value in spec.items()}
        found.setdefault(str(keys.get("type")).lower(), set()).update(keys)
    for item in spec.values() if isinstance(spec, dict) else spec if isinstance(spec, list) else ():
        keys_by_type(item, found)
    return found


def unused_settings(inputs):
    specs = [yaml.safe_load(path.read_text()) for path in inputs.glob("every*.yaml")]
    specs.append(observe.read_rows(inputs / "every.json"))
    used = keys_by_type(specs, {})
    types = {
        "RayPool": "ray_pool",
        "RemoteReward": "remote",
        "RewardModel": "model",
        "ToolCalls": "tool_calls",
    }
    return [
        f"{name}.{key}"
        for name in rl_rewards.__all__
        if inspect.isclass(kind := getattr(rl_rewards, name)) and rl_rewards.Reward in kind.__mro__[1:]
        for key in inspect.signature(kind).parameters
        if key not in used.get(types.get(name, name.lower()), ())
    ]


def write(release):
    shutil.copytree(Path(rl_rewards.__file__).parents[1] / "configs", release / "configs")
    stored, expected = release / "stored", release / "expected"
    observe.write_log(release, stored)
    log = stored / "rewards.rank1.jsonl"
    log.write_bytes(log.read_bytes()[:-100])  # as a crash leaves it
    for name in observe.SCORE_FILES:
        observe.write_scores(release, stored / name)
    for name, produce in observe.RESULTS.items():
        (stored / name).write_text(json.dumps(json.loads(produce(release))) + "\n")
    expected.mkdir()
    for name, observer in observe.OBSERVERS.items():
        (expected / f"{name}.json").write_text(line_an_entry(observer(release)))


def write_manual(folder):
    folder.mkdir()
    (folder / "signatures.txt").write_text("\n".join(manual.signatures()) + "\n")
    for page in manual.pages():
        name = "_".join(page.relative_to(manual.ROOT).with_suffix("").parts).removeprefix("docs_")
        with tempfile.TemporaryDirectory() as scratch:
            os.chdir(scratch)
            manual.write_program(page, folder / f"{name.lower().replace('-', '_')}.py")
            os.chdir(folder)


def line_an_entry(data):
    if isinstance(data, list):
        return "[\n" + ",\n".join(map(json.dumps, data)) + "\n]\n"
    return "{\n" + ",\n".join(json.dumps({key: value})[1:-1] for key, value in data.items()) + "\n}\n"


def main(folder):
    if (folder / "stored").exists():
        sys.exit(f"{folder} is already pinned. A later version must not write it again.")
    if unused := unused_settings(folder / "inputs"):
        sys.exit(f"Add these to a file named inputs/every*: {', '.join(unused)}")
    with tempfile.TemporaryDirectory() as scratch:
        release = Path(scratch).resolve()
        shutil.copytree(folder / "inputs", release / "inputs")
        write(release)
        for name in ("configs", "stored", "expected"):
            shutil.copytree(release / name, folder / name)
    write_manual(folder / "manual")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
