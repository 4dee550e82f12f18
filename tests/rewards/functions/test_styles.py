"""Functions written for TRL and verl give what they give when called directly."""

import asyncio
import json
import statistics
import threading
import time
from functools import partial

import pytest
import trl.rewards

from rl_rewards import Cascade, RewardError, Route, Sample, Sum, Tolerate, as_reward, load
from rl_rewards.rewards.functions import trl_style
from rl_rewards.server.options import Options
from rl_rewards.server.service import Service
from rl_rewards.trainers import openrlhf_reward_func, swift_reward, verl_compute_score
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
        async with serving(as_reward(TRLS[name](), style="trl", shape="messages")) as client:
            return await client.rewards(rollouts(*(("2 + 2?", text, "$4$") for text in TEXTS)))

    assert asyncio.run(call()) == TRLS[name]()(**COLUMNS)


@pytest.mark.slow
def test_trls_own_functions_from_a_config_on_a_plain_file(tmp_path):
    parts = {
        "think": {
            "type": "python",
            "path": "trl.rewards:think_format_reward",
            "style": "trl",
            "shape": "messages",
        },
        "accuracy": {
            "type": "python",
            "path": "trl.rewards:accuracy_reward",
            "style": "trl",
            "shape": "messages",
            "timeout": 100,
        },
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
@pytest.mark.parametrize("options", [{}, {"on_timeout": -1}], ids=["threads", "process"])
def test_an_answer_that_stalls_trls_own_function_harms_no_other(options, monkeypatch):
    monkeypatch.setattr(trl_style, "SUSPECT_AFTER", 0.001)
    texts = ["\\boxed{4}", "\\boxed{5^{5^{5^{5^5}}}}", "\\boxed{\\frac{8}{2}}"]  # it gives up on the tower
    with as_reward(trl.rewards.accuracy_reward, style="trl", shape="messages", **options) as reward:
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


@pytest.mark.parametrize(("function", "shape"), [(reads_messages, "messages"), (reads_text, "text")])
def test_completions_come_in_the_shape_that_is_set(function, shape):
    batch = samples("abc", [{"role": "assistant", "content": "abcd"}], "ab")
    reward = as_reward(function, style="trl", shape=shape)
    assert values(reward, batch) == [3, 4, 2]
    chat = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "abc"}]
    assert swift_reward(reward)()(["abc"], messages=[chat]) == [3]


def test_trls_call_needs_no_shape_and_passes_the_completions_as_they_are():
    assert as_reward(reads_text, style="trl")(prompts=["p"], completions=["content"]) == [7]
    chat = [{"role": "assistant", "content": "abc"}]
    assert Sum([as_reward(reads_messages, style="trl")])(prompts=["p"], completions=[chat]) == [3]


@pytest.mark.parametrize(
    "use",
    [
        lambda reward: Tolerate(reward).score(samples("abc")),
        swift_reward,
        verl_compute_score,
        openrlhf_reward_func,
        lambda reward: Service(reward, Options()),
    ],
)
def test_every_other_caller_needs_the_shape(use):
    with pytest.raises(RewardError, match='Set shape="messages"'):
        use(Sum([as_reward(reads_messages, style="trl")]))


def test_the_commands_ask_for_the_shape(tmp_path):
    (tmp_path / "mine.py").write_text("def length(completions, **_): return list(map(len, completions))")
    (tmp_path / "r.yaml").write_text("{type: python, path: 'mine:length', style: trl}")
    row = json.dumps({"prompt": "p", "completion": "c"})
    for command in ("score", "audit"):
        result = run(*COMMAND, command, "r.yaml", "-", input=row, cwd=tmp_path)
        assert (result.returncode, "needs `shape`" in result.stderr) == (2, True)
    assert "only TRL can call" in run(*COMMAND, "check", "r.yaml", cwd=tmp_path, check=True).stdout


