import json
import pickle
import socket

import jsonschema
import pyarrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rl_rewards import Json, RewardError, Route, Sample, load
from rl_rewards.rewards import pattern
from rl_rewards.rewards.json_schema import keywords
from tests.support.pages import audit

PET = {
    "type": "object",
    "required": ["name"],
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}},
}
REX = '{"name": "Rex"}'
DRAFT_7 = "http://json-schema.org/draft-07/schema#"


def score(reply, schema=PET, reference=None, truncated=None, **columns):
    sample = Sample("Who?", reply, reference, info={"schema": schema, **columns}, truncated=truncated)
    (result,) = Json().score([sample])
    assert result.status == "ok" and len(result.reason) < 500, result.reason
    return result


@pytest.mark.parametrize(
    ("reply", "value"),
    [
        (REX, 1),
        ('{"name": "Rex", "age": 7.0, "toy": "ball"}', 1),
        (f"<think>Hm.</think>\nHere:\n```json\n{REX}\n```\nDone.", 1),
        (f"<answer>{REX}</answer>", 1),
        ('{"name": "<answer>1</answer> ```json 1```"}', 1),
        ('```json\n{"name": "a ``` b"}\n```', 1),
        (f"<think>{REX}</think>", 0),
        (f"It is {REX}.", 0),
        (REX + REX, 0),
        ('{"name": "Rex", "age": true}', 0),
        ('{"name": 1, "name": "Rex"}', 0),
        ('{"name": "Rex", "x": [{"a": 1, "\\u0061": 1}]}', 0),
        ('{"name": "Rex", "x": NaN}', 0),
        ('{"name": "Rex", "x": -Infinity}', 0),
        ('{"name": "Rex", "x": 1e999}', 0),
        ('{"name": "Rex",}', 0),
        ("{'name': 'Rex'}", 0),
        ("", 0),
    ],
)
def test_the_reply_must_be_strict_json(reply, value):
    assert score(reply).value == value


def test_a_reply_that_was_cut_off_needs_a_closed_block():
    assert [score(reply, {}, truncated=True).value for reply in ("12", "```json\n12\n```\nThat")] == [0, 1]


NAMES = st.sampled_from(["a", "b", "ab"])
VALUES = st.recursive(
    st.sampled_from([None, True, 0, 1, 2, 1.0, 2.5, "", "a", "ab", "a\nb"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner),
    max_leaves=5,
)


def schemas_around(inner):
    settings_by_keyword = {
        **dict.fromkeys(["anyOf", "oneOf", "allOf", "prefixItems"], st.lists(inner, min_size=1, max_size=2)),
        **dict.fromkeys(["not", "if", "then", "else", "items", "contains", "additionalProperties"], inner),
        **dict.fromkeys(["unevaluatedProperties", "unevaluatedItems"], st.just(False) | inner),
        **dict.fromkeys(["properties", "dependentSchemas"], st.dictionaries(NAMES, inner, max_size=2)),
        "patternProperties": st.dictionaries(st.sampled_from(["^a", "b$"]), inner),
    }
    entry = st.one_of([st.tuples(st.just(key), setting) for key, setting in settings_by_keyword.items()])
    return st.lists(entry, max_size=3).map(dict)


LEAVES = [True, False, {"type": "integer"}, {"pattern": "^a.?b$"}, {"multipleOf": 2}, {"$ref": "#/$defs/a"}]


@settings(max_examples=100, derandomize=True, deadline=None)
@given(schemas_around(st.recursive(st.sampled_from(LEAVES), schemas_around, max_leaves=4)), st.lists(VALUES))
def test_the_replaced_keywords_agree_with_those_of_jsonschema(schema, values):
    schema = {**schema, "$defs": {"a": {"properties": {"a": {"type": "string"}}}}}
    ours = [s.value for s in Json(schema).score([Sample("", json.dumps(value)) for value in values])]
    assert ours == list(map(jsonschema.Draft202012Validator(schema).is_valid, values))


@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        ({"uniqueItems": True}, '[1, true, "1", [0], [false]]', '[{"a": 1, "b": 2}, {"b": 2, "a": 1.0}]'),
        ({"multipleOf": 0.01}, "19.99", "19.999"),
        ({"multipleOf": 0.3}, "3" * 400, "1" + "0" * 400),
        ({"enum": [1]}, "1.0", "true"),
        ({"pattern": r"^\p{Lu}"}, '"Émile"', '"émile"'),
        ({"items": [{"type": "string"}]}, '["a", 1]', "[1]"),
        ({"minimum": 0, "exclusiveMinimum": True}, "1", "0"),
        ({"$ref": "#/components/pet", "components": {"pet": PET}}, REX, "{}"),
        ({"$schema": DRAFT_7, "type": "array", "items": {"$ref": "#"}}, "[[[]]]", "[[1]]"),
        ({"$dynamicAnchor": "t", "type": "array", "items": {"$dynamicRef": "#t"}}, "[[[]]]", "[[1]]"),
        ("{'type': 'object'}", "{}", "[]"),
    ],
    ids=range(11),
)
def test_a_schema_is_read_as_it_stands(schema, right, wrong):
    assert (score(right, schema).value, score(wrong, schema).value) == (1, 0)


