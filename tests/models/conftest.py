import functools
from contextlib import contextmanager

import pytest
import torch
from huggingface_hub import constants

from rl_rewards.models.engines.transformers import forward_pass
from tests.support import checkpoints, families
from tests.support.colocation import FAKE_PACKAGES, FakeVllm


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Return a function that builds a family's checkpoint once. A test that edits one must build its own."""

    @functools.cache
    def build(family="classifier", *arguments):
        return families.BUILDERS[family](tmp_path_factory.mktemp(family), *arguments)

    return build


@pytest.fixture
def forward_passes(monkeypatch):
    """Return a context manager that lists the input ids of each forward pass inside it.

    Its `before` argument is called with the ids before each pass, and may raise.
    """
    monkeypatch.setattr(forward_pass, "_MAX_THREADS", 1)  # Each batch is then one pass.

    @contextmanager
    def watch(before=lambda ids: None):
        passes = []

        def hook(module, inputs):
            if isinstance(module, torch.nn.Embedding) and module.num_embeddings == checkpoints.VOCABULARY:
                before(inputs[0])
                passes.append(inputs[0])

        with torch.nn.modules.module.register_module_forward_pre_hook(hook):
            yield passes

    return watch


@pytest.fixture(scope="session")
def tiny_classifier(tmp_path_factory):
    return checkpoints.classifier(tmp_path_factory.mktemp("classifier"))


@pytest.fixture(autouse=True)
def conversions(tmp_path, monkeypatch):
    """Give this process and its children a temporary folder for converted checkpoints, and return it."""
    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    return tmp_path / "assets" / "rl-rewards" / "vllm"


@pytest.fixture
def fake_vllm(tmp_path, tiny_classifier, monkeypatch):
    monkeypatch.syspath_prepend(FAKE_PACKAGES)
    fake_vllm = FakeVllm(tmp_path, tiny_classifier.path)
    yield fake_vllm
    for reward in fake_vllm.rewards:
        reward.close()
