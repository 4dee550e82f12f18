"""Servers whose logprobs say only which token was written."""

import json

import pytest

from rl_rewards import Judge, Sample, Tolerate
from rl_rewards.errors import UsageError
from tests.support.commands import COMMAND, run
from tests.support.fake_servers import chat, error, is_trial, token, user_text, verdict

SAMPLES = [Sample("What is 1+1?", text, "2") for text in ("two", "2", "II")]
CERTAIN = {
    "sentinels": token("yes", {"yes": 1, "no": 0, "No": 0}),
    "one entry": token("yes", {"yes": 1}),
    "one measured entry": token("yes", {"yes": 0.7}),
    "no entries": {"token": "yes", "logprob": 0, "top_logprobs": []},
}


@pytest.mark.parametrize("written", CERTAIN.values(), ids=CERTAIN)
@pytest.mark.parametrize(
    "options", [{}, {"reasoning_tokens": 9}, {"mode": "hard", "calibration": {"bias": -2}}], ids=str
)
def test_it_is_refused_even_inside_tolerate(serve, written, options):
    reward = Tolerate(Judge("m", serve(lambda _: chat(written)).url, **options), fallback=0)
    with reward, pytest.raises(UsageError, match=r'-9999.*Set verdict="text"'):
        reward.score(SAMPLES)


@pytest.mark.parametrize("options", [{"verdict": "text"}, {"mode": "hard"}], ids=str)
def test_it_serves_where_only_the_likeliest_label_counts(serve, options):
    with Judge("m", serve(lambda _: chat(CERTAIN["sentinels"])).url, **options) as judge:
        assert [score.value for score in judge.score(SAMPLES)] == [1, 1, 1]


def test_a_server_that_is_only_sometimes_certain_is_believed_after_one_trial(serve):
    unsure = chat(token("Otter", {"Otter": 0.6, "Cat": 0.4}))
    server = serve(lambda seen: unsure if is_trial(seen) else chat(CERTAIN["one entry"]))
    with Judge("m", server.url) as judge:
        assert [score.value for _ in range(2) for score in judge.score(SAMPLES)] == [1] * 6
    assert sum(map(is_trial, server.seen)) == 1


def test_a_trial_that_gets_no_answer_fails_the_sample_and_cuts_nothing(serve):
    server = serve(lambda seen: error(400, "too long") if is_trial(seen) else chat(CERTAIN["sentinels"]))
    with Judge("m", server.url) as judge:
        (score,) = judge.score([Sample("q", "a" * 999, "r")])
    assert score.status == "failed" and "trial question" in score.reason
    assert not any("[...]" in user_text(seen) for seen in server.seen)


def test_check_finds_it_among_replicas(serve, tmp_path):
    urls = [serve(verdict).url, serve(lambda _: chat(CERTAIN["sentinels"])).url]
    (tmp_path / "judge.json").write_text(json.dumps({"type": "judge", "model": "m", "url": urls}))
    result = run(*COMMAND, "check", tmp_path / "judge.json", "--json", "-")
    rows = json.loads(result.stdout)["checks"][1:]
    assert result.returncode == 1
    assert [row["passed"] for row in rows] == [True, True, True, False]
    assert rows[-1]["name"] == "labels" and 'verdict="text"' in rows[-1]["found"]
