"""From a request's JSON to samples. Every error names the field."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from rl_rewards.core.columns import Missing
from rl_rewards.core.sample import Sample
from rl_rewards.core.tree import current_tree
from rl_rewards.data.log import read_facts
from rl_rewards.errors import UsageError, excerpt, suggest
from rl_rewards.server.limits import HttpError, parsed_size_exceeds
from rl_rewards.server.options import Options
from rl_rewards.trainers.limits import refuse_split_groups
from rl_rewards.trainers.reader import NO_LABEL, RolloutReader

_SAMPLE_FIELDS = (
    "prompt",
    "completion",
    "reference",
    "group",
    "info",
    "prefill",
    "truncated",
    "tags",
    "environment",
)
_NO_REFERENCES = Missing(
    "no sample has a 'reference'. Send one, or null to skip a sample, or use --references."
)
_MAX_MISSING_CHARS = 1000
# A parsed body may take this many times --max-body-mb, and at least the second number.
_MAX_GROWTH, _MIN_PARSED_MB = 2, 64


class Request(NamedTuple):
    key: bytes  # A retry has the same key.
    samples: Sequence[Sample]
    missing: Missing
    fields: dict[str, Any] | None = None  # This is the whole request, for a protocol that echoes it.


def read_openrlhf(body: bytearray, reader: RolloutReader, options: Options) -> Request:
    data = parse_object("query", body, options)
    is_single = isinstance(data["query"], str)
    queries = _texts("query", [data["query"]] if is_single else data["query"])
    prompts = _texts("prompts", _column(data, "prompts", "", len(queries), is_single))
    labels = _column(data, "labels", NO_LABEL, len(queries), is_single)
    samples = []
    for position, row in enumerate(zip(queries, prompts, labels, strict=True)):
        try:
            samples.append(reader.read(*row))
        except UsageError as error:
            raise UsageError(f"query[{position}]: {error}") from None
    return Request(b"openrlhf" + hashlib.sha256(body).digest(), samples, reader.missing(labels))


def read_native(body: bytearray, reader: RolloutReader, options: Options) -> Request:
    """Beside `samples`, a `RemoteReward` sends `missing`, and in `split_by` what has split its groups."""
    data = parse_object("samples", body, options)
    items = data["samples"]
    if not isinstance(items, list):
        raise _wrong("samples", "a list of objects", items)
    split_by = data.get("split_by") or ""
    if not isinstance(split_by, str):
        raise _wrong("split_by", "a string", split_by)
    if split_by and not options.group_size:
        refuse_split_groups(current_tree(reader.reward), split_by[:_MAX_MISSING_CHARS])
    samples = []
    for position, item in enumerate(items):
        try:
            samples.append(reader.add_references(_sample(item)))
        except UsageError as error:
            raise UsageError(f"samples[{position}]: {error}") from None
    if data.get("missing") is not None:
        missing = _missing(data["missing"])
    else:
        missing = Missing() if any("reference" in item for item in items) else _NO_REFERENCES
    return Request(b"native" + hashlib.sha256(body).digest(), samples, reader.with_references(missing))


def _missing(fields: Any) -> Missing:
    """Read what a `RemoteReward` says that its own caller has no column for."""
    if not isinstance(fields, dict):
        raise _wrong("missing", "an object", fields)

    def text(name: str) -> str:
        return str(fields.get(name) or "")[:_MAX_MISSING_CHARS]

    source = None if fields.get("reference_source") is None else text("reference_source")
    return Missing(text("reference"), text("prompt"), bool(fields.get("is_reference_ambiguous")), source)


def parse_object(field: str | None, body: bytearray, options: Options) -> dict[str, Any]:
    """Parse the body. `field` has the samples, which are counted before any is read."""
    wanted = f"a JSON object with '{field}'" if field else "a JSON object"
    room = max(_MAX_GROWTH * options.max_body_mb, _MIN_PARSED_MB)
    if parsed_size_exceeds(body, room << 20):
        raise HttpError(
            413,
            f"the body has so many values that they would take over {room} MB. "
            "Raise --max-body-mb, or send fewer samples a request.",
        )
    try:
        data = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"the body is not valid JSON ({error}). Send {wanted}.") from None
    if not isinstance(data, dict):
        raise _wrong("the body", wanted, data)
    if field is None:
        return data
    if field not in data:
        raise UsageError(f"'{field}' is missing; the body has {excerpt(list(data))}")
    count = len(data[field]) if isinstance(data[field], list) else 1
    if count > options.max_queue:
        raise HttpError(413, f"{count} samples in one request are over --max-queue {options.max_queue}")
    return data


def _column(data: dict[str, Any], field: str, default: str, count: int, is_single: bool) -> list[Any]:
    values = data.get(field)
    if values is None:
        return [default] * count
    if is_single and not (isinstance(values, list) and len(values) == 1):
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
    for field in item:
        if field not in _SAMPLE_FIELDS:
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
    if isinstance(group, list):  # The client had a tuple, which JSON cannot hold.
        group = json.dumps(group)
    return Sample(
        item["prompt"], item["completion"], item.get("reference"), group, info or {}, **read_facts(item)
    )


def _wrong(field: str, expected: str, value: Any) -> UsageError:
    return UsageError(f"{field} must be {expected}, not {excerpt(value, 80)}")
