"""A template that opens the thinking, and a reply that is cut off inside it."""

import json
from types import SimpleNamespace

import pytest

from rl_rewards import Format, RemoteReward, RewardError, Sample, Sum, Verifier, as_reward
from rl_rewards.trainers import openrlhf_reward_func, verl_compute_score
from tests.support.commands import COMMAND, run
from tests.support.policy import Trainer, byte_tokenizer, tiny_policy
from tests.support.rewards import Slow, values
from tests.support.server import chatml, serve_command
from tests.support.templates import assistant, call, render, template, tool, user

ASKED = [user("What is 6 * 9?")]
CUT = "So the answer is 54. Let me check"
WHOLE = f"{CUT}.</think>The answer is 54."


def tokenizer_with(name, *special):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = template(name)
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    tokenizer.add_tokens(list(special), special_tokens=True)
    return tokenizer


def seen_by_reward(trainer, completion, generated):
    reward = Slow(lambda sample: 0)
    ids = trainer.processing_class.encode(generated)
    reward(prompts=[ASKED], completions=[completion], completion_ids=[ids], log_metric=trainer.log_metric)
    return reward.seen[0]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["GRPO", "RLOO"])
def test_a_real_step_needs_no_setting(name, tmp_path):
    import torch
    import trl
    from datasets import Dataset

    tokenizer = byte_tokenizer()
    tokenizer.chat_template = template("deepseek_r1_distill")
    replies = [tokenizer.encode(CUT), [*tokenizer.encode(WHOLE), tokenizer.eos_token_id]]
    width = len(replies[1])
    padded = torch.tensor([reply + [tokenizer.pad_token_id] * (width - len(reply)) for reply in replies])
    sizes = {"num_generations": 2, "per_device_train_batch_size": 2, "max_completion_length": width}
    config = getattr(trl, f"{name}Config")(
        tmp_path, use_cpu=True, bf16=False, max_steps=1, logging_steps=1, save_strategy="no", **sizes
    )
    trainer = getattr(trl, f"{name}Trainer")(
        tiny_policy(tmp_path / "policy"),
        reward_funcs=Verifier(),
        args=config,
        train_dataset=Dataset.from_list([{"prompt": ASKED, "answer": "54"}] * 2),
        processing_class=tokenizer,
    )
    trainer.model.generate = lambda input_ids, **_: torch.cat([input_ids, padded], dim=1)
    trainer.train()
    assert list(trainer._logs["rewards"]["verifier"]) == [0, 1]


def test_verl_is_told_by_the_setting():
    compute_score = verl_compute_score(Verifier(prefill="<think>"))
    assert [compute_score("math", text, "54")["score"] for text in (CUT, WHOLE)] == [0, 1]


@pytest.mark.parametrize("prefill", [None, "<think>"])
@pytest.mark.parametrize("with_prompts", [True, False])
def test_openrlhf_shows_it(prefill, with_prompts):
    prompt = "<｜begin▁of▁sentence｜>" + render("deepseek_r1_distill", ASKED, True).removeprefix("<s>")
    reward_func = openrlhf_reward_func(Sum({"a": Verifier(), "f": Format()}, prefill=prefill))
    end = "<｜end▁of▁sentence｜>"
    queries = [prompt + text for text in (CUT, WHOLE + end, f"<think>{WHOLE}{end}")]
    assert reward_func(queries, [prompt] * 3 if with_prompts else None, ["54"] * 3)["rewards"] == [0, 2, 1]


def test_a_prompt_that_turns_thinking_off_outranks_the_setting():
    prompt = render("qwen3", ASKED, True) + "<think>\n\n</think>\n\n"
    reward_func = openrlhf_reward_func(Verifier(prefill="<think>"))
    assert reward_func([f"{prompt}54<|im_end|>"], [prompt], ["54"])["rewards"] == [1]


@pytest.mark.parametrize(("thinking", "expected"), [(True, 0), (False, 1)])
def test_the_trainers_template_and_options_outrank_the_setting(thinking, expected):
    trainer = Trainer(
        byte_tokenizer(),
        chat_template=template("qwen3_5_think"),
        chat_template_kwargs={"enable_thinking": thinking},
    )
    for reward in (Verifier(), Verifier(prefill="<think>"), Verifier(prefill="")):
        columns = {"answer": ["54"], "log_metric": trainer.log_metric}
        assert reward(prompts=[ASKED], completions=[[assistant(CUT)]], **columns) == [expected]


@pytest.mark.parametrize(
    ("source", "prefill"),
    [
        ("{{ messages[0].content }} A: <think>\nOkay,", "<think>\nOkay,"),
        ("Use <think> tags. {{ messages[0].content }} A:", ""),
    ],
)
def test_other_templates(source, prefill):
    assert seen_by_reward(Trainer(byte_tokenizer(), chat_template=source), "4", "4").prefill == prefill


def test_a_template_that_cannot_be_rendered_is_refused_unless_the_setting_stands_in():
    trainer = Trainer(byte_tokenizer(), chat_template="{{ raise_exception('no tools given') }}")
    call = {"prompts": [ASKED], "completions": [CUT], "answer": ["54"], "log_metric": trainer.log_metric}
    with pytest.raises(RewardError, match=r'no tools given.*prefill="<think>"'):
        Verifier()(**call)
    assert Sum([Verifier(prefill="<think>")])(**call) == [0]


