"""Servers that silently drop part of a long prompt."""

import asyncio
import random

import pytest

from rl_rewards import Judge, Sample
from tests.support.fake_servers import chat, error, token, user_text


def count_tokens(text):
    """A "#" is one token, and so are four other characters."""
    dense = text.count("#")
    return dense + (len(text) - dense) // 4


def truncating(context, kept=None):
    """A server that says yes only to a prompt that it read whole."""

    def answer(seen):
        tokens = count_tokens(user_text(seen))
        if tokens <= context:
            return chat(token("yes")) | {"usage": {"prompt_tokens": tokens}}
        return chat(token("no")) | {"usage": {"prompt_tokens": kept or context}}

    return answer


def of_tokens(count, name=""):
    return Sample("q", f"{name:<8}" + "word" * (count - 2))


@pytest.mark.parametrize(
    ("owner", "context", "kept", "length"),
    [
        ("library", 3000, 3000, 12_000),
        ("library", 4096, 2050, 17_000),
        ("x", 2048, 2048, 8200),
        ("x", 900, 900, 9000),
        ("x", 3000, 3000, 12_000),
        ("x", 3000, 1500, 12_000),
    ],
)
def test_a_prompt_that_the_server_cut_is_shortened_here(serve, owner, context, kept, length):
    server = serve(truncating(context, kept), {"/v1/models": {"data": [{"id": "m", "owned_by": owner}]}})
    with Judge("m", server.url) as judge:
        scores = [judge.score([Sample("q", "words " * (n // 6), "r")])[0] for n in (1500, length, 1500)]
    assert [score.value for score in scores] == [1, 1, 1]
    assert ["response cut" in score.reason for score in scores] == [False, True, False]


@pytest.mark.parametrize("kept", [3000, 1500])
def test_a_shorter_prompt_with_denser_tokens_is_tested_too(serve, kept):
    with Judge("m", serve(truncating(3000, kept)).url, "{response}") as judge:
        assert judge.score([of_tokens(2900)])[0].value == 1
        (score,) = judge.score([Sample("q", "word" * 2200 + "#" * 1000)])
    assert (score.value, "response cut" in score.reason) == (1, True)


@pytest.mark.parametrize("kept", [3000, 1500])
def test_concurrent_calls_with_replies_in_any_order_get_no_truncated_verdict(serve, caplog, kept):
    draw = random.Random(0)

    async def answer(seen):
        await asyncio.sleep(draw.uniform(0, 0.02))
        return truncating(3000, kept)(seen)

    async def score_apart(judge):
        return await asyncio.gather(*(judge.ascore([of_tokens(n, i)]) for i, n in enumerate(lengths)))

    lengths = [draw.choice([draw.randrange(300, 2990), draw.randrange(3001, 5000)]) for _ in range(200)]
    with Judge("m", serve(answer).url, "{response}") as judge:
        scores = [score for (score,) in asyncio.run(score_apart(judge))]
    assert {score.value for score in scores} == {1}
    assert ["response cut" in score.reason for score in scores] == [n > 3000 for n in lengths]
    assert caplog.text.count("read only") == 1


@pytest.mark.parametrize("order", ["rising", "falling", "equal"])
def test_a_large_batch_costs_few_tests_and_a_second_one_none(serve, order):
    lengths = {"rising": range(300, 2300), "falling": range(2300, 300, -1), "equal": [500] * 2000}[order]
    batch = [of_tokens(n, i) for i, n in enumerate(lengths)]
    server = serve(truncating(3000))
    with Judge("m", server.url, "{response}") as judge:
        assert {score.value for score in judge.score(batch)} == {1}
        assert 1 <= len(server.seen) - len(batch) <= 4
        server.seen.clear()
        judge.score(batch[::20])
    assert len(server.seen) == 100


def test_a_server_that_refuses_the_padded_prompt_has_read_the_whole_one(serve):
    def answer(seen):
        return error(400, "too long") if count_tokens(user_text(seen)) > 500 else truncating(500)(seen)

    with Judge("m", serve(answer).url, "{response}") as judge:
        (score,) = judge.score([of_tokens(500)])
    assert (score.value, "response cut" in score.reason) == (1, False)


def test_a_test_that_gets_no_reply_fails_only_its_own_sample(serve):
    def answer(seen):
        is_broken = user_text(seen).startswith("bad") and user_text(seen).endswith(" ok")
        return error(400) if is_broken else truncating(3000)(seen)

    with Judge("m", serve(answer).url, "{response}") as judge:
        scores = judge.score([of_tokens(400), of_tokens(900, "bad"), of_tokens(500)])
    assert [score.status for score in scores] == ["ok", "failed", "ok"]
