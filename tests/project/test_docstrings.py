"""The examples that an editor shows for the public names run, each with only what it imports."""

import doctest

import pytest

import rl_rewards
import rl_rewards.trainers

PUBLIC = {
    name: getattr(package, name) for package in (rl_rewards, rl_rewards.trainers) for name in package.__all__
}


@pytest.mark.parametrize("name", PUBLIC)
def test_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for docstring in doctest.DocTestFinder().find(PUBLIC[name], name, globs={}):
        for line in docstring.examples:
            compile(line.source, name, "exec")  # also those skipped for lack of a model or a server
        assert runner.run(docstring).failed == 0


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_has_an_example(name):
    assert doctest.DocTestParser().get_examples(PUBLIC[name].__doc__ or "")
