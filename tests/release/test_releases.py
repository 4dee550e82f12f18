"""What users wrote or stored with a release still works. Each folder here is one release; see pin.py."""

import json
import math
import shutil
from pathlib import Path

import pytest

from tests.release import manual, observe

HERE = Path(__file__).parent
RELEASES = sorted(path.parent for path in HERE.glob("*/inputs"))
FREE = {"reason", "reasons", "input_reason", "error", "time"}  # wording and clocks: only the type is kept
# These changed on purpose, and CHANGELOG.md has the step for each.
IN_CHANGELOG = {
    "/as_reward/needs_reference: False became None",
    "/groups/flat/low: 0.03622410822563066 became 0.030667447952194893",
    "/groups/flat/high: 0.6244653729700052 became 0.6639210762800505",
}


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request, tmp_path):
    return shutil.copytree(request.param, tmp_path.resolve() / "release")


def label(path):
    return f"{path.parents[1].name}-{path.stem}"


def stored_results():
    return [path for name in observe.RESULTS for path in sorted(HERE.glob(f"*/stored/{name}"))]


def json_type(value):
    return "number" if type(value) in (int, float) else type(value).__name__


def breaks(old, new, path=""):
    """Where `new` is not `old` with keys added."""
    if json_type(old) != json_type(new):
        yield f"{path}: {old!r} became {new!r}"
    elif isinstance(old, dict):
        for key in old:
            if key not in new:
                yield f"{path}/{key} is gone"
            elif key not in FREE or isinstance(old[key], dict) or json_type(old[key]) != json_type(new[key]):
                yield from breaks(old[key], new[key], f"{path}/{key}")
        if path.endswith("/parameters"):
            added = (key for key in new if key not in old and new[key].get("required"))
            yield from (f"{path}/{key} is new and required" for key in added)
    elif isinstance(old, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from breaks(*pair, f"{path}/{index}")
    elif path.endswith("/required") and not new:
        return
    elif not (math.isclose(old, new, abs_tol=1e-12) if json_type(old) == "number" else old == new):
        yield f"{path}: {old!r} became {new!r}"


def assert_kept(old, new):
    found = [difference for difference in breaks(old, new) if difference not in IN_CHANGELOG]
    assert not found, "\n".join(found)


def key_types(value, path=""):
    """Each key path with its type. Null means not measured, and parts go by the user's names."""
    found = set() if value is None else {(path, json_type(value))}
    if isinstance(value, list):
        found = found.union(*(key_types(item, f"{path}[]") for item in value))
    elif isinstance(value, dict) and not path.endswith("/parts"):
        found |= {(f"{path}/{key}", "key") for key in value}
        found = found.union(*(key_types(item, f"{path}/{key}") for key, item in value.items()))
    return found


def test_the_releases_are_pinned():
    assert {"3143136", "45f76ab"} <= {folder.name for folder in RELEASES}


@pytest.mark.parametrize("name", observe.OBSERVERS)
def test_behaviour_is_kept(release, name):
    pinned = release / f"expected/{name}.json"
    assert_kept(json.loads(pinned.read_text()), observe.OBSERVERS[name](release))


def test_a_new_log_says_the_same(release, tmp_path):
    observe.write_log(release, tmp_path / "new")
    for name, cut in (("rewards.jsonl", 0), ("rewards.rank1.jsonl", 1)):
        old, new = (observe.read_rows(folder / name) for folder in (release / "stored", tmp_path / "new"))
        assert_kept(old, new[: len(new) - cut])
        assert new[0]["time"] == pytest.approx((tmp_path / "new" / name).stat().st_mtime, abs=600)


@pytest.mark.parametrize("name", observe.SCORE_FILES)
def test_a_new_score_file_says_the_same(release, tmp_path, name):
    observe.write_scores(release, tmp_path / name)
    assert_kept(observe.read_rows(release / "stored" / name), observe.read_rows(tmp_path / name))


@pytest.mark.parametrize("killed", [True, False], ids=["killed", "finished"])
@pytest.mark.parametrize("name", observe.SCORE_FILES)
def test_a_score_file_resumes(release, name, killed):
    file = release / "stored" / name
    # A score that the reward never gives tells a row that was kept from one that was scored again.
    marked = file.read_bytes().replace(b"1.0", b"7.0", 1)
    assert b"7.0" in marked.splitlines()[0]
    file.write_bytes(marked)
    whole = observe.read_rows(file)
    if killed:
        file.write_bytes(marked[:-20])
    observe.write_scores(release, file, "--resume")
    assert_kept(whole, observe.read_rows(file))


@pytest.mark.parametrize("stored", stored_results(), ids=label)
def test_a_new_result_has_the_same_keys(stored, tmp_path):
    release = shutil.copytree(stored.parents[1], tmp_path.resolve() / "release")
    old, new = observe.read_rows(stored), json.loads(observe.RESULTS[stored.name](release))
    (version,) = [key for key in old if key.endswith("_version")]
    assert new[version] == old[version]
    assert sorted(key_types(old) - key_types(new)) == []
    assert {path for path, _ in key_types(new) - key_types(old)}.isdisjoint(dict(key_types(old)))
    for key, name in (("cheats", "name"), ("findings", "check"), ("checks", "name")):
        assert {item[name] for item in old.get(key, ())} <= {item[name] for item in new.get(key, ())}


@pytest.mark.parametrize("program", sorted(HERE.glob("*/manual/*.py")), ids=label)
def test_the_manuals_examples_still_run(program, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile(program.read_text(), program, "exec"), {"__name__": "example"})


@pytest.mark.parametrize("listing", sorted(HERE.glob("*/manual/signatures.txt")), ids=label)
def test_the_manuals_signatures_are_kept(listing):
    shown = listing.read_text().splitlines()
    assert shown
    assert [fault for line in shown for fault in manual.signature_faults(line)] == []


@pytest.mark.parametrize(
    ("now", "compatible"),
    [
        (lambda a, b=1: None, True),
        (lambda a=0, b=1, c=2: None, True),
        (lambda x, b=1: None, False),
        (lambda a, b=5: None, False),
        (lambda a, d=3, b=1: None, False),
        (lambda a, b: None, False),
        (lambda a, b=1, *, d: None, False),
    ],
)
def test_which_signatures_count_as_kept(now, compatible, monkeypatch):
    monkeypatch.setitem(manual.PUBLIC, "Example", now)
    assert (not any(manual.signature_faults("Example(a, b=1)"))) is compatible
