import functools
from contextlib import contextmanager

import pytest
import torch
from huggingface_hub import constants

from rl_rewards.models.engines.transformers import forward_pass
from tests.support import checkpoints
from tests.support.colocation import STAND_IN, Rig


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A family's checkpoint, built once. A test that edits one builds its own."""

    @functools.cache
    def build(family="classifier", *arguments):
        return checkpoints.FAMILIES[family](tmp_path_factory.mktemp(family), *arguments)

    return build


@pytest.fixture
def forward_passes(monkeypatch):
    """Lists the ids that any model embeds inside the block. `before` sees them first, and may raise."""
    monkeypatch.setattr(forward_pass, "_MAX_THREADS", 1)  # so that a batch is one pass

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
    """The folder of converted checkpoints, for this process and those it starts."""
    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    return tmp_path / "assets" / "rl-rewards" / "vllm"


@pytest.fixture
def rig(tmp_path, tiny_classifier, monkeypatch):
    monkeypatch.syspath_prepend(STAND_IN)
    rig = Rig(tmp_path, tiny_classifier.path)
    yield rig
    for reward in rig.rewards:
        reward.close()
