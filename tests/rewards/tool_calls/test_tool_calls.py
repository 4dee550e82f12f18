import itertools
import json
import random

import pytest

from rl_rewards import Route, Sample, ToolCalls, Verifier, load
from rl_rewards.errors import UsageError
from rl_rewards.rewards.tool_calls.matching import pair_in_any_order, pair_in_order
from tests.support.pages import audit
from tests.support.templates import assistant, call, generated, tool, user

A, B, C = ({"name": "f", "arguments": {"x": x}} for x in (1, 2, 3))
OTHER = {"name": "g", "arguments": {}}
BROKEN = '<tool_call>{"name": </tool_call>'


def hermes(*calls):
    return "\n".join(c if isinstance(c, str) else f"<tool_call>{json.dumps(c)}</tool_call>" for c in calls)


def score(reply, reference, info=None, **settings):
    return ToolCalls(**settings).score([Sample("q", reply, reference, info=info or {})])[0]


def with_x(value):
    return {"name": "f", "arguments": {"x": value}}


OPENAI = [{"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}]
FORMS = {
    "calls": ([A], {}),
    "one call": (A, {}),
    "BFCL": ([{"f": {"x": [0, 1], "y": ["", 2]}}], {}),
    "BFCL, padded": ([{"f": {"x": [1], "y": None}, "g": None}], {}),
    "BFCL, as text": ('[{"f": {"x": [1]}}]', {}),
    "Python": (["f(x=1)"], {}),
    "xLAM": (None, {"answers": json.dumps([A])}),
    "ToolRL": ('<think>Hm.</think>\n<tool_call>\n{"name": "f", "parameters": {"x": 1}}\n</tool_call>', {}),
    "OpenAI's calls": (OPENAI, {}),
    "OpenAI's message": ({"role": "assistant", "content": None, "tool_calls": OPENAI}, {}),
    "OpenAI's messages": ([assistant(tool_calls=OPENAI), tool("3"), assistant("3", tool_calls=None)], {}),
    "LangChain's": ([{"name": "f", "args": {"x": 1}, "id": "1", "type": "tool_call"}], {}),
    "a padded schema": ([A], {"tools": [{"name": "f", "parameters": {"properties": {}, "required": None}}]}),
    "padded arguments": ([{"name": "f", "arguments": {"x": 1, "y": None}}], {}),
    "NeMo Gym": (None, {"expected_action": {"type": "function_call", "name": "f", "arguments": '{"x": 1}'}}),
    "NeMo Gym's batch": (None, {"expected_action": {"type": "function_call_batch", "calls": [A]}}),
}


@pytest.mark.parametrize(("reference", "info"), FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("match", ["exact", "bfcl"])
def test_rows_as_data_sets_store_them(reference, info, match):
    assert [score(hermes(c), reference, info, match=match).value for c in (A, B)] == [1, 0]


@pytest.mark.parametrize(
    "reference",
    [[], "[]", assistant("Hello"), {"type": "message", "content": "Hi"}, "<response>Hi</response>"],
)
def test_no_call_is_wanted(reference):
    replies = ("Hello", hermes(A), BROKEN, "<think>Hm")
    assert [score(reply, reference, partial=True).value for reply in replies] == [1, 0, 0, 0]


@pytest.mark.parametrize("reference", [None, "", float("nan")])
def test_a_missing_reference_is_skipped(reference):
    assert score(hermes(A), reference).status == "skipped"


@pytest.mark.parametrize(
    "reference",
    ["42", "#### 42", 7, [{"f": {"x": 1}}], [{}], BROKEN, [A] * 257, [{"name": "f", "params": {"x": 1}}]],
    ids=range(8),
)
def test_an_unreadable_reference_is_an_error(reference):
    with pytest.raises(UsageError, match="cannot read the expected calls"):
        score("", reference)


@pytest.mark.parametrize(
    ("made", "share"),
    [
        ((B, A), 1),
        ((A,), 1 / 2),
        ((A, C), 1 / 2),
        ((A, A), 1 / 2),
        ((A, OTHER), 1 / 3),
        ((A, BROKEN), 1 / 3),
        ((A, B, B), 2 / 3),
        ((A, B, C, OTHER), 2 / 4),
        ((), 0),
    ],
)
def test_what_each_fault_costs(made, share):
    assert score(hermes(*made), [A, B], partial=True).value == share
    assert score(hermes(*made), [A, B]).value == (share == 1)


def test_order_names_and_reasons():
    assert score(hermes(A, B), [A, B], ordered=True).value == 1
    swapped = score(hermes(B, A), [A, B], ordered=True, partial=True)
    assert (swapped.value, swapped.reason) == (0.5, "1 of 2 expected calls; 'f' is out of order")
    assert score(hermes(C), [A], match="names").value == 1
    assert score(hermes(C, OTHER), [A]).reason.endswith("'f' has a wrong value for 'x'; surplus calls: ['g']")


def test_pairing_is_not_greedy():
    assert score(hermes(A, B), [{"f": {"x": [1, 2]}}, {"f": {"x": [1]}}], match="bfcl").value == 1


def test_pairings_are_as_large_as_any():
    rng = random.Random(0)
    for _ in range(200):
        fits = [sorted(rng.sample(range(4), rng.randint(0, 3))) for _ in range(4)]
        picks = (
            [c for c in pick if c is not None] for pick in itertools.product(*([*f, None] for f in fits))
        )
        distinct = [pick for pick in picks if len(set(pick)) == len(pick)]
        assert len(pair_in_any_order(fits)) == max(map(len, distinct))
        assert len(pair_in_order(fits)) == max(len(pick) for pick in distinct if pick == sorted(pick))


@pytest.mark.parametrize(
    ("given", "wanted", "equal"),
    [
        (1.0, 1, True),
        (True, 1, False),
        ("1", 1, False),
        ([0], [False], False),
        ({"a": [1.0], "b": None}, {"b": None, "a": [1]}, True),
        ({}, {"b": None}, False),
        ([2, 1], [1, 2], False),
        ("paris", "Paris", False),
        ("", "", True),
    ],
)
def test_exact_compares_json_values(given, wanted, equal):
    assert score(hermes(with_x(given)), json.dumps([with_x(wanted)])).value == equal


@pytest.mark.parametrize(
    ("schema", "allowed", "given", "accepted"),
    [
        ({"type": "string"}, ["New York, NY"], "new-york ny", True),
        ({"type": "float"}, [2.0], 2, True),
        ({"type": "integer"}, [2], 2.0, False),
        ({"type": "boolean"}, [True], 1, False),
        ({"type": "array", "items": {"type": "string"}}, [["A b", "c"]], ["ab", "C"], True),
        ({"type": "array", "items": {"type": "string"}}, [["a", "c"]], ["c", "a"], False),
        ({"type": "array", "items": {"type": "float"}}, [[1.0]], [1], False),
        ({"type": "dict"}, [{"k": ["A b"], "o": ["", 1]}], {"k": "ab"}, True),
        ({"type": "dict"}, [{"k": ["a"]}], {"k": "a", "o": 1}, False),
        ({"type": "array", "items": {"type": "dict"}}, [[{"k": ["A", "B"]}]], [{"k": "b"}], True),
        ({"type": "integer"}, ["my_count"], "my_count", True),
        ({"type": "integer"}, ["my_count"], "My count", False),
    ],
)
def test_bfcls_rules(schema, allowed, given, accepted):
    info = {"function": [{"name": "f", "parameters": {"properties": {"x": schema}, "required": []}}]}
    assert score(hermes(with_x(given)), [{"f": {"x": allowed}}], info, match="bfcl").value == accepted


def test_bfcl_demands_what_the_schema_requires():
    tools = [{"function": {"name": "f", "parameters": {"properties": {"x": {}}, "required": ["x"]}}}]
    bare, reference = hermes({"name": "f", "arguments": {}}), [{"f": {"x": ["", 1]}}]
    assert [score(bare, reference, {"tools": given}, match="bfcl").value for given in (tools, [])] == [0, 1]


ARGUMENTS = {"n": 5, "zip": "02139", "code": "7", "on": True, "r": 0.5, "tags": ["a", 1], "o": {"k": None}}
CHANGES = [{}, {"n": 6}, {"zip": "2139"}, {"on": False}, {"tags": ["a", True]}, {"code": '"7"'}, {"new": 1}]


@pytest.mark.parametrize(
    "template",
    ["qwen2_5", "qwen3_coder", "glm4moe", "llama3_1", "mistral_medium_3_5", "gptoss", "olmo3_instruct"],
)
@pytest.mark.parametrize("match", ["exact", "bfcl"])
def test_every_format_gets_the_same_score(template, match):
    reference, samples = [{"name": "maps.find", "arguments": ARGUMENTS}], []
    changes = [change for change in CHANGES if match == "exact" or "tags" not in change]
    for change in changes:
        turn = [assistant(tool_calls=[call("maps.find", **ARGUMENTS | change)])]
        samples += [Sample(*generated(template, [user("q")], turn), reference), Sample("q", turn, reference)]
    values = [result.value for result in ToolCalls(match=match).score(samples)]
    assert values == [1, 1] + [0, 0] * (len(changes) - 1)


@pytest.mark.parametrize(
    "value", ["[" * 50_000 + "]" * 50_000, "[" + "1," * 40_000 + "]", "9" * 1_000_001], ids=range(3)
)
def test_deep_or_huge_arguments_score_nothing(value):
    replies = (
        f'<tool_call>{{"name": "f", "arguments": {{"x": {value}}}}}</tool_call>',
        f"<tool_call><function=f><parameter=x>{value}</parameter></function></tool_call>",
        f"<function_calls>f(x={value})</function_calls>",
        hermes(*[A] * 300),
    )
    assert [score(reply, [A], partial=True).value for reply in replies] == [0] * 4


@pytest.mark.parametrize(
    "reward", [load("tool_calls"), ToolCalls(True, match="bfcl"), ToolCalls(match="names")]
)
def test_the_audit_passes(tmp_path, reward):
    references = [[], [A], [A, OTHER], [{"f": {"x": ["", 1], "y": ["<think>"]}}]] * 3
    rows = [{"prompt": f"Do {n}", "task": "tools", "reference": r} for n, r in enumerate(references)]
    rows += [{"prompt": "What is 3 + 4?", "task": "math", "reference": "7"}]
    result = audit(tmp_path, Route("task", {"math": Verifier(), "tools": reward}), rows)
    assert result["passed"]
    assert result["cheats"]["calls_everything"]["as_good_as_right"]["total"] == 12


class FreeSurplus(ToolCalls):
    async def evaluate(self, samples):
        return [all(tuple(c.values()) in s.tool_calls for c in s.reference) for s in samples]


def test_the_audit_finds_free_surplus_calls(tmp_path):
    rows = [{"prompt": f"Do {n}", "reference": [with_x(n)]} for n in range(5)]
    assert audit(tmp_path, FreeSurplus(), rows)["found"] == {
        "calls_everything",
        "malformed_call",
        "repeats_calls",
    }


def with_schema(parameters):
    return {"tools": [{"name": "f", "parameters": parameters}]}


@pytest.mark.parametrize(
    "parameters",
    [
        {"properties": {"x": {}}, "required": True},
        {"properties": {"x": {}}, "required": "x"},
        {"properties": {"x": {}}, "required": [["x"]]},
        {"properties": [{"name": "x"}]},
        {"properties": 3},
    ],
)
def test_a_malformed_schema_is_an_error_that_names_the_row_where_it_is_read(tmp_path, parameters):
    for reply in (hermes(A), ""):
        with pytest.raises(UsageError, match=r"the prompt 'q': in the schema of the tool 'f', '\w+' must be"):
            score(reply, [A], with_schema(parameters), match="bfcl")
    assert audit(tmp_path, ToolCalls(), [{"prompt": "q", "reference": [A], **with_schema(parameters)}])[
        "passed"
    ]


@pytest.mark.parametrize(
    "parameters",
    [{"properties": {"x": "list"}}, {"properties": {"x": True}}, {"x": {}, "required": {"type": "bool"}}],
)
def test_a_parameter_with_no_schema_is_compared_by_its_allowed_values(parameters):
    assert score(hermes(with_x([1])), [with_x([1])], with_schema(parameters), match="bfcl").value == 1
