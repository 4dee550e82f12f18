"""All that is read from TRL's trainer, which knows the groups, the template and where a reply was cut off.

TRL passes none of that to a reward function, so the trainer is found through the call.
"""

import sys
import uuid
from collections.abc import Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

from rl_rewards.chat.tags import Tags
from rl_rewards.chat.tokenizers import Policy
from rl_rewards.plain import widen_floats
from rl_rewards.runtime.ranks import process_rank

# One of these methods of the trainer is running while it calls a reward function.
_CALLING_METHODS = (
    "_calculate_rewards",
    "_calculate_rewards_from_functions",
    "_compute_rewards_per_func",
    "_generate_and_score_completions",
    "run",
    "_run",
)
_STOP_SETTINGS = ("stop", "stop_strings", "stop_token_ids")


class TrlTrainer:
    """A trainer during one call of a reward function.

    Args:
        trainer: The trainer or, under `AsyncGRPOTrainer`, its rollout loop.
        variables: The local variables of its methods that led to the call.
    """

    def __init__(self, trainer: Any, variables: Mapping[str, Any]) -> None:
        self._trainer, self._variables = trainer, variables
        self._config = getattr(trainer, "args", None) or getattr(trainer, "config", None)
        self._processor = getattr(trainer, "processing_class", None) or getattr(trainer, "tokenizer", None)
        self._tokenizer = getattr(self._processor, "tokenizer", self._processor)

    def policy(self, tags: Tags) -> Policy | None:
        # ms-swift renders prompts with templates of its own, and restores what they open.
        if self.is_swift or not hasattr(self._processor, "apply_chat_template"):
            return None
        template = getattr(self._trainer, "chat_template", None)
        options = {"chat_template": template, **(self._setting("chat_template_kwargs") or {})}
        return Policy(self._processor, options, tags)

    @property
    def is_online_dpo(self) -> bool:
        return any(cls.__name__ == "OnlineDPOTrainer" for cls in type(self._trainer).__mro__)

    @property
    def is_swift(self) -> bool:
        """Whether it is ms-swift's subclass of TRL's trainer."""
        return any(cls.__module__.startswith("swift.") for cls in type(self._trainer).__mro__)

    @property
    def is_evaluating(self) -> bool:
        """This is how GRPO and RLOO tell. OnlineDPO and AsyncGRPO call rewards only to train."""
        if self.is_online_dpo or _is_async_loop(self._trainer):
            return False
        return not getattr(getattr(self._trainer, "model", None), "training", True)

    @property
    def normalizes_each_reward(self) -> bool:
        """Whether it trains by GDPO, where a function's None gives an advantage of 0 for that function."""
        return self._setting("multi_objective_aggregation") == "normalize_then_sum"

    @property
    def parses_replies(self) -> bool:
        """Whether the trainer takes the tool calls out of a reply's text."""
        has_parser = any(
            getattr(self._tokenizer, name, None) for name in ("response_template", "response_schema")
        )
        return has_parser and not self.is_online_dpo

    @property
    def has_other_rewards(self) -> bool:
        """TRL leaves a sample out only if every reward function returns None for it."""
        functions = [
            *getattr(self._trainer, "reward_funcs", ()),
            *getattr(self._trainer, "_env_reward_types", ()),
        ]
        return len(functions) > 1

    def groups(self, count: int, call_number: int) -> list[str] | None:
        """Return a name for each sample's group that all ranks agree on, and that no other call shares."""
        if _is_async_loop(self._trainer):
            return [uuid.uuid4().hex] * count  # It scores one group in each call.
        if getattr(self._trainer, "dynamic_num_samples", False):
            return None  # One of ms-swift's rollouts may give any number of samples.
        # A function of the user's may pass on only some of the samples, whose positions then say nothing.
        if len(self._variables.get("completions", range(count))) != count:
            return None
        step = getattr(getattr(self._trainer, "state", None), "global_step", 0)
        first = process_rank() * count
        if self.is_online_dpo:  # It lists each prompt's first reply, and then each one's second.
            numbers = [first // 2 + position % (count // 2) for position in range(count)]
        else:
            size = getattr(self._trainer, "num_generations", None)
            if self.is_evaluating:
                size = getattr(self._trainer, "num_generations_eval", None) or size
            if not size:
                return None
            numbers = [(first + position) // size for position in range(count)]
        return [f"step {step}, call {call_number}, group {number}" for number in numbers]

    def was_truncated(self, ids: Sequence[int]) -> bool | None:
        """Tell whether generation stopped at the token limit, or return None if that cannot be known."""
        end_ids = self._end_ids()
        if not ids or not end_ids or self.is_swift:  # ms-swift passes the reason as a column.
            return None
        if ids[-1] in end_ids:
            return False
        limit = self._setting("max_completion_length") or self._setting("max_new_tokens")
        if limit and len(ids) >= limit:
            return True
        if getattr(self._trainer, "rollout_func", None):
            return None  # The user's own generation may stop for any reason.
        # Short of the limit, a stop string has ended the reply, or else the end of the model's context.
        generation = self._setting("generation_kwargs") or {}
        return not any(generation.get(name) for name in _STOP_SETTINGS)

    def policy_tokens(self, ids: Sequence[int]) -> int | None:
        """Return how many of a completion's tokens the policy wrote, if the trainer shows that."""
        if _is_async_loop(self._trainer):  # It leaves the tools' results out of the ids.
            return len(ids)
        if self.is_swift:
            return None
        if self.is_online_dpo:  # It pads the ids after the end token.
            end_ids = self._end_ids()
            return next((count for count, token in enumerate(ids, 1) if token in end_ids), len(ids))
        all_ids, masks = self._variables.get("completion_ids_list"), self._variables.get("tool_mask_list")
        for own_ids, mask in zip(all_ids or (), masks or (), strict=False):
            if own_ids is ids:
                return int(sum(mask))
        return None

    def with_exact_floats(self, columns: Mapping[str, Any]) -> dict[str, Any]:
        """Undo the rounding error with which a data set hands out a float32 column: 0.1 as 0.10000000149."""
        dataset = getattr(self._trainer, "eval_dataset" if self.is_evaluating else "train_dataset", None)
        features = getattr(dataset, "features", None)
        exact = dict(columns)
        for field in features.arrow_schema if features else ():
            # In Arrow's names, "float" has 32 bits.
            if field.name in columns and str(field.type) in ("float", "list<item: float>"):
                exact[field.name] = list(map(_shortest_decimals, columns[field.name]))
        return exact

    def _end_ids(self) -> set[int]:
        ids = [*getattr(self._trainer, "eos_token_ids", ())]
        ids += [getattr(self._tokenizer, name, None) for name in ("eos_token_id", "pad_token_id")]
        return {token for token in ids if token is not None}

    def _setting(self, name: str) -> Any:
        return getattr(self._trainer, name, None) or getattr(self._config, name, None)


def _shortest_decimals(cell: Any) -> Any:
    """Read a float32 that has become a Python float. A transform may have put anything else there."""
    import numpy  # The trainer has imported it already.

    if isinstance(cell, list):
        return list(map(_shortest_decimals, cell))
    is_float32 = isinstance(cell, float) and float(numpy.float32(cell)) == cell
    return widen_floats(numpy.float32(cell)) if is_float32 else cell


def find_trainer(columns: Mapping[str, Any]) -> TrlTrainer | None:
    """Return the trainer that makes a call with these arguments, or None if it comes from elsewhere."""
    # GRPO and RLOO pass a method of the trainer, OnlineDPO only its state, and AsyncGRPO nothing of itself.
    trainer = getattr(columns.get("log_metric"), "__self__", None)
    state = columns.get("trainer_state")
    variables: dict[str, Any] = {}
    for frame in _method_frames():
        owner = frame.f_locals.get("self")
        if trainer is None and _is_calling_trainer(owner, state):
            trainer = owner
        if trainer is not None and owner is trainer:
            variables = {**frame.f_locals, **variables}
    return None if trainer is None else TrlTrainer(trainer, variables)


def _is_calling_trainer(owner: Any, state: Any) -> bool:
    if state is None:
        return _is_async_loop(owner)
    attributes = getattr(owner, "__dict__", {})
    return attributes.get("state") is state and "reward_funcs" in attributes


def _is_async_loop(owner: Any) -> bool:
    return any(cls.__name__.endswith("AsyncRolloutLoop") for cls in type(owner).__mro__)


def _method_frames() -> Iterator[FrameType]:
    """Yield the running methods of every thread, because TRL may call a reward from another."""
    for innermost in sys._current_frames().values():
        frame: FrameType | None = innermost
        while frame:
            code = frame.f_code
            if code.co_varnames[:1] == ("self",) and code.co_name in _CALLING_METHODS:
                yield frame
            frame = frame.f_back
