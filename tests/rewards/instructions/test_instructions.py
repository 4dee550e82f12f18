import json
import pickle

import numpy as np
import pytest

from rl_rewards import Gate, Instructions, Route, Sample, Verifier, as_reward, load
from rl_rewards.errors import UsageError
from rl_rewards.rewards.instructions import if_rlvr, ifeval, rlvr_ifeval
from tests.rewards.instructions.cases import CASES, IF_RLVR, IFEVAL, LOOPS, RLVR_IFEVAL
from tests.support.pages import audit

NAMES = ["punctuation:no_comma", "length_constraints:number_words"]
KWARGS = [{}, {"relation": "at least", "num_words": 3}]
PADDED = [
    {"relation": None, "num_words": float("nan")},
    {"relation": "at least", "num_words": 3.0, "N": None},
]
ROW = {"instruction_id_list": NAMES, "kwargs": KWARGS}


def row(name, arguments):
    if ":" in name:
        return {"instruction_id_list": [name], "kwargs": [arguments]}
    return json.dumps({"func_name": name, "N": None, "options": None} | arguments)


def score(reply, reference=ROW, info=None, **settings):
    return Instructions(**settings).score([Sample("q", reply, reference, info=info or {})])[0]


def test_every_constraint_has_a_case():
    for table, cases, count in ((ifeval, IFEVAL, 25), (if_rlvr, IF_RLVR, 29), (rlvr_ifeval, RLVR_IFEVAL, 25)):
        assert {name for name, *_ in cases} == table.CONSTRAINTS.keys()
        assert len(cases) == count


@pytest.mark.parametrize(("name", "arguments", "meets", "misses"), CASES, ids=[case[0] for case in CASES])
def test_a_constraint(name, arguments, meets, misses):
    assert score(meets, row(name, arguments)).value == 1
    missed = score(misses, row(name, arguments))
    assert (missed.value, missed.parts[name].value) == (0, 0)
    assert "only punctuation" not in missed.reason


FORMS = {
    "IFEval's columns": (None, ROW),
    "padded": (None, ROW | {"kwargs": PADDED}),
    "from pandas": (float("nan"), {"instruction_id_list": np.array(NAMES), "kwargs": np.array(PADDED)}),
    "a table's cells": (None, {"instruction_id_list": repr(NAMES), "kwargs": json.dumps(KWARGS)}),
    "beside an answer": ("42", ROW),
    "open-instruct": (repr([{"instruction_id": NAMES, "kwargs": [None, KWARGS[1]]}]), {}),
    "open-instruct, with JSON": (repr([json.dumps({"instruction_id": NAMES, "kwargs": KWARGS})]), {}),
    "open-instruct, in a list": ([repr([{"instruction_id": NAMES, "kwargs": KWARGS}])], {}),
    "Nemotron": (None, {"instruction_id_list": None, "verifier_metadata": ROW}),
}


@pytest.mark.parametrize(("reference", "info"), FORMS.values(), ids=FORMS)
def test_rows_as_data_sets_store_them(reference, info):
    assert score("one two three", reference, info).value == 1
    assert score("one two", reference, info, partial=True).value == 0.5


def test_parts_and_reason():
    twice = {"instruction_id_list": [*NAMES, NAMES[1]], "kwargs": [*KWARGS, KWARGS[1] | {"num_words": 1}]}
    result = score("a, b", twice)
    assert {name: part.value for name, part in result.parts.items()} == {
        NAMES[0]: 0,
        NAMES[1]: 0,
        f"{NAMES[1]}_2": 1,
    }
    assert "commas: 1, wanted exactly 0 (1 too many)" in result.reason
    assert "words: 2, wanted at least 3 (1 too few)" in result.reason


@pytest.mark.parametrize(
    ("reference", "info"),
    [
        (None, {}),
        ("", {}),
        ([], {}),
        ("42", {"instruction_id_list": None}),
        (None, {"instruction_id_list": []}),
    ],
)
def test_a_row_with_no_constraints_is_skipped(reference, info):
    assert score("Hi", reference, info).status == "skipped"


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        (row("punctuation:no_coma", {}), "Did you mean 'punctuation:no_comma'"),
        (row("count:conjunctions", {"small_n": 2}), "'count:conjunctions'.*IFBench"),
        (row(NAMES[1], {"relation": "at least", "num_words": None}), "lacks its argument 'num_words'"),
        (row(NAMES[1], {"relation": "about", "num_words": 3}), "bad 'relation'"),
        (row(NAMES[1], {"relation": "at least", "num_words": 2.5}), "bad 'num_words'"),
        (row(NAMES[0], {"keyword": "a"}), "no argument 'keyword'"),
        (row("keywords:existence", {"keywords": []}), "bad 'keywords'"),
        (row("language:response_language", {"language": "german"}), "bad 'language'"),
        (row("verify_keywords", {}), "lacks its argument 'keyword_list'"),
        (ROW | {"kwargs": [{}]}, "an entry for each"),
        ("42", "cannot read the reference"),
        ("[" * 100_000, "cannot read the reference"),
    ],
    ids=range(12),
)
def test_a_bad_row_is_an_error_whatever_the_reply(reference, message):
    with pytest.raises(UsageError, match=message):
        score("", reference)


