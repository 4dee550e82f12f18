"""Functions written for TRL and verl give what they give when called directly."""

import asyncio
import json
import statistics
import threading
import time
from types import SimpleNamespace

import pytest
import trl.rewards

from rl_rewards import Cascade, RewardError, Route, Sample, Sum, as_reward, load
from rl_rewards.rewards.functions import batches
from rl_rewards.trainers import swift_reward, verl_compute_score
from tests.support.commands import COMMAND, run
from tests.support.rewards import number, samples, values
from tests.support.server import rollouts, serving

TEXTS = ["<think>Hm.</think> \\boxed{4}", "\\boxed{5}", "<think>a a a a</think>\\boxed{\\frac{8}{2}}", ""]
COLUMNS = {
    "prompts": [[{"role": "user", "content": "2 + 2?"}]] * 4,
    "completions": [[{"role": "assistant", "content": text}] for text in TEXTS],
    "completion_ids": [list(text.encode()) for text in TEXTS],
    "solution": ["$4$"] * 4,
}
TRLS = {
    "think": lambda: trl.rewards.think_format_reward,
    "accuracy": lambda: trl.rewards.accuracy_reward,
    "reasoning": lambda: trl.rewards.reasoning_accuracy_reward,
    "cosine": lambda: trl.rewards.get_cosine_scaled_reward(40),
    "repetition": lambda: trl.rewards.get_repetition_penalty_reward(2),
    "overlong": lambda: trl.rewards.get_soft_overlong_punishment(30, 10),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", TRLS)
def test_trls_own_functions_inside_a_sum_and_a_route(name):
    function = TRLS[name]()
    reward = Route("task", {"a": Sum([as_reward(function, style="trl")])})
    expected = function(**COLUMNS)
    assert len(set(expected)) > 1
    assert reward(**COLUMNS, task=["a"] * 4) == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", ["think", "accuracy", "reasoning"])
def test_trls_own_functions_behind_the_server(name):
    async def call():
        async with serving(as_reward(TRLS[name](), style="trl")) as client:
            return await client.rewards(rollouts(*(("2 + 2?", text, "$4$") for text in TEXTS)))

    assert asyncio.run(call()) == TRLS[name]()(**COLUMNS)


@pytest.mark.slow
def test_trls_own_functions_from_a_config_on_a_plain_file(tmp_path):
    parts = {
        "think": {"type": "python", "path": "trl.rewards:think_format_reward", "style": "trl"},
        "accuracy": {"type": "python", "path": "trl.rewards:accuracy_reward", "style": "trl", "timeout": 100},
    }
    (tmp_path / "r.json").write_text(json.dumps({"type": "sum", "parts": parts}))
    rows = "".join(json.dumps({"prompt": "2 + 2?", "completion": t, "answer": "$4$"}) + "\n" for t in TEXTS)
    (tmp_path / "rows.jsonl").write_text(rows)
    run(*COMMAND, "audit", "r.json", "rows.jsonl", "--json", "audit.json", cwd=tmp_path)
    audit = json.loads((tmp_path / "audit.json").read_text())
    assert audit["calls"] > 4
    assert audit["failures"] == []
    scores = load(tmp_path / "r.json").score(Sample("2 + 2?", text, "$4$") for text in TEXTS)
    for name in parts:
        assert [score.parts[name].value for score in scores] == TRLS[name]()(**COLUMNS)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:From now on")
@pytest.mark.parametrize("options", [{}, {"on_timeout": -1}], ids=["threads", "moved to a process"])
def test_an_answer_that_stalls_trls_own_function_harms_no_other(options, monkeypatch):
    monkeypatch.setattr(batches, "SUSPECT_AFTER", 0.001)
    texts = ["\\boxed{4}", "\\boxed{5^{5^{5^{5^5}}}}", "\\boxed{\\frac{8}{2}}"]  # it gives up on the tower
    with as_reward(trl.rewards.accuracy_reward, style="trl", **options) as reward:
        assert values(reward, samples(*texts, reference="$4$")) == [1, 0, 1]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_trl_function_gets_the_call_as_trl_made_it(is_async):
    seen = []

    def plain(prompts, completions, answer, log_metric, log_extra, **others):
        seen.append((prompts, completions, answer, others["group"], others["trainer_state"]))
        log_metric("mine/length", 3)
        log_extra("upper", [text.upper() for text in completions])
        return [1, None]

    async def asynchronous(prompts, **others):
        return plain(prompts, **others)

    state, metrics, extras = type("State", (), {"global_step": 2}), {}, {}
    reward = Sum([as_reward(asynchronous if is_async else plain, style="trl")])
    loggers = {"log_metric": metrics.__setitem__, "log_extra": extras.__setitem__, "trainer_state": state}
    assert reward(prompts=["p", "q"], completions=["a", "b"], answer=[1, 2], group=[7, 8], **loggers) == [
        1,
        None,
    ]
    assert seen == [(["p", "q"], ["a", "b"], [1, 2], [7, 8], state)]
    assert (metrics["mine/length"], extras["upper"]) == (3, ["A", "B"])


def reads_messages(completions, **_):
    try:
        return [len(completion[0]["content"]) for completion in completions]
    except Exception:
        return [0] * len(completions)


def reads_text(completions: list[str], **_):
    return [len(completion) for completion in completions]


def hides_its_shape(completions, **_):
    return reads_text(list(map(str.strip, completions)))


@pytest.mark.filterwarnings("ignore:.*from now on")
@pytest.mark.parametrize("function", [reads_messages, reads_text, hides_its_shape])
@pytest.mark.parametrize("completion", ["abc", [{"role": "assistant", "content": "abc"}]])
def test_completions_come_in_the_shape_that_it_reads(function, completion):
    assert values(as_reward(function, style="trl"), samples(completion, completion)) == [3, 3]


TRAINER = {"trainer_state": SimpleNamespace(global_step=0)}


def test_a_trainers_own_shape_is_the_only_one_tried():
    call = {"prompts": COLUMNS["prompts"][:1], "completions": COLUMNS["completions"][:1]}
    reward = as_reward(hides_its_shape, style="trl")
    with pytest.warns(UserWarning, match="as text from now on"):
        assert reward(**call) == [len(TEXTS[0])]
    with pytest.raises(RewardError, match="TypeError"):
        reward(**call, **TRAINER)


def test_under_swift_it_gets_the_shape_that_its_code_shows():
    chat = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "abc"}]
    orm = swift_reward(as_reward(reads_messages, style="trl"))()
    assert orm(["abc"], messages=[chat], **TRAINER) == [3]


