import pytest
from huggingface_hub import constants

from tests.support import checkpoints
from tests.support.colocation import STAND_IN, Rig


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
