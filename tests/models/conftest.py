import functools
from contextlib import contextmanager

import pytest
import torch

from tests.support import checkpoints


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A family's checkpoint, built once. A test that edits one builds its own."""

    @functools.cache
    def build(family="classifier", *arguments):
        return checkpoints.FAMILIES[family](tmp_path_factory.mktemp(family), *arguments)

    return build


@pytest.fixture
def forward_passes():
    """Lists the ids that any model embeds inside the block. `before` sees them first, and may raise."""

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
