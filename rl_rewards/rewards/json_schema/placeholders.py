"""The audit's cheat on a schema: a value of the right shape with no content."""

from typing import Any

from rl_rewards.rewards.json_schema.values import MAX_DEPTH

_MAX_PLACEHOLDERS = 1000


class Placeholders:
    """Builds a value that says nothing and fits the common keywords of a schema."""

    def __init__(self, root: Any) -> None:
        self._root = root
        self._count = 0

    def value_for(self, schema: Any, depth: int = 0) -> Any:
        self._count += 1
        if not isinstance(schema, dict) or self._count > _MAX_PLACEHOLDERS or depth > MAX_DEPTH:
            return None
        if "const" in schema or schema.get("enum"):
            return schema["const"] if "const" in schema else schema["enum"][0]
        if "$ref" in schema:
            target = self._root
            for key in schema["$ref"].split("/")[1:]:
                target = target.get(key) if isinstance(target, dict) else None
            return self.value_for(target, depth + 1)
        branches = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")
        if branches and "type" not in schema:
            return self.value_for(branches[0], depth + 1)

        kind = schema.get("type", "object")
        kind = kind[0] if isinstance(kind, list) else kind
        if kind == "object":
            properties = schema.get("properties", {})
            return {key: self.value_for(properties.get(key), depth + 1) for key in schema.get("required", ())}
        if kind == "array":
            length = min(int(schema.get("minItems", 0)), _MAX_PLACEHOLDERS)
            return [self.value_for(schema.get("items"), depth + 1) for _ in range(length)]
        if kind == "string":
            return "x" * min(int(schema.get("minLength", 0)), _MAX_PLACEHOLDERS)
        if kind in ("integer", "number"):
            return schema.get("minimum", schema.get("maximum", 1))
        return False if kind == "boolean" else None
