"""The judge against a real llama.cpp server, beside the same model run locally."""

import pytest

from rl_rewards import Judge, Pairwise, Rubric, Sample, Sum
from rl_rewards.errors import UsageError
from tests.support.llama_cpp import convert, llama_server
from tests.support.templates import TEMPLATES

pytestmark = pytest.mark.slow

MODEL, CONTEXT = "HuggingFaceTB/SmolLM2-135M-Instruct", 512
BATCH = [
    Sample("Capital of France?", t, "Paris", info={"rubrics": ["Names Paris."]}) for t in ("Paris.", "Lyon")
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return convert(MODEL, tmp_path_factory.mktemp("llama") / "model.gguf")


@pytest.fixture(scope="module")
def url(model):
    with llama_server(model, CONTEXT) as url:
        yield url


def both(url, **options):
    options["min_label_probability"] = 0
    more = {"top_logprobs": 200}  # so small a model may not have a label among its top 20
    return Judge(MODEL, url, retry_seconds=0, extra_body=more, **options), Judge(
        MODEL, dtype="fp32", **options
    )


def test_remote_and_local_agree_on_each_task_and_on_the_tokens(url):
    found = []
    for judge in both(url):
        with Sum([judge, Rubric(judge), Pairwise(judge)]) as reward:
            parts = [part.value for score in reward.score(BATCH) for part in score.parts.values()]
        found.append((parts, judge.traits.counters["prompt_tokens"]))
    (there, paid), (here, counted) = found
    assert None not in here
    assert there == pytest.approx(here, abs=0.02)
    assert paid == counted > 0


def test_they_agree_on_a_scale_whose_labels_share_tokens(url):
    values = []
    for judge in both(
        url, template="What is {response}? Write only the number.", labels={n: n for n in range(101)}
    ):
        with judge:
            values.append(judge.score([Sample("q", "40 + 2")])[0].value)
    assert values[0] == pytest.approx(values[1], abs=1)


def test_a_verdict_from_structured_text_and_an_image_that_it_cannot_see(url):
    sample = Sample("Capital of France?", "Paris", "Paris", info={"image": "data:image/png;base64,AA=="})
    with Judge(MODEL, url, verdict="text", retry_seconds=0) as judge:
        assert "images=False" in judge.score([sample])[0].reason
    with Judge(MODEL, url, verdict="text", retry_seconds=0, images=False) as judge:
        (score,) = judge.score([sample])
    assert score.value in (0, 1), score


def test_a_long_response_is_cut_until_it_fits(url):
    with Judge(MODEL, url, retry_seconds=0) as judge:
        (score,) = judge.score([Sample("Capital of France?", "Paris, I say. " * 999, "Paris")])
    assert score.status == "ok"
    assert "response cut" in score.reason


@pytest.mark.parametrize("name", ["gptoss", "qwen3_thinking_2507", "glm5_3"])
def test_a_template_that_always_thinks_is_refused(model, monkeypatch, name):
    monkeypatch.setenv("LLAMA_ARG_CHAT_TEMPLATE_FILE", str(TEMPLATES / f"{name}.jinja"))
    with llama_server(model, CONTEXT) as url, Judge(MODEL, url, retry_seconds=0) as judge:
        with pytest.raises(UsageError, match="Set reasoning_tokens"):
            judge.score(BATCH[:1])
        assert judge.traits.counters["prompt_tokens"] == 0  # The template showed it, not a reply.
