"""What an editor shows for each public name."""

import doctest

import pytest

import rl_rewards
import rl_rewards.trainers

PUBLIC = {
    name: getattr(module, name) for module in (rl_rewards, rl_rewards.trainers) for name in module.__all__
}


@pytest.mark.parametrize("name", PUBLIC)
def test_its_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(
        PUBLIC[name].__doc__, {"__name__": "example"}, name, None, 0
    )
    assert not doctest.DocTestRunner(verbose=False).run(example).failed