def test_tags_that_decoding_dropped_are_restored():
    trainer = Trainer(tokenizer_with("mistral_medium_3_5", "[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]"))
    for text in (f"[THINK]{CUT}", f"[THINK]{CUT}[/THINK]52", "[TOOL_CALLS]f[ARGS]{}"):
        ids = trainer.processing_class.encode(text)
        stripped = trainer.processing_class.decode(ids, skip_special_tokens=True)
        assert "[" not in stripped
        assert seen_by_reward(trainer, [assistant(stripped)], text + "<|im_end|>").text == text


def test_an_empty_thought_that_the_parser_dropped_was_still_closed():
    trainer = Trainer(tokenizer_with("deepseek_r1_distill"))
    assert seen_by_reward(trainer, [assistant("54")], "\n</think>\n\n54").final_text == "54"
    assert seen_by_reward(trainer, [assistant("54")], "54").final_text == ""


@pytest.mark.parametrize(
    ("name", "written", "final"),
    [("nemotron_3_nano", CUT, ""), ("nemotron_3_nano", f"</think>{CUT}", CUT), ("qwen3", CUT, CUT)],
)
def test_a_later_turn_is_opened_if_the_template_does_so(name, written, final):
    earlier = [assistant(reasoning_content="Hm", tool_calls=[call("f")]), tool("1")]
    generated = render(name, [*ASKED, *earlier], True).removeprefix(render(name, ASKED, True)) + written
    sample = seen_by_reward(Trainer(tokenizer_with(name)), [*earlier, assistant(CUT)], generated)
    assert sample.final_text == final


def test_a_log_metric_of_another_kind_is_left_alone():
    for log_metric in (lambda *_: None, Trainer(SimpleNamespace()).log_metric):
        columns = {"answer": ["54"], "log_metric": log_metric}
        assert Verifier(prefill="<think>")(prompts=[ASKED], completions=[CUT], **columns) == [0]


@pytest.mark.parametrize("whole", [WHOLE, [assistant(WHOLE)], f"{CUT}assistantfinal54"])
@pytest.mark.parametrize("reward", [Verifier, lambda: as_reward(len_of_answer, processes=1)])
def test_a_reply_with_no_tags_is_refused_once_another_has_closed_unopened_thinking(reward, whole):
    cut, closed, empty = (Sample("q", text, 54) for text in (CUT, whole, " "))
    with reward() as fresh, pytest.raises(RewardError, match=r'--prefill.*prefill="<think>"'):
        fresh.score([cut, closed])
    with reward() as later:
        assert None not in values(later, [closed, empty])
        with pytest.raises(RewardError, match="may be a draft"):
            later.score([cut])


def len_of_answer(sample):
    return len(sample.final_text)


def test_nothing_is_refused_where_nothing_is_in_doubt():
    assert values(Verifier(), [Sample("q<think>", WHOLE, 54), Sample("q", "54", 54)]) == [1, 1]
    both = [Sample("q", WHOLE, 54), Sample("q", CUT, 54)]
    assert values(Sum([Verifier(prefill="<think>")]), both) == [1, 0]
    assert values(Sum([Verifier(prefill="")]), both) == [1, 1]
    assert values(as_reward(lambda solution_str, **_: 1, style="verl"), both) == [1, 1]


@pytest.mark.parametrize("prompt", ["User: Use <think> </think>. 6 * 9?\nAssistant:", chatml("6 * 9?")])
def test_a_stray_closing_tag_stops_no_trainer_that_shows_the_whole_prompt(prompt):
    replies = [" So.</think> 54", " 54"]
    queries = [f"{prompt}{reply}<|im_end|>" for reply in replies]
    assert openrlhf_reward_func(Verifier())(queries, [prompt] * 2, ["54"] * 2)["rewards"] == [1, 1]
    log_metric = Trainer(byte_tokenizer()).log_metric
    assert Verifier()([prompt] * 2, replies, answer=["54"] * 2, log_metric=log_metric) == [1, 1]


def test_verl_needs_the_setting_unless_only_another_trainers_functions_read_the_reply():
    for reward in (
        Verifier(),
        Sum([Verifier(prefill=""), Format()]),
        RemoteReward("http://127.0.0.1:9", "native"),
    ):
        with pytest.raises(RewardError, match='set prefill=""'):
            verl_compute_score(reward)
    own = Sum([as_reward(lambda solution_str, **_: 1, style="verl")])
    assert verl_compute_score(own)("d", CUT, "54")["score"] == 1


@pytest.mark.parametrize("command", [["score"], ["audit"], ["compare", "format"]], ids=lambda c: c[0])
def test_the_commands_refuse_such_a_file_in_any_order_and_take_one_flag(command, tmp_path):
    replies = [CUT] * 100 + [WHOLE]
    rows = [{"prompt": f"q{n}", "completion": text, "answer": "54"} for n, text in enumerate(replies)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    arguments = [*COMMAND, *command, "verifier", tmp_path / "rows.jsonl"]
    refused = run(*arguments)
    assert (refused.returncode, "--prefill" in refused.stderr) == (2, True)
    told = run(*arguments, "--prefill", "<think>", check=True)
    if command == ["score"]:
        assert [json.loads(line)["score"] for line in told.stdout.splitlines()] == [0] * 100 + [1]


def test_the_server_takes_the_flag_too(tmp_path):
    body = {"samples": [{"prompt": "q", "completion": text, "reference": "54"} for text in (CUT, WHOLE)]}
    with serve_command(tmp_path, "verifier", "--prefill", "<think>") as server:
        assert [score["score"] for score in server.request("/v1/rewards", body)[1]["scores"]] == [0, 1]
