import pytest

from rl_rewards import Length, RewardError, Sample, Tolerate
from tests.support.policy import byte_tokenizer
from tests.support.rewards import samples, values

COUNTS = [0, 79, 80, 81, 90, 100, 101, 500]


def call(reward):
    return reward(prompts=["p"] * 8, completions=[""] * 8, completion_ids=[[0] * count for count in COUNTS])


def test_the_penalty_is_trls_for_the_trainers_tokens():
    from trl.rewards import get_soft_overlong_punishment

    expected = get_soft_overlong_punishment(100, 20)(completion_ids=[[0] * count for count in COUNTS])
    assert call(Length(100)) == call(Length(100, buffer=20)) == pytest.approx(expected)


def test_no_buffer_is_a_hard_limit():
    assert call(Length(100, buffer=0)) == [0, 0, 0, 0, 0, 0, -1, -1]


def test_a_given_tokenizer_counts_what_the_policy_wrote(tmp_path):
    byte_tokenizer().save_pretrained(tmp_path)
    chat = [{"role": "assistant", "content": "12345"}, {"role": "tool", "content": "not the policy's"}]
    batch = samples("é" * 4, chat, "\ud800", info={"completion_ids": [0] * 99})
    for tokenizer in (byte_tokenizer(), tmp_path):
        assert values(Length(10, buffer=10, tokenizer=tokenizer), batch) == [-0.8, -0.5, -0.1]


def test_having_nothing_to_count_is_an_error_that_names_the_fix():
    with pytest.raises(RewardError, match="set `tokenizer`"):
        Tolerate(Length(10)).score(samples("text"))


def test_a_parsed_call_counts_as_its_text():
    call = {"type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
    text = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'
    batch = samples([{"role": "assistant", "content": None, "tool_calls": [call]}])
    assert values(Length(100, buffer=100, tokenizer=byte_tokenizer()), batch) == [-len(text) / 100]


def test_the_tokenizer_gets_a_large_batch_in_pieces():
    def tokenizer(texts, add_special_tokens):
        sizes.append(sum(map(len, texts)))
        return {"input_ids": [text.split() for text in texts]}

    sizes = []
    scores = Length(10, tokenizer=tokenizer).score(samples(*("a " * n + "b" * 30_000 for n in range(200))))
    assert [score.reason for score in scores] == [f"{n + 1} tokens" for n in range(200)]
    assert max(sizes) < 600_000


def test_ids_that_may_hold_a_tools_tokens_are_counted_only_with_the_policys_share():
    turns = [{"role": "assistant", "content": "a"}, {"role": "tool", "content": "x" * 90}]
    ids = {"completion_ids": [0] * 100}
    length = Length(100, buffer=100)
    assert length.score([Sample("q", turns, info=ids | {"policy_tokens": 10})])[0].value == -0.1
    with pytest.raises(RewardError, match="set `tokenizer`"):
        length.score([Sample("q", turns, info=ids)])