def test_a_function_that_edits_its_messages_changes_no_other_score():
    def erases(prompts, completions, **_):
        for conversation in (*prompts, *completions):
            conversation[0]["content"] = ""
        return [0] * len(completions)

    sample = Sample([{"role": "user", "content": "ab"}], [{"role": "assistant", "content": "abc"}])
    later = as_reward(lambda sample: len(sample.question + sample.text))
    assert values(Cascade([as_reward(erases, style="trl", shape="messages"), later]), [sample]) == [5]


def test_a_missing_column_is_named_and_the_reference_stands_in_only_for_its_own():
    def function(completions, gold, **_):
        return list(map(float, gold))

    with pytest.raises(RewardError, match=r"needs the column 'gold'.*set reference_column"):
        as_reward(function, style="trl", shape="text").score(samples("a", reference="4"))
    assert values(
        as_reward(function, style="trl", shape="text", reference_column="gold"), samples("a", reference="4")
    ) == [4]


@pytest.mark.parametrize("result", [[1.0], 1.0, None])
def test_a_wrong_count_is_a_failure(result):
    reward = as_reward(
        lambda completions, **_: result if len(completions) > 1 else [1], style="trl", shape="text"
    )
    assert [score.status for score in reward.score(samples("a", "b"))] == ["failed"] * 2


def share_of_total(completions, **_):
    if "stall" in completions:
        time.sleep(60)
    numbers = list(map(float, completions))
    return [value / sum(numbers) for value in numbers]


def test_an_answer_that_breaks_a_batch_fails_alone_and_the_rest_are_still_compared():
    assert values(as_reward(share_of_total, style="trl", shape="text"), samples("1", "oops", "3")) == [
        0.25,
        None,
        0.75,
    ]


def test_an_answer_that_stalls_a_batch_is_waited_out_once():
    release, calls = threading.Event(), []

    def function(completions, **_):
        calls.append(completions)
        return release.wait() if "stall" in completions else share_of_total(completions)

    reward = as_reward(function, style="trl", shape="text", timeout=1)
    assert values(reward, samples("1", "stall", "3")) == [0.25, None, 0.75]
    release.set()
    assert calls == [["1", "stall", "3"], ["1"], ["stall"], ["3"], ["1", "3"]]


def test_a_slow_function_that_raises_for_any_sample_alone_still_scores_its_batch(monkeypatch):
    monkeypatch.setattr(trl_style, "SUSPECT_AFTER", 0.0001)
    tried_alone = threading.Event()

    def function(completions, **_):
        if completions == ["3"]:
            tried_alone.set()
        elif len(completions) > 1:
            tried_alone.wait()
        return [float(text) / statistics.stdev(map(float, completions)) for text in completions]

    assert values(as_reward(function, style="trl", shape="text"), samples("1", "2", "3")) == [1, 2, 3]


def test_processes_share_a_batch_by_whole_groups():
    batch = [Sample(prompt, text) for prompt, text in zip("abab", "1234", strict=True)]
    with as_reward(share_of_total, style="trl", shape="text", processes=2) as reward:
        assert values(reward, batch) == [1 / 4, 2 / 6, 3 / 4, 4 / 6]
    with as_reward(share_of_total, style="trl", shape="text", processes=1, timeout=2) as reward:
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


def test_verls_reward_kwargs_are_refused_if_the_function_would_miss_them():
    def with_bonus(data_source, solution_str, ground_truth, extra_info=None, bonus=0.0):
        return 1 + bonus

    def with_any(solution_str, **kwargs):
        return 1 + kwargs.get("bonus", 0)

    for function in (with_bonus, with_any):
        unbound = verl_compute_score(Sum([as_reward(function, style="verl")]))
        with pytest.raises(RewardError, match=r"takes bonus.*functools\.partial"):
            unbound("sums", "4", "4", bonus=0.5)
        assert unbound("sums", "4", "4", reward_router_address="127.0.0.1:1")["score"] == 1

        bound = verl_compute_score(as_reward(partial(function, bonus=0.5), style="verl"))
        assert bound("sums", "4", "4") == {"score": 1.5}
