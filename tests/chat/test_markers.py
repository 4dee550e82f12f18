import pytest

from rl_rewards.chat.markers import Markers


@pytest.mark.parametrize("decoys", [0, 1, 4, 5, 6, 500])
@pytest.mark.parametrize("length", [0, 10_000])
def test_all_are_found_however_long_the_text_and_however_many_only_start_like_one(decoys, length):
    text = "<a>" + "<" * decoys + "x" * length + "<<a>b[c] <a> [d] <a"
    assert sorted(Markers(["<a>", "<a>b", "[c]", "{"]).found_in(text)) == ["<a>", "<a>", "<a>b", "[c]"]