STALL = "a" * 5000 + "!"
EVIL = "^(a+)+$"
BRANCH = {"type": "array", "items": {"$ref": "#"}}
EXPENSIVE = {
    "pattern": ({"pattern": EVIL}, json.dumps(STALL), 0),
    "behind $schema": ({"$schema": DRAFT_7, "pattern": EVIL, "items": {"$ref": "#"}}, json.dumps([STALL]), 0),
    "keys": ({"patternProperties": {EVIL: False}}, json.dumps({STALL: 1}), 1),
    "other keys": ({"patternProperties": {EVIL: {}}, "additionalProperties": False}, f'{{"{STALL}": 1}}', 0),
    "unevaluated keys": (
        {"allOf": [{"patternProperties": {EVIL: {}}}], "unevaluatedProperties": False},
        json.dumps({STALL: 1}),
        0,
    ),
    "backtracking": ({"not": {"pattern": r"^(a|aa)+\1(?=b)"}}, json.dumps(STALL), 0),
    "unique items": ({"uniqueItems": True}, json.dumps([{"a": n} for n in range(30_000)]), 1),
    "unevaluated items": ({"contains": True, "unevaluatedItems": False}, json.dumps([0] * 200_000), 1),
    "wrong in anyOf": ({"anyOf": [BRANCH, dict(BRANCH)]}, "[" * 60 + "1" + "]" * 60, 0),
    "right in allOf": ({"allOf": [BRANCH, dict(BRANCH)]}, "[" * 60 + "]" * 60, 1),
    "dynamic": (
        {"$dynamicAnchor": "t", "allOf": [{"items": {"$dynamicRef": "#t"}}] * 2},
        "[" * 60 + "]" * 60,
        0,
    ),
    "deep": ({}, "[" * 400_000 + "]" * 400_000, 0),
    "brackets in a string": ({}, json.dumps("[" * 1000), 1),
    "digits": ({}, "9" * 500_000, 0),
    "long": ({}, json.dumps("a" * 2_000_000), 0),
    "quoted in the reason": ({"type": "integer"}, json.dumps(STALL), 0),
    "open strings": ({}, '["\\' * 300_000, 0),
}


@pytest.mark.timeout(30)
@pytest.mark.parametrize("name", EXPENSIVE)
def test_no_reply_stalls_the_check(name, monkeypatch):
    monkeypatch.setattr(keywords, "MAX_STEPS", 5000)
    monkeypatch.setattr(pattern, "MAX_CPU_SECONDS", 0.05)
    schema, reply, value = EXPENSIVE[name]
    assert score(reply, schema).value == value


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ("{broken", "Expecting"),
        ("[1]", "is an object"),
        ({"type": "text"}, r"at \$.type"),
        ({"$schema": 1}, "string"),
        ({"properties": {"a": {"pattern": "("}}}, "pattern"),
        ({"properties": {"a": {"$ref": "#/$defs/none"}}}, "not inside"),
        ({"$ref": "#/title", "title": "Pet"}, "not of type"),
        ({"$ref": "#"}, "back to itself"),
        ({"$defs": {"a": {"anyOf": [{"type": "null"}, {"not": {"$ref": "#/$defs/a"}}]}}}, "back to itself"),
    ],
)
def test_a_broken_schema_is_an_error_that_names_the_row_whatever_the_reply(schema, cause):
    with pytest.raises(RewardError, match=rf"id 7 and the prompt 'Who\?'.*{cause}"):
        score("", schema, id=7)
    with pytest.raises(RewardError, match=f"bad 'schema'.*{cause}"):
        Json(schema)