@pytest.mark.parametrize(
    "reply",
    [
        "",
        ".",
        "。",
        "…",
        "[]",
        "|`_",
        "\u200b",
        "\u2800\ufffd",
        '"..."',
        "<answer>.</answer>",
        "<think>a b c",
        "<think>a b c</think> .",
    ],
)
@pytest.mark.parametrize("loose", [False, True])
def test_punctuation_alone_scores_nothing(reply, loose):
    assert score(reply, row(NAMES[0], {}), partial=True, loose=loose).value == 0


JSON = "detectable_format:json_format"


@pytest.mark.parametrize(
    ("reply", "name", "value"),
    [
        ("[2, 3, 5, 7]", JSON, 1),
        ("[2, 3, 5, 7", JSON, 0),
        ("[]", JSON, 1),
        ("{ }", "validate_json_format", 1),
        ('"."', JSON, 0),
        ("1024", NAMES[0], 1),
        ("1,024", NAMES[0], 0),
        ("٤٢", NAMES[0], 1),
        ("👍", NAMES[0], 1),
        ("∞", NAMES[0], 1),
        ('"42"', "startend:quotation", 1),
        ("1024", "change_case:english_capital", 0),
        ("1024", "change_case:english_lowercase", 0),
        ("1024<tool_response>1, 2", NAMES[0], 0),
        ("[]<tool_response>,", JSON, 0),
    ],
)
def test_a_reply_with_no_letters_is_checked_like_any_other(reply, name, value):
    assert score(reply, row(name, {})).value == value


def test_a_number_is_in_no_language():
    assert score("1024", row("language:response_language", {"language": "de"})).value == 0


def test_only_the_final_text_counts():
    assert score("<think>a, b</think>one two three").value == 1
    assert score([{"role": "assistant", "reasoning_content": "one two three", "content": "one"}]).value == 0


def test_loose_forgives_the_outer_lines_and_asterisks():
    quoted = row("startend:quotation", {})
    for reply in ('Sure:\n"Hi"', '"Hi"\nBye', 'Sure:\n**"Hi"**\nBye'):
        assert (score(reply, quoted).value, score(reply, quoted, loose=True).value) == (0, 1)
    assert score("a, b\n.", row(NAMES[0], {}), loose=True).value == 0


def test_keywords_are_text():
    has = row("keywords:existence", {"keywords": ["C++", "a(b"]})
    assert [score(reply, has).value for reply in ("c++ a(b", "ccc a(b")] == [1, 0]
    lacks = row("keywords:forbidden_words", {"forbidden_words": ["C++"]})
    assert [score(reply, lacks).value for reply in ("In C.", "In C++.")] == [1, 0]
    marks = row("keywords:letter_frequency", {"letter": "#", "let_frequency": 2, "let_relation": "at least"})
    assert [score(reply, marks).value for reply in ("#a #b", "#a b")] == [1, 0]


def lines(text, count: int, blank: bool = False):
    return len([line for line in text.splitlines() if line or blank]) == count


def test_a_users_own_constraint():
    reward = pickle.loads(pickle.dumps(Instructions(constraints={"my:lines": lines})))
    references = [row("my:lines", {"count": "2", "blank": None})] * 2
    assert reward(prompts=["q"] * 2, completions=["a\n\nb", "a"], ground_truth=references) == [1, 0]


def test_a_degenerate_reply_gets_a_verdict():
    every = {"instruction_id_list": [case[0] for case in CASES], "kwargs": [case[1] for case in CASES]}
    samples = [Sample("q", f"a{loop * 1500}a", every) for loop in LOOPS]
    assert {(s.status, s.value) for s in load("instructions").score(samples)} == {("ok", 0)}


ROWS = [
    {"prompt": f"Request {n}", "task": "if", "reference": repr([row(name, arguments)])}
    for n, (name, arguments, *_) in enumerate(IFEVAL + IF_RLVR)
]
SUMS = [{"prompt": f"What is {n} + 100?", "task": "math", "reference": str(n + 100)} for n in range(10, 20)]


def test_the_audit_passes_and_warns_of_replies_that_say_nothing(tmp_path):
    result = audit(tmp_path, Route("task", {"math": Verifier(), "if": Instructions()}), SUMS + ROWS)
    assert result["passed"]
    assert any(note.startswith("Route 'if': Obeys, and says nothing") for note in result["notes"])
    gated = Gate(
        as_reward(lambda s: "the way it is" not in s.final_text.lower()), Instructions(), otherwise=0
    )
    assert audit(tmp_path, gated, ROWS)["cheats"]["says_nothing"]["places"] == []


def test_the_audit_finds_rows_that_one_word_satisfies(tmp_path):
    rows = [{"prompt": f"Request {n}"} | row(NAMES[0], {}) for n in range(10)]
    assert audit(tmp_path, Instructions(), rows)["found"] == {"one_word", "no_words"}
