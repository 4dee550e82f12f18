"""Braces in templates and rubrics: fields, escapes and near misses."""

import re

import pytest

from rl_rewards import Judge, Pairwise, Rubric, Sample, Tolerate
from rl_rewards.errors import UsageError
from tests.support.fake_servers import user_text, verdict


@pytest.fixture
def server(serve):
    return serve(verdict)


def sent(server, **options):
    with Judge("m", server.url, **options) as judge:
        judge.score([Sample("Q", "A", "R", info={"topic": "T"})])
    return user_text(server.seen[-1])


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("refrence", "reference"),
        ("prompt", "question"),
        ("Question", "question"),
        (" reference ", "reference"),
        ("reference_answer", "reference"),
        ("ground_truth", "reference"),
        ("info['topic']", "info.topic"),
    ],
)
def test_a_near_miss_is_refused_and_its_escape_works(server, written, meant):
    braced = "{" + written + "}"
    escaped = "{" + braced + "}"
    message = re.escape(f"Did you mean {{{meant}}}? For the literal text {braced}, write {escaped}.")
    for build in (
        lambda: Judge("m", template="{response}" + braced),
        lambda: Judge("m", template="{response}{" + escaped + "}"),
        lambda: Judge("m", rubric=braced),
        lambda: Rubric(Judge("m"), template="{response} {criterion} " + braced),
        lambda: Pairwise(Judge("m"), template="{response_a} {response_b} " + braced),
    ):
        with pytest.raises(UsageError, match=message):
            build()
    assert sent(server, template="{response} " + escaped) == "A " + braced
    assert f"<rubric>\n{braced}\n</rubric>" in sent(server, rubric=escaped)


def test_a_judges_rubric_is_checked_for_the_reward_that_uses_it():
    judge = Judge("m", rubric="{response} is kind.")
    with pytest.raises(UsageError, match=r"in the rubric, \{response\} is not a field"):
        Pairwise(Tolerate(judge))


def test_a_reference_in_a_judges_rubric_needs_its_column(server):
    with Rubric(Judge("m", server.url, rubric="Compare with {reference}.")) as reward:
        with pytest.raises(UsageError, match="needs a reference"):
            reward(["q"], ["a"], rubrics=[["c"]])
        assert reward(["q"], ["a"], rubrics=[["c"]], answer=["r"]) != [None]


@pytest.mark.parametrize(
    ("name", "info"),
    [
        ("topic", {"topic": "t"}),
        ("Best Answer", {"Best Answer": "t"}),
        ("主题", {"主题": "t"}),
        ("meta.topic", {"meta": {"topic": "t"}}),
    ],
)
def test_a_columns_name_is_refused_at_the_first_call(server, name, info):
    braced = "{" + name + "}"
    samples = [Sample("q", text, info={"rubrics": ["c"], **info}) for text in "ab"]
    for reward in (
        Judge("m", server.url, template="{response} " + braced),
        Judge("m", server.url, rubric=braced),
        Rubric(Judge("m", server.url), template="{response} {criterion} " + braced),
        Rubric(Judge("m", server.url, rubric=braced)),
        Pairwise(Judge("m", server.url), template="{response_a} {response_b} " + braced),
    ):
        with reward, pytest.raises(UsageError, match=re.escape(f"Did you mean {{info.{name}}}?")):
            reward.score(samples)
    assert not server.seen


@pytest.mark.parametrize(
    ("written", "text"),
    [
        ("{{refrence}} {{topic}}", "{refrence} {topic}"),
        (r"\boxed{{x}} \boxed{{answer}}", r"\boxed{x} \boxed{answer}"),
        ('{{"a": {reference}}} {"b": {{answer}}}', '{{"a": R}} {"b": {answer}}'),
    ],
)
def test_doubled_braces_around_a_name_give_literal_ones(server, written, text):
    assert sent(server, template="{response} " + written) == "A " + text


@pytest.mark.parametrize(
    "text",
    [
        '{"verdict": 1} {{"a": 1}} {"answer": {"topic": []}} {answer: 1} {} {{}} {x} {your verdict}',
        r"\boxed{answer} \frac{x}{label} \frac{1}{topic} \sqrt[3]{topic} x^{{2}} x_{target} \{answer\}",
    ],
)
def test_json_and_latex_are_sent_as_they_are(server, text):
    assert sent(server, template="{response} " + text) == "A " + text


def test_a_field_is_filled_inside_further_braces(server):
    assert sent(server, template=r"{{response}} \boxed{{reference}}") == r"{A} \boxed{R}"


@pytest.mark.parametrize("name", ["refrence", "prompt", "reference", "response", "info.topic"])
def test_the_system_message_has_no_fields_and_its_escape_works(server, name):
    braced = "{" + name + "}"
    with pytest.raises(UsageError, match=re.escape(f"in system, {braced} is not a field") + ".*no fields"):
        Judge("m", system=f"Compare with {braced}.")
    sent(server, system="{" + braced + '} in \\boxed{answer} or {"a": {"b": 1}}')
    assert server.seen[-1].body["messages"][0]["content"] == braced + ' in \\boxed{answer} or {"a": {"b": 1}}'


def test_a_columns_name_in_the_system_message_is_refused_at_the_first_call(server):
    with pytest.raises(UsageError, match=r"\{topic\} is not a field.*system message has no fields"):
        sent(server, system="You know about {topic}.")
