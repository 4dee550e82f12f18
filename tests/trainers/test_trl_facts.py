"""What real steps of TRL's trainers tell a reward: groups, truncation, the format, tools and environments."""

import asyncio
import itertools
import json
import multiprocessing
import queue
import threading

import pytest

from rl_rewards import (
    Finished,
    Format,
    Gate,
    Length,
    Log,
    Normalize,
    RewardError,
    Sum,
    Tolerate,
    ToolCalls,
    Verifier,
    as_reward,
)
from tests.support.commands import COMMAND, run
from tests.support.docs import examples, runs_example
from tests.support.policy import CHATML, byte_tokenizer, tiny_policy
from tests.support.rewards import Slow
from tests.support.scripted import END, scripted_trainer, tool_call
from tests.support.templates import template, user

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

ROWS = [{"prompt": [user("How many?")], "answer": "18"}] * 2


def rewards_of(trainer):
    trainer.train()
    (rewards,) = trainer._logs["rewards"].values()
    return list(rewards)


def in_turn(*replies):
    return lambda position, text: replies[position % len(replies)]


class Desk:
    state_attributes = ("opened",)
    tickets = itertools.count(1000)

    def reset(self, **row):
        self.opened, self.lock, self.key = [], threading.Lock(), "secret-key"
        return f" Ticket {next(self.tickets)}."

    def read(self, size: int) -> str:
        """Read a file.

        Args:
            size: Its length.
        """
        self.opened.append(size)
        return "x" * size


def reads_then_answers(*sizes):
    def script(position, text):
        has_read = "</tool_response>" in text.rpartition("Ticket")[2]
        return f"It is 18.{END}" if has_read else tool_call("read", f'{{"size": {sizes[position]}}}')

    return script


def test_rollouts_whose_prompts_differ_are_one_group(tmp_path):
    script = in_turn(f"18{END}", f"17{END}", f"17{END}", f"17{END}")
    trainer = scripted_trainer(
        tmp_path, Normalize(Verifier(), scale=False), ROWS, script, extras={"environment_factory": Desk}
    )
    # The two rows are equal, and still make two groups.
    assert rewards_of(trainer) == [0.5, -0.5, 0, 0]
    assert trainer.state.log_history[0]["rewards/normalize/rate/flat_groups"] == 0.5


@pytest.mark.parametrize("name", ["GRPO", "RLOO"])
def test_evaluation_has_its_own_size_of_group_and_no_two_calls_share_one(name, tmp_path):
    seen = Slow(lambda sample: 0)
    sizes = {"num_generations_eval": 4, "per_device_eval_batch_size": 4}
    trainer = scripted_trainer(tmp_path, seen, ROWS, in_turn(f"18{END}"), name=name, eval_rows=ROWS, **sizes)
    trainer.train()
    trainer.evaluate()
    groups = [sample.group for sample in seen.seen]
    assert [len(list(members)) for _, members in itertools.groupby(groups)] == [2, 2, 4, 4]
    assert len(set(groups)) == 4


def test_a_function_that_passes_on_some_samples_does_not_group_them_by_position(tmp_path):
    seen = Slow(lambda sample: 0)

    def all_but_the_first(prompts, completions, completion_ids, log_metric, **_):
        return [
            0,
            *seen(prompts[1:], completions[1:], completion_ids=completion_ids[1:], log_metric=log_metric),
        ]

    scripted_trainer(tmp_path, all_but_the_first, ROWS, in_turn(f"18{END}")).train()
    assert [(sample.group, sample.truncated) for sample in seen.seen] == [(None, False)] * 3


@pytest.mark.parametrize("name", ["GRPO", "RLOO"])
def test_a_cut_off_reply_is_known_whatever_the_data_set_says(name, tmp_path):
    cut = "He starts with 12, so he has 18"
    script = in_turn(f"{cut}0.", f"He has 18.{END}", f"\\boxed{{18}} {cut}", f"\\boxed{{18}}{END}")
    parts = {"correct": Verifier(), "whole": Gate(Finished(), Verifier(), otherwise=0)}
    rows = [row | {"finish_reason": "length"} for row in ROWS]
    reward = Sum(parts, weights={"whole": 10})
    trainer = scripted_trainer(tmp_path, reward, rows, script, name=name, max_completion_length=len(cut))
    assert rewards_of(trainer) == [0, 11, 1, 11]
    logs = trainer.state.log_history[0]
    assert logs["rewards/sum/rate/truncated"] == logs["completions/clipped_ratio"] == 0.5


def test_a_stop_string_is_no_cut(tmp_path):
    stop = {"generation_kwargs": {"stop_strings": ["</answer>"]}, "max_completion_length": 30}
    trainer = scripted_trainer(tmp_path, Finished(), ROWS, in_turn("<answer>18</answer>", "x" * 30), **stop)
    assert rewards_of(trainer) == [1, 0, 1, 0]


