"""From the columns of a trainer's call to samples."""

from collections.abc import Mapping, Sequence, Sized
from dataclasses import replace
from typing import Any

from rl_rewards.chat.policy import Policy
from rl_rewards.core.notices import warn_of_template
from rl_rewards.core.sample import Sample, Text
from rl_rewards.core.tree import Tree
from rl_rewards.errors import UsageError


def trainer_samples(
    tree: Tree, prompts: Sequence[Text], completions: Sequence[Text], columns: Mapping[str, Any]
) -> list[Sample]:
    """`columns` are all of the call's other arguments, `log_metric` among them."""
    if isinstance(prompts, str) or isinstance(completions, str):
        raise UsageError("prompts and completions must be lists, with one entry a sample")
    # As lists, because a pandas Series is indexed by its labels, not by position.
    per_sample = {key: list(values) for key, values in columns.items() if _is_column(values)}
    for key, values in {"prompts": prompts, **per_sample}.items():
        if len(values) != len(completions):
            raise UsageError(f"'{key}' has {len(values)} entries for {len(completions)} completions")
    shared = {key: value for key, value in columns.items() if isinstance(value, str | int | float)}
    if (state := columns.get("trainer_state")) is not None:
        shared["step"] = state.global_step
    reader = tree.column_reader()
    samples = [
        reader.sample(prompt, completion, {key: values[row] for key, values in per_sample.items()} | shared)
        for row, (prompt, completion) in enumerate(zip(prompts, completions, strict=True))
    ]
    if policy := _policy(columns.get("log_metric")):
        samples = [_as_generated(sample, policy) for sample in samples]
        if policy.template_error and all(node.reward.prefill is None for node in tree):
            warn_of_template(tree.reward, policy.template_error)
    return samples


def _policy(log_metric: Any) -> Policy | None:
    """TRL passes neither its tokenizer nor its template, but `log_metric` is a method of the trainer."""
    trainer = getattr(log_metric, "__self__", None)
    processor = getattr(trainer, "processing_class", None)
    if not hasattr(processor, "apply_chat_template"):
        return None
    options = getattr(trainer, "chat_template_kwargs", None) or {}
    return Policy(processor, {"chat_template": getattr(trainer, "chat_template", None), **options})


def _as_generated(sample: Sample, policy: Policy) -> Sample:
    ids = sample.info.get("completion_ids")
    completion = policy.as_generated(sample.prompt, sample.completion, ids if isinstance(ids, list) else [])
    return replace(sample, completion=completion, prefill=policy.prefill(sample.prompt))


def _is_column(values: Any) -> bool:
    return isinstance(values, Sized) and not isinstance(values, str | bytes | Mapping)