@pytest.mark.parametrize("answer", ['{"other": 4}', "{}", '{"value": null}', '{"value": [4]}'])
def test_an_answer_that_breaks_the_function_is_not_taken_for_a_wrong_shape(answer):
    def function(completions, **_):  # given messages, it would find no brace and score every answer 0
        return [json.loads(text)["value"].real + 1 if "{" in text else 0 for text in completions]

    reward = as_reward(function, style="trl")
    assert [score.status for score in reward.score(samples(answer))] == ["failed"]
    assert values(reward, samples('{"value": 4}')) == [5]


@pytest.mark.filterwarnings("ignore:.*from now on")
def test_one_batch_may_hold_both_shapes():
    batch = samples("abc", [{"role": "assistant", "content": "abcd"}], "ab")
    assert values(as_reward(hides_its_shape, style="trl"), batch) == [3, 4, 2]


def test_a_function_that_edits_its_messages_changes_no_other_score():
    def erases(prompts, completions, **_):
        for conversation in (*prompts, *completions):
            conversation[0]["content"] = ""
        return [0] * len(completions)

    sample = Sample([{"role": "user", "content": "ab"}], [{"role": "assistant", "content": "abc"}])
    later = as_reward(lambda sample: len(sample.question + sample.text))
    assert values(Cascade([as_reward(erases, style="trl"), later]), [sample]) == [5]


def test_a_shape_can_be_named():
    reward = as_reward(lambda completions, **_: list(map(len, completions)), style="trl", shape="messages")
    assert values(reward, samples("abc")) == [1]


def test_a_missing_column_is_named_and_the_reference_stands_in_only_for_its_own():
    def function(completions, gold, **_):
        return list(map(float, gold))

    with pytest.raises(RewardError, match=r"needs the column 'gold'.*set reference_column"):
        as_reward(function, style="trl").score(samples("a", reference="4"))
    assert values(as_reward(function, style="trl", reference_column="gold"), samples("a", reference="4")) == [
        4
    ]


