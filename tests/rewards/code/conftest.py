import pytest

from rl_rewards import Code
from tests.support.programs import ISOLATIONS


@pytest.fixture(scope="module")
def code():
    with Code(timeout=2, workers=1) as reward:
        yield reward


@pytest.fixture(scope="module")
def partial():
    with Code(partial=True, timeout=0.3, workers=1) as reward:
        yield reward


@pytest.fixture(scope="module", params=ISOLATIONS)
def isolated(request):
    """The timeout is long, so that a slow machine does not turn another outcome into a time limit."""
    with Code(timeout=20, sandbox=request.param, workers=1) as reward:
        yield reward


@pytest.fixture(scope="module")
def short_timeout(isolated):
    with Code(timeout=0.5, sandbox=isolated.sandbox, workers=1) as reward:
        yield reward