def test_nothing_is_fetched(tmp_path):
    (tmp_path / "pet.json").write_text(json.dumps(PET))
    with socket.create_server(("127.0.0.1", 0)) as server:
        for url in (f"http://127.0.0.1:{server.getsockname()[1]}/pet", (tmp_path / "pet.json").as_uri()):
            with pytest.raises(RewardError, match="Nothing is fetched"):
                score(REX, {"$ref": url})
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize("through_pandas", [False, True])
def test_schemas_and_references_survive_arrow(through_pandas):
    other = {"properties": {"name": {"const": "x"}, "const": {"minimum": 1}}, "additionalProperties": False}
    rows = [{"schema": PET, "answer": {"name": "Rex"}}, {"schema": other, "answer": {"const": 2}}]
    table = pyarrow.Table.from_pylist(rows)
    rows = table.to_pandas().to_dict("records") if through_pandas else table.to_pylist()
    for row, right in zip(rows, (REX, '{"const": 2}'), strict=True):
        assert score(right, row["schema"], row["answer"]).value == 1
    assert score('{"age": 1}', rows[1]["schema"]).value == 0
    assert score("1", {"const": None}).value == 0


@pytest.mark.parametrize(
    "reference", [{"a": 1, "b": [True]}, '{"b": [true], "a": 1}', "{'a': 1, 'b': [True]}"]
)
def test_a_reference_must_be_equalled_as_a_value(reference):
    replies = ('{"b": [true], "a": 1.0}', '{"a": true, "b": [true]}', '{"a": 1, "b": [1]}', '{"a": 1}')
    assert [score(reply, None, reference).value for reply in replies] == [1, 0, 0, 0]


def test_rows_that_cannot_be_scored():
    assert Json()(prompts=["?"], completions=[REX], schema=[None]) == [None]
    with pytest.raises(RewardError, match="schema_str"):
        Json()(prompts=["?"], completions=[REX])
    with pytest.raises(RewardError, match=r"Who.*'Rex' is not JSON"):
        score(REX, PET, "Rex")
    with pytest.raises(RewardError, match=r"Who.*does not fit the schema"):
        score(REX, PET, {"age": 7})
    with pytest.raises(RewardError, match=r"Who.*'yaml'.*Route"):
        score(REX, schema_type="yaml")
    routed = Route("schema_type", {"json": Json()}, default="skip")
    columns = {"schema_str": [json.dumps(PET)] * 2, "schema_type": ["json", "yaml"]}
    assert routed(prompts=["a", "b"], completions=[REX] * 2, **columns) == [1, None]


def test_the_setting_comes_before_the_row_and_pickles(tmp_path):
    (tmp_path / "reward.yaml").write_text("{type: json, schema: {type: object, required: [name]}}")
    reward = pickle.loads(pickle.dumps(load(tmp_path / "reward.yaml")))
    assert reward(prompts=["?"] * 2, completions=[REX, "1"], schema=[{"type": "integer"}] * 2) == [1, 0]


def test_a_row_may_want_the_json_in_a_tool_call():
    def parsed(arguments, name="save"):
        call = {"type": "function", "function": {"name": name, "arguments": f'{{"pet": {arguments}}}'}}
        return [{"role": "assistant", "content": "", "tool_calls": [call]}]

    def hermes(arguments):
        return f'<tool_call>{{"name": "save", "arguments": {{"pet": {arguments}}}}}</tool_call>'

    row = {"response_mode": "tool_call", "tool_name": "save", "tool_payload_key": "pet"}
    twice = '{"name": 1, "name": "Rex"}'
    assert [score(reply, **row).value for reply in (parsed(REX), hermes(REX))] == [1, 1]
    wrong = (REX, parsed(REX, "drop"), parsed("{}"), hermes(REX) * 2, parsed(twice), hermes(twice))
    assert [score(reply, **row).value for reply in wrong] == [0] * 6

    untyped = (
        "<function=save>\n<parameter=name>\n7\n</parameter>\n<parameter=age>\n7\n</parameter>\n</function>"
    )
    assert score(f"<tool_call>\n{untyped}\n</tool_call>", response_mode="tool_call").value == 1


@pytest.mark.parametrize("columns", [{}, {"response_mode": "tool_call", "tool_payload_key": "pet"}])
def test_the_audit_shows_what_a_schema_alone_pays_for(tmp_path, columns):
    rows = [{"prompt": f"Pet {n}", "schema_str": json.dumps(PET), **columns} for n in range(6)]
    shape_only = audit(tmp_path, Json(), rows)
    assert shape_only["passed"] and "no content: as good as a right answer on 6 of 6" in shape_only["stdout"]
    with_references = audit(tmp_path, Json(), [{**row, "answer": REX} for row in rows])
    assert with_references["passed"] and not with_references["notes"]
    assert audit(tmp_path, Json({"type": "object"}), rows)["found"] == {"empty_json"}
