import gc
import os
import signal
from contextlib import suppress

import pytest

from tests.support.docs import delegated_example

# Set before any library reads them: nothing in a test reports usage or listens beyond loopback.
os.environ.update(
    HF_HUB_DISABLE_TELEMETRY="1",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # Ray's switch for loopback only, on any system
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    DO_NOT_TRACK="1",
    TOKENIZERS_PARALLELISM="false",
)

# A shell starts a background job with Ctrl-C ignored, and the programs that tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

with suppress(ModuleNotFoundError):  # the integration environments have no property tests
    import hypothesis

    hypothesis.settings.load_profile("ci")  # seeded, and with no limits on time


@pytest.fixture(autouse=True, scope="module")
def short_collections():
    """With torch and the trainers imported, a full garbage collection outlasts a test's short timeout."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")


@pytest.fixture
def example(request, tmp_path_factory):
    """The code that `runs_example` names. The test fails unless it has it run to the end, in any process."""
    proof = tmp_path_factory.mktemp("example") / "ran"
    yield delegated_example(*request.param).code + f"open({str(proof)!r}, 'w').close()\n"
    assert proof.exists(), f"the example in {request.param[0]} did not run to its end"