def test_length_counts_the_policys_tokens_as_trl_does(tmp_path):
    script = reads_then_answers(100, 200, 300, 400)
    length = Length(1000, buffer=1000)
    trainer = scripted_trainer(
        tmp_path, length, ROWS, script, extras={"environment_factory": Desk}, max_completion_length=700
    )
    penalties = rewards_of(trainer)
    assert penalties == pytest.approx([-trainer.state.log_history[0]["completions/mean_length"] / 1000] * 4)


def test_plain_tools(tmp_path):
    def add(a: int, b: int) -> int:
        """Add.

        Args:
            a: One number.
            b: Another.
        """
        return a + b

    def script(position, text):
        if text.endswith("</tool_response><|im_end|>\n<|im_start|>assistant\n"):
            return ("It is 18." if ">\n18\n<" in text else "It is 17.") + END
        return tool_call("add", f'{{"a": 12, "b": {5 + position % 2}}}')

    calls = ToolCalls(reference_column="calls")
    rows = [row | {"calls": '[{"name": "add", "arguments": {"a": 12, "b": 6}}]'} for row in ROWS]
    reward = Sum([Verifier(), calls, Finished()])
    assert rewards_of(scripted_trainer(tmp_path, reward, rows, script, extras={"tools": [add]})) == [
        1,
        3,
        1,
        3,
    ]


def bytes_read(sample):
    return sum(sample.environment.opened)


def bytes_read_in_trls_style(environments, **_):
    return [sum(environment.opened) for environment in environments]


@pytest.mark.parametrize("processes", [0, 1])
def test_a_reward_reads_the_environment_and_its_log_scores_the_same(processes, tmp_path):
    parts = [
        as_reward(bytes_read, processes=processes),
        as_reward(bytes_read_in_trls_style, style="trl", shape="messages", processes=processes),
    ]
    log = tmp_path / "log.jsonl"
    with Log(Sum(parts), log) as reward:
        script = reads_then_answers(1, 2, 3, 4)
        trainer = scripted_trainer(tmp_path, reward, ROWS, script, extras={"environment_factory": Desk})
        assert rewards_of(trainer) == [2, 4, 6, 8]
    assert "secret-key" not in log.read_text()

    (tmp_path / "own.py").write_text("def bytes_read(sample):\n    return sum(sample.environment.opened)\n")
    (tmp_path / "own.yaml").write_text(
        "type: normalize\nscale: false\nreward: {type: python, path: 'own.py:bytes_read'}"
    )
    again = run(*COMMAND, "score", tmp_path / "own.yaml", log, check=True).stdout.splitlines()
    assert [json.loads(line)["score"] for line in again] == [-0.5, 0.5, -0.5, 0.5]


def chatml_with(reply):
    """ChatML whose assistant writes this, in Jinja."""
    return CHATML.replace("{{ message.content }}", reply + "{{ message.content }}")


THINKS = chatml_with(
    "{% if message.reasoning_content %}<ponder>{{ message.reasoning_content }}</ponder>{% endif %}"
)
OPENS = CHATML + "{% if add_generation_prompt %}<ponder>\n{% endif %}"
CALLS = chatml_with("{% for call in message.tool_calls %}<use>{{ call.function | tojson }}</use>{% endfor %}")


@pytest.mark.parametrize(("source", "opening"), [(THINKS, "<ponder>"), (OPENS, "")], ids=["writes", "opens"])
def test_unknown_thinking_is_refused_until_tags_name_it(source, opening, tmp_path):
    script = in_turn(f"{opening}It is 18.{END}", f"{opening}Hm</ponder>It is 18.{END}")

    def rewards(reward):
        return rewards_of(scripted_trainer(tmp_path, reward, ROWS, script, chat_template=source))

    with pytest.raises(RewardError, match=r"cannot read the thinking.*<ponder>.*tags"):
        rewards(Verifier())
    assert rewards(Sum([Verifier(), Format()], tags={"thinking": "ponder"})) == [0, 2, 0, 2]
    assert rewards(Finished()) == [1] * 4


def test_an_unknown_call_is_refused_only_if_a_reward_depends_on_it(tmp_path):
    script = in_turn(f'<use>{{"name": "f", "arguments": {{}}}}</use>{END}', f"It is 18.{END}")

    def rewards(reward):
        rows = [row | {"calls": "[]"} for row in ROWS]
        return rewards_of(scripted_trainer(tmp_path, reward, rows, script, chat_template=CALLS))

    with pytest.raises(RewardError, match=r"cannot read the call.*<use>.*tags"):
        rewards(ToolCalls(reference_column="calls"))
    assert rewards(ToolCalls(reference_column="calls", tags={"call": "use"})) == [0, 1, 0, 1]
    assert rewards(Verifier()) == [0, 1, 0, 1]


