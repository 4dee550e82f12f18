"""Our version ranges beside the trainers' own, and the models on verl's transformers."""

import os
import sys
from importlib.metadata import requires
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support.commands import run
from tests.support.docs import ROOT

USUAL_EXTRAS = ["models", "ray", "parquet", "report"]


def pins_of(trainer, extra):
    """As constraints: they bind what we need, without the packages that only build beside a GPU."""
    wanted = map(Requirement, requires(trainer))
    applying = (pin for pin in wanted if not pin.marker or pin.marker.evaluate({"extra": extra}))
    return [f"{pin.name}{pin.specifier}" for pin in applying if pin.specifier]


@pytest.mark.parametrize(
    ("trainer", "theirs", "ours", "resolved"),
    [
        ("verl", "vllm", USUAL_EXTRAS, ["transformers==5.9.0", "torch==2.11.0"]),
        ("verl", "sglang", USUAL_EXTRAS, ["transformers==5.9.0", "torch==2.11.0"]),
        ("openrlhf", "vllm", [*USUAL_EXTRAS, "vllm", "deepspeed"], ["transformers==5.15.0", "vllm==0.29.0"]),
    ],
)
def test_our_ranges_resolve_beside_the_trainers_pins(tmp_path, trainer, theirs, ours, resolved):
    (tmp_path / "pins.txt").write_text("\n".join(pins_of(trainer, theirs)))
    command = ["uv", "pip", "compile", ROOT / "pyproject.toml", "--constraint", tmp_path / "pins.txt"]
    # The cut-off date keeps a later release of any package from changing the result.
    command += ["--exclude-newer=2026-12-31", "--system-certs"]
    result = run(*command, *(f"--extra={extra}" for extra in ours), check=True)
    assert set(resolved) <= set(result.stdout.split())


def run_tests_on(package, version, folder, tests):
    """Run tests with another version of a package, which lies in a folder of this environment."""
    path = os.pathsep.join(map(str, [Path(sys.prefix, folder), ROOT]))
    script = (
        f"import sys, pytest, {package} as p; assert p.__version__ == {version!r}; sys.exit(pytest.main())"
    )
    run(sys.executable, "-c", script, *tests, cwd=ROOT, env={"PYTHONPATH": path}, check=True)


def test_the_models_on_verls_transformers():
    tests = [
        "families/test_families.py::test_each_family_is_detected_and_scores_as_its_authors_do",
        "engines/transformers/test_sharing.py::test_each_prefix_is_computed_once_and_exactly",
        "test_loading.py::test_a_judge_with_a_vision_tower",
    ]
    run_tests_on("transformers", "5.9.0", "transformers-5.9", [f"tests/models/{name}" for name in tests])


def test_whole_steps_on_the_oldest_trl_that_we_admit():
    tests = [
        "test_trl.py::test_a_trainer_gets_the_right_rewards",
        "test_trl.py::test_a_failure_stops_the_trainer",
        "test_trl.py::test_a_masked_sample_gets_advantage_zero",
        "test_trl_facts.py::test_evaluation_has_its_own_size_of_group_and_no_two_calls_share_one",
        "test_trl_facts.py::test_a_cut_off_reply_is_known_whatever_the_data_set_says",
    ]
    assert '"trl>=1.6"' in (ROOT / "pyproject.toml").read_text()
    run_tests_on("trl", "1.6.0", "trl-1.6.0", [f"tests/trainers/{name}" for name in tests])
