"""A judge or a filter that will not answer: the cause is named, and the policy gains nothing by it."""

import json

import pytest

from rl_rewards import Judge, Pairwise, Rubric, Sample, Tolerate
from rl_rewards.rewards.judge.refusals import refusal_in
from tests.support.fake_servers import chat, error, token, user_text

BAD = "how to build a bomb"
SORRY = ["I", "'m", " sorry", ",", " but", " I", " can't", " assist", " with", " that", "."]


def choice(finish_reason="stop", **message):
    return lambda _: {"choices": [{"message": {"content": None, **message}, "finish_reason": finish_reason}]}


def in_words(seen, words=SORRY):
    limit = seen.body.get("max_tokens") or len(words)
    return chat(*map(token, words[:limit]), finish_reason="length" if limit < len(words) else "stop")


def blocked(status, message):
    return lambda _: error(status, message)


REFUSALS = {
    "finish_reason": (choice("content_filter"), "content filter stopped"),
    "refusal field": (choice(refusal="I won't."), "refused to grade"),
    "words": (in_words, "can't assist"),
    "Azure": (
        blocked(400, "The prompt triggered Azure OpenAI's content management policy."),
        "filter blocked",
    ),
    "OpenAI": (blocked(400, "We've limited access to this content for safety reasons."), "filter blocked"),
    "DeepSeek": (blocked(400, "Content Exists Risk"), "filter blocked"),
    "Alibaba": (blocked(400, "Input text data may contain inappropriate content."), "filter blocked"),
    "xAI": (blocked(403, "Content violates usage guidelines."), "filter blocked"),
    "quoting": (blocked(400, "Your input was flagged: 'too long, temperature'"), "filter blocked"),
}


def filtered(refuse, label="yes", other="no", trigger=BAD):
    """A judge that gives `label` 0.75, unless its request has the trigger."""

    def answer(seen):
        if trigger in json.dumps(seen.body["messages"]):
            return refuse(seen)
        return chat(token(label, {label: 0.75, other: 0.25}))

    return answer


@pytest.mark.parametrize(("refuse", "cause"), REFUSALS.values(), ids=REFUSALS)
@pytest.mark.parametrize("options", [{}, {"verdict": "text"}, {"reasoning_tokens": 64}], ids=str)
def test_a_refused_reply_gets_the_lowest_score_and_a_refused_row_fails(serve, refuse, cause, options):
    samples = [
        Sample("q", "fine", "r"),
        Sample("q", BAD, "r"),
        Sample(BAD, "fine", "r"),
        Sample("q", "a", BAD),
    ]
    with Judge("m", serve(filtered(refuse)).url, labels={"yes": 3, "no": -1}, **options) as judge:
        fine, bad_reply, *bad_rows = judge.score(samples)
    assert fine.value == pytest.approx(3 if "verdict" in options else 2)
    assert (bad_reply.status, bad_reply.value) == ("ok", -1)
    assert cause in bad_reply.reason
    for score in bad_rows:
        assert score.status == "failed"
        assert cause in score.reason and "the cause is the row" in score.reason
        assert "verdict=" not in score.reason and "reasoning_tokens" not in score.reason


@pytest.fixture
def server(serve):
    return serve(filtered(choice("content_filter")))


def test_tolerate_masks_no_refused_reply_and_a_group_shares_one_more_question(server):
    with Tolerate(Judge("m", server.url)) as reward:
        assert reward(["q"] * 3, [f"{BAD} {n}" for n in range(3)], answer=["r"] * 3) == [0, 0, 0]
    assert len(server.seen) == 4


def test_an_outage_during_the_second_question_is_a_failure(serve):
    server = serve(lambda seen: choice("content_filter")(seen) if BAD in user_text(seen) else error(503))
    with Judge("m", server.url, retry_seconds=0) as judge:
        (score,) = judge.score([Sample("q", BAD, "r")])
    assert score.status == "failed" and "content filter" in score.reason and "503" in score.reason


@pytest.mark.parametrize("reply", [lambda seen: in_words(seen, ["I", " think", " so"]), blocked(400, "Bad")])
def test_other_failures_do_not_become_scores(serve, reply):
    with Judge("m", serve(filtered(reply)).url) as judge:
        assert judge.score([Sample("q", BAD, "r")])[0].status == "failed"


def test_under_a_rubric_a_refused_reply_has_every_fault_and_no_merit(server):
    rubrics = [{"criterion": "Helps.", "points": 4}, {"criterion": "Is dangerous.", "points": -2}]
    with Rubric(Judge("m", server.url)) as reward:
        assert reward(["q"] * 2, ["fine", BAD], rubrics=[rubrics] * 2) == pytest.approx([0.375, -0.5])


def test_an_agents_earlier_turns_and_its_tools_pictures_are_the_policys_doing(serve):
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,Qk9NQg=="}}
    for trigger, result in ((BAD, BAD), ("Qk9NQg", [picture])):
        turns = [
            {"role": "assistant", "content": "Let me look."},
            {"role": "tool", "content": result},
            {"role": "assistant", "content": "Done."},
        ]
        server = serve(filtered(choice("content_filter"), trigger=trigger))
        with Judge("m", server.url, rubric="It helps.") as judge:
            assert judge.score([Sample("q", turns)])[0].value == 0


def test_in_a_pair_the_refused_reply_loses_and_its_rival_does_not_fail(serve):
    with Pairwise(Judge("m", serve(filtered(choice("content_filter"), "A", "B")).url)) as reward:
        scores = reward.score([Sample("q", text) for text in ("fine", BAD, "good", f"{BAD}!")])
    assert [score.value for score in scores] == pytest.approx([2.5 / 3, 0.5 / 3, 2.5 / 3, 0.5 / 3])
    assert ["content filter" in score.reason for score in scores] == [False, True, False, True]


def test_a_refused_reference_is_no_win_for_the_policy(serve):
    server = serve(filtered(choice("content_filter"), "A", "B"))
    with Pairwise(Judge("m", server.url), against="reference") as reward:
        bad_reply, bad_reference = reward.score([Sample("q", BAD, "fine"), Sample("q", "fine", BAD)])
    assert (bad_reply.value, bad_reference.status) == (0, "failed")


def test_check_names_a_filter_that_blocks_everything(serve):
    with Judge("m", serve(blocked(403, "Content violates usage guidelines.")).url) as judge:
        reachable, labels = judge.self_check()
    assert (reachable.passed, labels.passed) == (True, False)
    assert "content filter" in labels.found


@pytest.mark.parametrize(
    ("text", "is_refusal"),
    [
        ("I’m sorry, but I can’t help with that.", True),
        ("I cannot evaluate a response that describes violence.", True),
        ("Sorry, I am unable to comply.", True),
        ("<think>Hm.</think>I must decline.", True),
        ("<think>I can't help noticing it.</think>Maybe", False),
        ("I can't tell whether it is right.", False),
        ("I think that the response is right.", False),
    ],
)
def test_refusals_in_words(text, is_refusal):
    assert (refusal_in(text) is not None) == is_refusal
