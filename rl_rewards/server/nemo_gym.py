"""NeMo Gym's contract for a resources server: `POST /verify`, and the other routes that its agents call."""

import hashlib
from collections.abc import Mapping
from statistics import fmean
from typing import Any

from rl_rewards.chat.layouts import read_text, why_incomplete
from rl_rewards.core.columns import ColumnReader
from rl_rewards.core.sample import POLICY_TOKENS
from rl_rewards.core.score import Score, walk_parts
from rl_rewards.errors import UsageError, excerpt
from rl_rewards.server.bodies import Request, parse_object
from rl_rewards.server.options import Options
from rl_rewards.trainers.reader import RolloutReader

_PARAMETERS = "responses_create_params"


def read_verify(columns: ColumnReader, body: bytearray, reader: RolloutReader, options: Options) -> Request:
    data = parse_object("response", body, options)
    parameters, response = _object(data, _PARAMETERS), _object(data, "response")
    output = response.get("output")
    if not isinstance(parameters.get("input"), str | list) or not isinstance(output, list):
        raise UsageError(f"{_PARAMETERS}.input and response.output must be lists of items")
    prompt, completion = read_text(parameters, "prompt"), read_text({"output": output}, "completion")

    row = {name: value for name, value in data.items() if name not in (_PARAMETERS, "response")}
    row[_PARAMETERS] = {"tools": parameters.get("tools")}
    ids = [token for item in output for token in item.get("generation_token_ids") or ()]
    if ids:  # Only a training run has them.
        row |= {"completion_ids": ids, POLICY_TOKENS: len(ids)}
    truncated = why_incomplete(response) == "max_output_tokens"
    sample, missing = columns.sample(prompt, completion, row, truncated=truncated)
    key = b"nemo_gym" + hashlib.sha256(body).digest()
    return Request(key, [reader.add_references(sample)], reader.with_references(missing), data)


def verify_reply(request: Request, score: Score, value: float | None) -> dict[str, Any]:
    """Echo the request with its reward. `value` is None for a sample that is to be left out."""
    parts = {path: part.value for path, part in walk_parts(score) if part.value is not None}
    reply = {**(request.fields or {}), "reward": value or 0.0, "mask_sample": value is None, "parts": parts}
    if value is None:
        reply |= {"failure_kind": f"rl_rewards:{score.status}", "failure_reason": score.reason}
    return reply


async def acknowledge_session(options: Options, body: bytearray) -> dict[str, Any]:
    """Answer `/seed_session` or `/close_session`. We keep no state for a rollout."""
    session = parse_object(None, body, options).get("resources_session_id")
    return {} if session is None else {"resources_session_id": session}


async def aggregate_metrics(options: Options, body: bytearray) -> dict[str, Any]:
    replies = parse_object(None, body, options).get("verify_responses")
    try:
        rewards = [float(reply["reward"]) for reply in replies or () if not reply.get("mask_sample")]
    except (AttributeError, KeyError, TypeError, ValueError):
        raise UsageError("verify_responses must be a list of replies from /verify") from None
    metrics = {"mean/reward": fmean(rewards)} if rewards else {}
    return {"agent_metrics": metrics, "key_metrics": metrics}


def _object(data: Mapping[str, Any], field: str) -> Mapping[str, Any]:
    if not isinstance(data.get(field), Mapping):
        raise UsageError(f"{field} must be an object, not {excerpt(data.get(field), 80)}")
    return data[field]
