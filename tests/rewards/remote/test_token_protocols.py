"""vLLM's and SGLang's formats, as documented. The real vLLM is in tests/integration/vllm."""

import math

import pytest
import torch
import transformers

from rl_rewards import RemoteReward, Sample
from rl_rewards.errors import UsageError
from tests.support import checkpoints, families
from tests.support.fake_servers import error

BATCH = [
    Sample("What is 1+1?", "The answer is 2."),
    Sample("What is 1+1?", "3"),
    Sample("The sea", "The sky"),
]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return checkpoints.classifier(tmp_path_factory.mktemp("classifier"))


@pytest.fixture(scope="module")
def forward(tiny):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tiny.path).requires_grad_(False)
    return lambda ids: model(torch.tensor([ids])).logits[0].tolist()


def score(url, protocol, batch=BATCH, **options):
    with RemoteReward(url, protocol, retry_seconds=0, **options) as reward:
        return reward.score(batch)


def assert_right(scores, tiny):
    expected = [tiny.expected(sample.prompt, sample.completion) for sample in BATCH]
    assert [result.value for result in scores] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("path", ["", "/classify", "/v1/classify"])
def test_sglang(serve, tiny, forward, path):
    def answer(seen):
        return [{"embedding": forward(ids), "meta_info": {}} for ids in seen.body["input_ids"]]

    server = serve(answer, {"/get_model_info": {"model_path": tiny.path}})
    assert_right(score(server.url + path, "sglang"), tiny)
    assert [seen.path for seen in server.seen] == ["/classify"]


@pytest.mark.parametrize("protocol", ["vllm", "sglang"])
def test_a_server_reads_the_last_token_so_a_closing_pad_is_not_sent(serve, tmp_path, protocol):
    tiny = checkpoints.classifier(tmp_path, tokens=checkpoints.llama_3_tokenizer(), pad_token_id=2)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tiny.path, pad_token_id=None)

    def answer(seen):
        inputs = seen.body.get("input") or seen.body["input_ids"]
        rows = [model(torch.tensor([ids])).logits[0].tolist() for ids in inputs]
        results = [{"index": i, "probs": row, "embedding": row} for i, row in enumerate(rows)]
        return {"data": results} if protocol == "vllm" else results

    assert_right(score(serve(answer).url, protocol, model=tiny.path), tiny)


def test_sglang_may_answer_one_input_with_a_bare_object(serve, tiny):
    assert (
        score(serve(lambda _: {"embedding": [7.5]}).url, "sglang", BATCH[:1], model=tiny.path)[0].value == 7.5
    )


def test_vllm_results_are_placed_by_their_index(serve, tiny, forward):
    def answer(seen):
        assert seen.body["use_activation"] is False
        return {
            "data": [{"index": i, "probs": forward(ids)} for i, ids in enumerate(seen.body["input"])][::-1]
        }

    assert_right(score(serve(answer).url, "vllm", model=tiny.path), tiny)


@pytest.mark.parametrize(
    ("result", "cause"),
    [
        ({"index": 1, "probs": [1.0]}, "indices"),
        ({"index": 0, "probs": [math.nan]}, "not a finite number"),
        ({"index": 0, "probs": [None]}, "null"),
        ({"index": 0, "probs": []}, "bad reply"),
        ({"index": 0, "probs": [0.1] * 128}, "not running the reward head"),
    ],
)
def test_a_bad_result_fails(serve, tiny, result, cause):
    (failure,) = score(serve(lambda _: {"data": [result]}).url, "vllm", BATCH[:1], model=tiny.path)
    assert cause in failure.reason


def test_a_model_listed_without_its_root_is_found_by_its_name(serve, tiny):
    models = {"/v1/models": {"data": [{"id": str(tiny.path)}]}}
    server = serve(lambda _: {"data": [{"index": 0, "probs": [-2.5]}]}, models)
    assert score(server.url, "vllm", BATCH[:1])[0].value == -2.5


@pytest.mark.parametrize(
    ("version", "longest"), [("0.29.0", 2047), ("0.31.1rc1.dev5", 2047), ("0.32.0", 2048)]
)
def test_a_server_that_would_hang_on_a_full_context_gets_a_token_less(serve, tiny, version, longest):
    pages = {"/version": {"version": version}, "/v1/models": {"data": [{"max_model_len": 2048}]}}
    server = serve(lambda _: {"data": [{"index": 0, "probs": [1.0]}]}, pages)
    score(server.url, "vllm", [Sample("Hi", "z " * 3000)], model=tiny.path)
    assert len(server.seen[0].body["input"][0]) == longest


def test_a_model_that_is_only_on_the_server_must_be_named(serve, tmp_path):
    server = serve(lambda _: error(400), {"/v1/models": {"data": [{"root": str(tmp_path / "elsewhere")}]}})
    with pytest.raises(UsageError, match="set model to"):
        score(server.url, "vllm")


def test_what_a_server_cannot_score_is_refused(serve, tmp_path):
    url = serve(lambda _: error(400)).url
    with pytest.raises(UsageError, match="none for each step"):
        score(url, "sglang", model=families.qwen_prm(tmp_path / "prm").path)
    with pytest.raises(UsageError, match="cannot run the head of the armorm family"):
        score(url, "vllm", model=families.armorm(tmp_path / "armorm").path)
    with pytest.raises(UsageError, match="token types"):
        score(url, "vllm", model=checkpoints.encoder(tmp_path / "bert", "bert").path)


def test_openrlhf_with_a_tokenizer_uses_its_template(serve, tiny):
    server = serve(lambda _: {"rewards": [0]})
    score(server.url, "openrlhf", [Sample("Hi", "Yo<s>")], tokenizer=tiny.path)
    prompt = "<s><|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert server.seen[0].body == {
        "query": [f"{prompt}Yo< s><|im_end|>"],
        "prompts": [prompt],
        "labels": [""],
    }


@pytest.mark.parametrize("max_length", [None, 40])
def test_a_step_model_gives_0_whether_the_client_or_the_server_finds_a_reply_too_long(
    serve, tmp_path, max_length
):
    def answer(seen):
        inputs = seen.body["input"]
        if max(map(len, inputs)) > 400:
            return error(413)
        return {"data": [{"index": i, "data": [[0.0]] * len(ids)} for i, ids in enumerate(inputs)]}

    batch = [Sample("The sea", "Yes\nNo"), Sample("The sea", "the sky\n" * 300)]
    model = families.skywork_prm(tmp_path).path
    short, long = score(serve(answer).url, "vllm", batch, model=model, max_length=max_length)
    assert (short.value, long.value) == (0.5, 0)
