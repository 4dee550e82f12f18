"""From a request's JSON to samples. Every error names the field."""

import json
from typing import Any

from rl_rewards.core.sample import Sample
from rl_rewards.errors import UsageError, excerpt, suggest
from rl_rewards.server.json_size import outgrows
from rl_rewards.server.options import Options
from rl_rewards.server.refusal import Refusal
from rl_rewards.trainers.reader import NO_LABEL, RolloutReader

_SAMPLE_FIELDS = ("prompt", "completion", "reference", "group", "info", "prefill")
_GROWTH, _MIN_ROOM_MB = 2, 64  # what parsing may take: this many times --max-body-mb


def read_openrlhf(body: bytearray, reader: RolloutReader, options: Options) -> list[Sample]:
    data = _object_with("query", body, options)
    alone = isinstance(data["query"], str)
    queries = _texts("query", [data["query"]] if alone else data["query"])
    prompts = _texts("prompts", _column(data, "prompts", "", len(queries), alone))
    labels = _column(data, "labels", NO_LABEL, len(queries), alone)
    samples = []
    for position, row in enumerate(zip(queries, prompts, labels, strict=True)):
        try:
            samples.append(reader.read(*row))
        except UsageError as error:
            raise UsageError(f"query[{position}]: {error}") from None
    return samples


def read_native(body: bytearray, reader: RolloutReader, options: Options) -> list[Sample]:
    items = _object_with("samples", body, options)["samples"]
    if not isinstance(items, list):
        raise _wrong("samples", "a list of objects", items)
    samples = []
    for position, item in enumerate(items):
        try:
            samples.append(reader.complete(_sample(item)))
        except UsageError as error:
            raise UsageError(f"samples[{position}]: {error}") from None
    return samples


def _object_with(field: str, body: bytearray, options: Options) -> dict[str, Any]:
    """`field` has the samples, which are counted before any is read."""
    room = max(_GROWTH * options.max_body_mb, _MIN_ROOM_MB)
    if outgrows(body, room << 20):
        raise Refusal(
            413,
            f"the body has so many values that they would take over {room} MB. "
            "Raise --max-body-mb, or send fewer samples a request.",
        )
    try:
        data = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"the body is not valid JSON ({error}). Send an object with '{field}'.") from None
    if not isinstance(data, dict):
        raise _wrong("the body", f"a JSON object with '{field}'", data)
    if field not in data:
        raise UsageError(f"'{field}' is missing; the body has {excerpt(list(data))}")
    if isinstance(data[field], list) and (count := len(data[field])) > options.max_queue:
        raise Refusal(413, f"{count} samples in one request are over --max-queue {options.max_queue}")
    return data


def _column(data: dict[str, Any], field: str, default: str, count: int, alone: bool) -> list[Any]:
    values = data.get(field)
    if values is None:
        return [default] * count
    if alone and not (isinstance(values, list) and len(values) == 1):
        return [values]
    if not isinstance(values, list):
        raise _wrong(field, "a list with one entry for each query", values)
    if len(values) != count:
        raise UsageError(f"{field} has {len(values)} entries, but query has {count}")
    return values


def _texts(field: str, values: Any) -> list[str]:
    if not isinstance(values, list):
        raise _wrong(field, "a list of strings", values)
    for position, value in enumerate(values):
        if not isinstance(value, str):
            raise _wrong(f"{field}[{position}]", "a string", value)
    return values


def _sample(item: Any) -> Sample:
    if not isinstance(item, dict):
        raise _wrong("a sample", "an object with 'prompt' and 'completion'", item)
    for field in item.keys() - _SAMPLE_FIELDS:
        choices = suggest(field[:40], _SAMPLE_FIELDS)
        raise UsageError(f"unknown field {excerpt(field, 40)}; other columns go in 'info'. {choices}")
    for field in ("prompt", "completion"):
        if field not in item:
            raise UsageError(f"'{field}' is missing")
    group, info = item.get("group"), item.get("info")
    if not isinstance(info, dict | None):
        raise _wrong("info", "an object", info)
    if isinstance(group, dict):
        raise _wrong("group", "a string, a number or a list", group)
    if isinstance(group, list):  # a tuple, before it became JSON
        group = json.dumps(group)
    if not isinstance(prefill := item.get("prefill"), str | None):
        raise _wrong("prefill", "a string", prefill)
    return Sample(
        item["prompt"], item["completion"], item.get("reference"), group, info or {}, prefill=prefill
    )


def _wrong(field: str, expected: str, value: Any) -> UsageError:
    return UsageError(f"{field} must be {expected}, not {excerpt(value, 80)}")