def test_the_rollout_loop_of_async_grpo(tmp_path):
    """The loop's own code generates and scores. Only the requests to vLLM are scripted."""
    from accelerate import PartialState
    from datasets import Dataset
    from trl import AsyncGRPOConfig
    from trl.trainer.async_grpo_trainer import AsyncRolloutLoop, TurnRecord

    PartialState()
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = template("qwen3_5_think")
    replies = itertools.cycle([f"Hm</think>It is 18.{END}", "It is 18. Let me"])

    class Scripted(AsyncRolloutLoop):
        async def _run_loops(self, stop_event):
            loops = [self._generate_loop(stop_event), self._score_loop(stop_event)]
            tasks = list(map(asyncio.create_task, loops))
            while len(seen.seen) < 4 and not any(task.done() for task in tasks):
                await asyncio.sleep(0.01)
            for task in tasks:
                task.result() if task.done() else task.cancel()

        async def generate_one_turn(self, prompt_ids):
            ids = tokenizer.encode(next(replies))
            return TurnRecord(prompt_ids, ids, [0.0] * len(ids))

    seen = Slow(lambda sample: len(sample.final_text))
    config = AsyncGRPOConfig(tmp_path, use_cpu=True, bf16=False, num_generations=2, score_centering=False)
    shared = [multiprocessing.Value("i", 0), multiprocessing.Value("d", 1e9), multiprocessing.Value("d", 0)]
    channels = [multiprocessing.Event(), queue.Queue(), queue.Queue()]
    arguments = [config, "m", Dataset.from_list(ROWS), [seen], tokenizer, [tokenizer.eos_token_id]]
    Scripted(*arguments, queue.Queue(), *shared, *channels)._run()

    first, second, third, _ = seen.seen[:4]
    assert first.group == second.group != third.group
    assert {(sample.truncated, sample.final_text) for sample in seen.seen} == {
        (False, "It is 18."),
        (True, ""),
    }


@runs_example("guides/agent.md")
def test_the_guide_trains(example, tmp_path, monkeypatch):
    from datasets import Dataset
    from trl import GRPOConfig

    monkeypatch.chdir(tmp_path)
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = template("qwen3")
    tokenizer.save_pretrained(model := tiny_policy(tmp_path / "policy"))
    config = GRPOConfig("out", use_cpu=True, bf16=False, max_steps=1, max_completion_length=4)
    data = Dataset.from_list([{"prompt": [user("Leave it at 21.")], "start": 21, "answer": 21}])
    names = {"model": model, "config": config, "data": data}
    exec(next(block.code for block in examples("guides/agent.md") if block.language == "python"), names)
    exec(example, names)
    assert names["trainer"].state.log_history[0]["rewards/sum/parts/reached"] == 1


class Scored(Desk):
    def get_reward(self):
        return 1.0


def number_in(sample):
    return float(sample.final_text.split()[0])


def test_beside_an_environments_own_reward_a_masked_sample_neither_wins_nor_loses(tmp_path):
    script = in_turn(*(f"{text}{END}" for text in ("-3", "-2", "oops", "-1")))
    extras = {"environment_factory": Scored}
    trainer = scripted_trainer(
        tmp_path, Tolerate(as_reward(number_in)), ROWS, script, extras=extras, num_generations=4
    )
    trainer.train()
    first, *middle, last = trainer._logs["advantages"]
    assert (middle, first) == (pytest.approx([0, 0], abs=1e-3), pytest.approx(-last))


def test_gdpo_is_refused_for_one_sum_and_equalled_by_the_config_that_the_error_names(tmp_path):
    replies = ["1 a", "5 bbbb", "2 cc", "2 d", "7 eeeeeeee", "7 f", "7 gg", "0 hhh"]
    size = as_reward(lambda sample: len(sample.final_text) / 100, name="size")

    def advantages(reward, **settings):
        script = in_turn(*(reply + END for reply in replies))
        sizes = {"num_generations": 4, "per_device_train_batch_size": 8}
        trainer = scripted_trainer(tmp_path, reward, ROWS, script, **sizes, **settings)
        trainer.train()
        return list(trainer._logs["advantages"])

    gdpo = {"multi_objective_aggregation": "normalize_then_sum"}
    with pytest.raises(RewardError, match=r"turns GDPO off.*Normalize\(Sum.*scale_rewards='none'"):
        advantages(Sum([as_reward(number_in), size]), **gdpo)
    theirs = advantages([as_reward(number_in), size], reward_weights=[1, 0.5], **gdpo)
    parts = {"number": Normalize(as_reward(number_in)), "size": Normalize(size)}
    ours = advantages(Normalize(Sum(parts, weights={"size": 0.5}), by="batch"), scale_rewards="none")
    # TRL adds 0.0001 to each standard deviation, and we do not.
    assert ours == pytest.approx(theirs, abs=0.01)
    assert max(theirs) > 1
