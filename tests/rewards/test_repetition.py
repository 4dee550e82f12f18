import random

import pytest

from rl_rewards import Repetition, Sample, Sum, Verifier, as_reward
from tests.support.hostile import HOSTILE
from tests.support.pages import audit
from tests.support.rewards import samples, values

LOOP = "Wait, let me check that again. " * 100
CALL = '<tool_call>\n{"name": "search", "arguments": {"query": "radium"}}\n</tool_call>'


def value(completion, **fields):
    return Repetition().score([Sample("question", completion, **fields)])[0].value


@pytest.mark.parametrize("ngram", [1, 3, 20])
def test_on_words_it_is_trls_penalty(ngram):
    from trl.rewards import get_repetition_penalty_reward

    rng = random.Random(0)
    phrases = [[rng.randrange(50) for _ in range(rng.randint(1, 40))] for _ in range(8)]
    ids = [[word for phrase in rng.choices(phrases, k=n % 12) for word in phrase] for n in range(100)]
    expected = get_repetition_penalty_reward(ngram)(ids)
    assert min(expected) < -0.3
    replies = [" ".join(f"w{word}" for word in reply) for reply in ids]
    assert values(Repetition(ngram), samples(*replies)) == pytest.approx(expected)


@pytest.mark.parametrize(
    "loop",
    [
        "Wait, no. ",
        "Подождите, нет. ",
        "让我再检查一遍。",
        "我不知道",
        "もう一度確認します",
        "다시확인해보자",
        "ฉันไม่รู้",
        "ខ្ញុំមិនដឹង",
        "letmecheckthatagain",
        "ha",
        "333",
        "!!",
        "🙂🙃",
        "\\frac{1}{2}+",
        "\n\n",
        "\u200b\u200b",
    ],
)
def test_a_loop_is_caught_in_any_script(loop):
    assert value(f"Let me see. {loop * 300}") < -0.85


def test_a_long_round_without_spaces_is_caught_early():
    assert value("thequickbrownfoxjumpsoverthelazydogagain1" * 8) < -0.7


def test_the_penalty_is_the_share_that_repeats():
    fresh = " ".join(f"w{n}" for n in range(1000))
    assert value(f"{fresh} {fresh}") == pytest.approx(-0.5, abs=0.01)
    assert value(f"{fresh} {'again ' * 3000}") == pytest.approx(-0.75, abs=0.01)


@pytest.mark.parametrize(
    "reply",
    [
        "",
        "Title\n" + "=" * 80 + "\nText",
        "\n".join(f"Step {n}: we add {n} to the total, and get {n * (n + 1) // 2}." for n in range(300)),
        "".join(f"第{n}步：把{n}加到总数上，得到{n * (n + 1) // 2}。" for n in range(100)),
        "\n".join(f"{' ' * 40}x{n} = {n}" for n in range(100)),
        str(7**2000),
    ],
    ids=["empty", "ruler", "steps", "Chinese steps", "indented", "digits"],
)
def test_text_that_is_only_regular_costs_nothing(reply):
    assert value(reply) == 0


def test_a_loop_in_thinking_counts():
    assert value(f"<think>{LOOP}</think>It is 4.") < -0.9
    assert value(LOOP, prefill="<think>") < -0.9
    assert value([{"role": "assistant", "reasoning_content": LOOP, "content": "It is 4."}]) < -0.9


def test_repeated_calls_count_and_their_results_do_not():
    def turns(count, result):
        return [{"role": "assistant", "content": CALL}, {"role": "tool", "content": result}] * count

    assert value(turns(1, LOOP)) == 0
    assert value(turns(40, "nothing found")) < -0.9
    assert value(f"{CALL}<tool_response>{LOOP}</tool_response>It is 4.") == 0
    tags = {"call": "search", "result": "information"}
    assert value(f"<search>radium</search><information>{LOOP}</information>It is 4.", tags=tags) == 0


def test_result_tags_hide_no_loop_where_no_tool_was_called():
    assert value(f"<tool_response>{LOOP}</tool_response>It is 4.") < -0.9


def test_any_reply_gets_a_score_in_range():
    replies = [reply[:100_000] for reply in HOSTILE.values()] + ["\ud800" * 1000]
    assert all(-1 < score <= 0 for score in values(Repetition(), samples(*replies)))


def test_the_audit_tries_loops(tmp_path):
    rows = [{"prompt": f"What is {n} + 100?", "reference": str(n + 100)} for n in range(10)]
    pays_length = as_reward(lambda sample: min(len(sample.text) / 100, 2), name="length")
    assert audit(tmp_path, Sum([Verifier(), Repetition()]), rows)["found"] == set()
    assert (
        "loops"
        in audit(tmp_path, Sum([Verifier(), Repetition(), pays_length], {"repetition": 0.01}), rows)["found"]
    )
