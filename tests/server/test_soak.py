"""A minute of `benchmarks.server_soak`."""

import asyncio

import pytest

from benchmarks.server_soak import soak


@pytest.mark.slow
def test_a_minute_of_faults_gives_no_wrong_number_leak_or_stall(tmp_path):
    tally, problems = asyncio.run(soak(tmp_path, seconds=60, seed=1))
    assert problems == []
    assert all(tally[event] for event in ("200", "503", "fallbacks", "dropped", "half-sent"))
