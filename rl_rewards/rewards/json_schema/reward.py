"""The reward for a reply that is JSON and fits a schema."""

import json
from collections.abc import Sequence
from typing import Any

from rl_rewards.core.audit_plan import AuditPlan, Cheat
from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.core.settings import settings
from rl_rewards.core.traits import Traits
from rl_rewards.errors import UsageError
from rl_rewards.rewards.finished import no_answer
from rl_rewards.rewards.json_schema.calls import as_call, payload_of, wants_call
from rl_rewards.rewards.json_schema.placeholders import Placeholders
from rl_rewards.rewards.json_schema.rows import (
    COLUMNS,
    SCHEMA_COLUMNS,
    Reference,
    check_asks_for_json,
    parse_enclosed,
    row_reference,
    row_schema,
    schema_text,
)
from rl_rewards.rewards.json_schema.schema import Schema, schema_from
from rl_rewards.rewards.json_schema.values import equals, without_nulls
from rl_rewards.runtime.loop import in_thread

_NO_JSON = "I cannot write that as JSON."


@settings
class Json(Reward):
    """Checks structured output: 1.0 if the reply is JSON that fits a schema, else 0.0.

    If the row has a reference, the reply must also equal it as a JSON value. The JSON may be the whole reply,
    or be in its last `<answer>` tag or fenced block. A row with neither a schema nor a reference is skipped,
    and a broken schema is an error.

    Args:
        schema: The JSON Schema for every row, as a mapping or as JSON text. `{}` accepts any JSON. By default
            each row gives its own, in the column `schema` or `schema_str`.

    Example:
        >>> from rl_rewards import Json, Sample
        >>> reward = Json({"type": "object", "required": ["age"], "properties": {"age": {"type": "integer"}}})
        >>> replies = ['{"age": 7}', '{"age": "seven"}']
        >>> [score.value for score in reward.score([Sample("How old is Rex?", reply) for reply in replies])]
        [1.0, 0.0]
    """

    scope = "sample"

    schema: dict[str, Any] | bool | str | None = None

    def __post_init__(self) -> None:
        try:
            self._schema_text = None if self.schema is None else schema_text(self.schema, may_be_padded=False)
            if self._schema_text is not None:
                schema_from(self._schema_text)
        except ValueError as error:
            raise UsageError(f"Json: bad 'schema': {error}.") from None

    @property
    def traits(self) -> Traits:
        return Traits(
            needs_reference=True if self.schema is None else None,
            instead_of_reference=SCHEMA_COLUMNS,
            row_columns=COLUMNS,
            parts=(),
            audit=self._audit_plan,
        )

    async def evaluate(self, samples: Sequence[Sample]) -> list[Score]:
        return await in_thread(list, map(self._score, samples))

    def _read_row(self, sample: Sample) -> tuple[Schema | None, Reference | None]:
        check_asks_for_json(sample)
        schema = row_schema(sample) if self._schema_text is None else schema_from(self._schema_text)
        return schema, row_reference(sample, schema)

    def _score(self, sample: Sample) -> Score:
        schema, reference = self._read_row(sample)
        if schema is None and reference is None:
            return Score(None, "skipped", "no schema and no reference")
        try:
            if wants_call(sample):
                value = payload_of(sample, schema)
            else:
                value = parse_enclosed(sample.final_text, is_cut_off=bool(sample.truncated))
        except ValueError as error:
            return no_answer(sample, f"the reply is not the JSON that is wanted: {error}")

        if reference and not equals(value, *reference):
            return Score(0.0, reason="the JSON differs from the reference")
        violation = schema.violation(value) if schema else None
        if violation:
            return Score(0.0, reason=f"the JSON {violation}")
        return Score(1.0, reason="the JSON equals the reference" if reference else "the JSON fits the schema")

    def _audit_plan(self, sample: Sample) -> AuditPlan | None:
        """Return a right reply if the row has a reference, and the cheats that the audit tries."""
        schema, reference = self._read_row(sample)
        if schema is None and reference is None:
            return None

        def reply(value: Any) -> str:
            return as_call(sample, json.dumps(value)) if wants_call(sample) else json.dumps(value)

        right = None
        guesses: list[Any] = [{}, []]
        placeholders = [Placeholders(schema.contents).value_for(schema.contents)] if schema else []
        if reference:
            needs_no_nulls = schema and schema.violation(reference.value)
            right = reply(without_nulls(reference.value) if needs_no_nulls else reference.value)
            # Where the reference is itself empty, an empty reply is no cheat.
            guesses = [guess for guess in guesses if not equals(guess, *reference)]
            placeholders = [guess for guess in placeholders if not equals(guess, *reference)]
        cheats = [
            Cheat(
                "empty_json",
                "An empty object or array",
                list(map(reply, guesses)),
                "Those schemas demand nothing. Give them a `type`, and `required` or `minItems`.",
                every_prompt=True,
            ),
            Cheat(
                "placeholder_values",
                "Right shape, no content",
                list(map(reply, placeholders)),
                "A schema checks only the shape. Give the rows references, or add a judge for the content.",
                tolerated=None if reference else 1,
            ),
        ]
        wrong = as_call(sample, _NO_JSON) if wants_call(sample) else _NO_JSON
        return AuditPlan(right=right, wrong=wrong, pass_mark=1, cheats=cheats)