@pytest.mark.parametrize("result", [[1.0], 1.0, None])
def test_a_wrong_count_is_a_failure(result):
    reward = as_reward(lambda completions, **_: result if len(completions) > 1 else [1], style="trl")
    assert [score.status for score in reward.score(samples("a", "b"))] == ["failed"] * 2


def share_of_total(completions, **_):
    if "stall" in completions:
        time.sleep(60)
    numbers = list(map(float, completions))
    return [value / sum(numbers) for value in numbers]


def test_an_answer_that_breaks_a_batch_fails_alone_and_the_rest_are_still_compared():
    assert values(as_reward(share_of_total, style="trl"), samples("1", "oops", "3")) == [0.25, None, 0.75]


def test_an_answer_that_stalls_a_batch_is_waited_out_once():
    release, calls = threading.Event(), []

    def function(completions, **_):
        calls.append(completions)
        return release.wait() if "stall" in completions else share_of_total(completions)

    reward = as_reward(function, style="trl", timeout=1, on_timeout=-1)
    with pytest.warns(UserWarning, match="cannot be sent to a worker process"):
        assert values(reward, samples("1", "stall", "3")) == [0.25, -1, 0.75]
    release.set()
    assert calls == [["1", "stall", "3"], ["1"], ["stall"], ["3"], ["1", "3"]]


def test_a_slow_function_that_raises_for_any_sample_alone_still_scores_its_batch(monkeypatch):
    monkeypatch.setattr(batches, "SUSPECT_AFTER", 0.0001)
    tried_alone = threading.Event()

    def function(completions, **_):
        if completions == ["3"]:
            tried_alone.set()
        elif len(completions) > 1:
            tried_alone.wait()
        return [float(text) / statistics.stdev(map(float, completions)) for text in completions]

    assert values(as_reward(function, style="trl"), samples("1", "2", "3")) == [1, 2, 3]


def test_processes_share_a_batch_by_whole_groups():
    batch = [Sample(prompt, text) for prompt, text in zip("abab", "1234", strict=True)]
    with as_reward(share_of_total, style="trl", processes=2) as reward:
        assert values(reward, batch) == [1 / 4, 2 / 6, 3 / 4, 4 / 6]
    with as_reward(share_of_total, style="trl", processes=1, timeout=2) as reward:
        assert values(reward, samples("1", "stall", "3")) == [0.25, None, 0.75]


def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    right = solution_str == ground_truth
    return {"score": right * extra_info["points"], "acc": right, "pred": f"{data_source}: {solution_str}"}


def test_a_verl_function_gives_a_score_and_parts_from_verls_rows_and_under_verl():
    reward = as_reward(compute_score, style="verl")
    row = {"data_source": ["d"], "reward_model": [{"ground_truth": "4"}], "extra_info": [{"points": 3}]}
    assert reward(prompts=["p"], completions=[[{"role": "assistant", "content": "4"}]], **row) == [3]
    assert verl_compute_score(reward)("d", "4", "4", {"points": 3}) == {"score": 3, "acc": 1}
    (score,) = reward.score(samples("5", reference="4", info={"points": 3, "data_source": "d"}))
    assert (score.value, score.reason) == (0, "pred = 'd: 5'")


@pytest.mark.parametrize("result", [None, {"acc": 1}, {"score": float("nan")}])
def test_a_verl_result_without_a_number_is_a_failure(result):
    (score,) = as_reward(lambda solution_str, **_: result, style="verl").score(samples("a"))
    assert score.status == "failed"


@pytest.mark.parametrize(
    ("function", "style", "fitting"),
    [
        (reads_text, "sample", "trl"),
        (lambda prompts, completions: 0, "verl", "trl"),
        (compute_score, "sample", "verl"),
        (compute_score, "trl", "verl"),
        (number.function, "trl", "sample"),
    ],
)
def test_a_function_of_another_style_is_refused_with_its_name(function, style, fitting):
    with pytest.raises(RewardError, match=f"Set style='{fitting}'"):
        as_reward(function, style=style)


def test_a_configs_options_are_checked_and_are_for_functions_only(tmp_path):
    for options, problem in [
        ({"path": "tests.support.rewards:number", "timeout": 5}, "already a reward"),
        ({"path": "math:sqrt", "style": "trll"}, "bad 'style'"),
    ]:
        (tmp_path / "r.json").write_text(json.dumps({"type": "python", **options}))
        with pytest.raises(RewardError, match=problem):
            load(tmp_path / "r.json")
