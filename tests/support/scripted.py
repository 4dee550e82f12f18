"""TRL's real trainers on a tiny model, with only the generated tokens chosen by the test."""

from tests.support.policy import byte_tokenizer, tiny_policy
from tests.support.templates import template

END = "<|im_end|>"


def tool_call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>{END}'


def scripted_trainer(
    folder, reward, rows, script, *, name="GRPO", chat_template=None, eval_rows=None, extras=None, **settings
):
    """`script` takes a rollout's position in the batch and its text so far, and returns the next turn."""
    import trl
    from datasets import Dataset

    tokenizer = byte_tokenizer()
    tokenizer.chat_template = chat_template or template("qwen3")

    class Scripted(getattr(trl, f"{name}Trainer")):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            turns = [script(position, tokenizer.decode(ids)) for position, ids in enumerate(prompt_ids)]
            ids = [tokenizer.encode(turn)[: self.max_completion_length] for turn in turns]
            if name != "GRPO":
                return ids
            return (ids, None) if trl.__version__ == "1.6.0" else (ids, None, None)

    defaults = {"num_generations": 2, "per_device_train_batch_size": 4, "max_completion_length": 400}
    defaults |= {"max_steps": 1, "logging_steps": 1, "save_strategy": "no", "shuffle_dataset": False}
    return Scripted(
        tiny_policy(folder / "policy"),
        reward_funcs=reward,
        args=getattr(trl, f"{name}Config")(folder / "out", use_cpu=True, bf16=False, **defaults | settings),
        train_dataset=Dataset.from_list(rows),
        eval_dataset=eval_rows and Dataset.from_list(eval_rows),
        processing_class=tokenizer,
        **extras or {},
    )
