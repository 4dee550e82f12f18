"""Each data set's own form of tests, with a right program and a wrong one."""

import base64
import json
import os
import pickle
import zlib

import numpy as np
import pytest

from rl_rewards import Code, RewardError, Sample, Sum
from rl_rewards.errors import UsageError
from tests.support.programs import ADDER, ADDING, ASSERTS, DOUBLER, DOUBLING, fenced, judge

SOLUTION = "class Solution:\n    def add(self, a: int, b: int) -> int:\n        return a + b"
APPS = {"inputs": ["1\n", "20\n"], "outputs": ["2\n", "40\n"]}
STDIN = [case | {"testtype": "stdin"} for case in DOUBLING]
FUNCTIONAL = [{"input": "[1]\n[2]", "output": "[1, 2]", "testtype": "functional"}]
NAMED = json.dumps({"func_name": "add"})


def compressed(value):
    return base64.b64encode(zlib.compress(pickle.dumps(value))).decode()


ROWS = {
    "APPS": (DOUBLER, {"input_output": json.dumps(APPS), "solutions": "[]"}),
    "APPS, in lines": (DOUBLER, {"input_output": json.dumps({"inputs": [["4", "9"]], "outputs": [["8"]]})}),
    "APPS, Codewars": (ADDER, {"input_output": '{"fn_name": "add", "inputs": [[1, 2]], "outputs": [[3]]}'}),
    "APPS, LeetCode": (SOLUTION, {"input_output": json.dumps(ADDING["calls"])}),
    "TACO, no function": (
        DOUBLER,
        {"input_output": json.dumps(APPS | {"fn_name": None}), "starter_code": ""},
    ),
    "verl": (DOUBLER, {"reward_model": {"style": "rule", "ground_truth": json.dumps(APPS)}}),
    "verl, JSON lines": (
        ADDER,
        {"ground_truth": '{"fn_name": "add", "inputs": ["1\\n2"], "outputs": ["3"]}'},
    ),
    "verl, asserts": (ADDER, {"ground_truth": json.dumps({"assert_case": ASSERTS, "inputs": [""] * 3})}),
    "verl, compressed": (DOUBLER, {"ground_truth": compressed(json.dumps(APPS))}),
    "CodeContests": (
        DOUBLER,
        {
            "public_tests": {"input": ["0\n"], "output": ["0\n"]},
            "private_tests": {"input": [], "output": []},
            "generated_tests": {"input": np.array(["7\n"]), "output": np.array(["14.000004\n"])},
            "input_file": "",
        },
    ),
    "CodeContests, files": (
        "print(2 * int(open('input.txt').read()), file=open('output.txt', 'w'))",
        {
            "public_tests": {"input": ["4"], "output": ["8"]},
            "input_file": "input.txt",
            "output_file": "output.txt",
        },
    ),
    "LiveCodeBench": (
        DOUBLER,
        {"public_test_cases": "[]", "private_test_cases": compressed(json.dumps(STDIN)), "metadata": "{}"},
    ),
    "LiveCodeBench, calls": (SOLUTION, {"public_test_cases": json.dumps(FUNCTIONAL), "metadata": NAMED}),
    "open-r1": (
        DOUBLER,
        {
            "verification_info": {
                "language": "python",
                "test_cases": [case | {"type": "stdin_stdout", "fn_name": None} for case in DOUBLING],
            }
        },
    ),
    "open-r1, Codeforces": (
        DOUBLER,
        {"official_tests": DOUBLING, "generated_checker": None, "input_mode": "stdio"},
    ),
    "DeepCoder": (DOUBLER, {"tests": json.dumps(STDIN)}),
    "DeepCoder, metadata": (
        SOLUTION,
        {"tests": json.dumps([FUNCTIONAL[0] | {"metadata": json.loads(NAMED)}])},
    ),
    "DeepCoder, function_call": (
        ADDER,
        {"tests": json.dumps([{"type": "function_call", "fn_name": "add", "input": [1, 2], "output": [3]}])},
    ),
    "code-r1": (
        SOLUTION,
        {"ground_truth": json.dumps({"functional": ADDING["check"]["test"] + "check(Solution().add)"})},
    ),
    "code-r1, pytest": (ADDER, {"ground_truth": json.dumps({"pytest": ADDING["pytest"]})}),
    "KodCode": (ADDER, {"test": ADDING["pytest"], "solution": f"{ADDER}\nassert add(0, 0) == 0"}),
    "MBPP": (ADDER, {"test_list": ASSERTS, "test_setup_code": "", "challenge_test_list": []}),
    "MBPP, sanitised": (
        ADDER,
        {"test_list": ["assert floor(add(1, 2)) == 3"], "test_imports": ["from math import floor"]},
    ),
    "AceCode": (ADDER, {"test_cases": ASSERTS}),
    "HumanEval": (ADDER, ADDING["check"]),
    "HumanEval-X": (ADDER, {"test": "def check(add):\n    assert add(1, 2) == 3\n\ncheck(add)"}),
    "LeetCodeDataset": (
        SOLUTION,
        ADDING["check"]
        | {"entry_point": "Solution().add", "input_output": [{"input": "a = 1, b = 2", "output": "3"}]},
    ),
    "KodCode's repository": (ADDER, {"test_code": ADDING["pytest"], "solution": ADDER}),
    "NeMo Gym": (DOUBLER, {"verifier_metadata": {"unit_tests": APPS}}),
    "SandboxFusion": (ADDER, {"test": ADDING["check"]["test"], "labels": '{"entry_point": "add"}'}),
    "SandboxFusion, code": (ADDER, {"test": json.dumps({"asset": None, "code": f"#<INSERT>\n{ASSERTS[0]}"})}),
    "SandboxFusion, streams": (DOUBLER, {"test": '[{"input": {"stdin": "4"}, "output": {"stdout": "8"}}]'}),
    "ExecEval": (DOUBLER, {"unit_tests": [{"input": "1\r\n", "output": ["two", "2"]}]}),
    "open-instruct": (ADDER, {"ground_truth": compressed(ASSERTS)}),
    "as Python prints it": (ADDER, {"test_list": repr(ASSERTS)}),
}


@pytest.mark.parametrize("name", ROWS)
def test_a_row_needs_no_setting(code, name):
    right, row = ROWS[name]
    replies = [fenced(right), fenced(right.replace("2 *", "3 *").replace("a + b", "b + b"))]
    columns = {key: [value] * 2 for key, value in row.items()}
    assert code(prompts=["Solve it."] * 2, completions=replies, **columns) == [1, 0]
    assert [score.value for score in code.score([Sample("Solve it.", r, row) for r in replies])] == [1, 0]


PUBLIC, HIDDEN, MEMORISED = ASSERTS[:1], "\n".join(ASSERTS[1:]), "def add(a, b): return 3"


def scores_for(reward, program, **row):
    return reward(prompts=["Add."], completions=[program], **{name: [cell] for name, cell in row.items()})


def test_a_named_column_is_the_only_one_that_runs():
    wrong_tests = ["assert add(1, 2) == 4"]
    with Code(reference_column="hidden") as own, Sum([Code()], reference_column="hidden") as inherited:
        for reward in (own, inherited):
            assert scores_for(reward, MEMORISED, hidden=HIDDEN, test_list=PUBLIC) == [0]
            assert scores_for(reward, ADDER, hidden=HIDDEN, test_list=wrong_tests) == [1]
        assert scores_for(own, ADDER, hidden=None, test_list=PUBLIC) == [None]


@pytest.mark.parametrize(
    ("first", "second"),
    [("reference", "test_list"), ("test", "reference"), ("tests", "test"), ("test", "tests")],
)
def test_with_none_named_every_column_runs(partial, first, second):
    assert scores_for(partial, MEMORISED, **{first: HIDDEN, second: PUBLIC}) == [1 / 3]


def test_a_test_that_two_columns_repeat_counts_once(partial):
    row = {"public_tests": {"input": ["1\n"], "output": ["2\n"]}, "input_output": json.dumps(APPS)}
    assert scores_for(partial, "print(2)", **row) == [1 / 2]


@pytest.mark.parametrize("other", [DOUBLING, "def test_0():\n    assert add(0, 0) == 0"])
def test_columns_that_cannot_run_together_are_an_error(code, other):
    with pytest.raises(RewardError, match=r"tests and test both hold tests.*reference_column"):
        scores_for(code, ADDER, tests=other, test=ADDING["pytest"])


def test_a_helper_that_nothing_defines_is_the_row_s_fault(code):
    tests = {"test": "def check(f):\n    assert f(*pair()) == 3", "entry_point": "add"}
    with pytest.raises(RewardError, match="'pair', which neither they nor the prompt define"):
        judge(code, ADDER, tests)
    assert (
        code.score([Sample("Add.", ADDER, tests, info={"prompt": "def pair(): return 1, 2"})])[0].value == 1
    )


class _Removes:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.remove, (str(self.path),)


def test_a_pickle_runs_nothing(code, tmp_path):
    (file := tmp_path / "kept").touch()
    with pytest.raises(RewardError, match="only data is loaded"):
        judge(code, DOUBLER, compressed(_Removes(file)))
    assert file.exists()


@pytest.mark.parametrize(
    ("tests", "cause"),
    [
        ([], "there are none"),
        ({"inputs": [], "outputs": []}, "there are none"),
        ({"inputs": ["1"], "outputs": []}, "1 inputs but 0 outputs"),
        ('{"inputs": ["1"], "outp', "neither JSON nor Python"),
        ("42", "assert nothing"),
        (42, "is not a list"),
        ({"cases": [1]}, "none of the keys"),
        ([{"input": "1"}], "test 1 has no"),
        ([{"input": "1", "output": None}], "must be text"),
        (["assert add(1, 2) =="], "neither JSON nor Python"),
        (["assert 1 == 1"], "never call the program"),
        (ADDING["check"]["test"], "no entry_point"),
        (FUNCTIONAL, "no fn_name"),
        (compressed(ASSERTS)[:-12], "cut short"),
        ("[" * 100_000, "malformed"),
        (["import no_such_module\nassert add(1, 2) == 3"], "not installed"),
        ("def test_it(no_such):\n    assert add(1, 2) == 3", "no fixture 'no_such'"),
        ({"language": "cpp", "test_cases": DOUBLING}, "needs url"),
        ({"official_tests": DOUBLING, "interaction_format": "Ask away."}, "interactive"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_unreadable_tests_are_an_error_that_names_the_row(code, tests, cause):
    with pytest.raises(RewardError, match=f"task_id 'T/7' and the prompt 'Add them.*{cause}"):
        judge(code, ADDER, tests, "Add them.", task_id="T/7")


def test_a_row_without_tests_is_skipped_and_a_missing_column_is_refused(code):
    assert code(prompts=["a", "b"], completions=[ADDER] * 2, tests=[None, ASSERTS]) == [None, 1]
    with pytest.raises(UsageError, match=r"reference_column.*test_list.*checks"):
        code(prompts=["a"], completions=[ADDER], checks=[ASSERTS])


@pytest.mark.parametrize(
    ("expected", "printed", "value"),
    [
        ("1 2\n3\n", "1\n2  3", 1),
        ("0.3333333", "0.33333333333", 1),
        ("0.333", "0.334", 0),
        ("0.33333", "0.333333333", 1),
        ("0.33333", "0.333339", 0),
        ("0.5", "0.500004", 0),
        ("2", "2.0", 1),
        ("1000000007", "1000000008", 0),
        ("1000000007", "1000000008.0", 0),
        ("0011", "11", 0),
        ("1.5", "nan", 0),
        ("YES", "Yes", 1),
        ("Alice", "alice", 0),
        ("1", "1 1", 0),
    ],
)
def test_output_is_compared_by_tokens(code, expected, printed, value):
    assert judge(code, f"print({printed!r})", [{"input": "", "output": expected}]).value == value


@pytest.mark.parametrize(
    ("returned", "expected", "value"),
    [
        ("(1, (2, 3))", [1, [2, 3]], 1),
        ("{1: 0.1 + 0.2}", {"1": 0.3}, 1),
        ("'1'", 1, 0),
        ("[1]", [1, 2], 0),
        ("[2 / 7]", [0.28571], 1),
        ("100001", 100000.0, 0),
    ],
)
def test_a_value_is_compared_as_json_left_it(code, returned, expected, value):
    tests = {"fn_name": "f", "inputs": [[]], "outputs": [expected]}
    assert judge(code, f"def f(): return {returned}", tests).value == value


def test_leetcode_s_lists_of_one_are_not_unwrapped(code):
    tests = {"fn_name": "add", "inputs": [[1, 2]], "outputs": [[3]]}
    assert judge(code, SOLUTION, tests, starter_code="class Solution:").value == 0


def test_the_tolerance_can_be_set():
    with Code(tolerance=0.01) as loose:
        assert judge(loose, "print(0.334)", [{"input": "", "output": "0.333"}]).value == 1


CHECKER = "def check(given, expected, output):\n    return sum(map(int, output.split())) == int(given)"
SPLITTING = [{"input": "5", "output": "2 3"}]
SPLITS = {"print(1, 4)": 1, "print(1, 1)": 0, "print('words')": 0}


def test_a_checker_decides(tmp_path):
    (tmp_path / "checker.py").write_text(CHECKER)
    with Code(checker=tmp_path / "checker.py") as checked:
        assert {program: judge(checked, program, SPLITTING).value for program in SPLITS} == SPLITS
    with Code(checker=lambda given, expected, value: sorted(value) == expected) as checked:
        tests = {"fn_name": "f", "inputs": [[]], "outputs": [[1, 2]]}
        assert [judge(checked, f"def f(): return {v}", tests).value for v in ("2, 1", "1, 3")] == [1, 0]


def test_a_checker_that_an_answer_keeps_busy_finds_it_wrong():
    def is_prime(given, expected, output):
        return all(int(output) % n for n in range(2, int(output)))

    with Code(checker=is_prime, timeout=0.3) as checked:
        tests = [{"input": "", "output": "7"}]
        assert [judge(checked, f"print({n})", tests).value for n in ("2**89 - 1", 11)] == [0, 1]


def test_a_checker_that_is_broken_is_a_failure():
    with Code(checker=lambda *_: 1 / 0) as checked:
        assert judge(checked, "print(1, 4)", SPLITTING).status == "failed"


def test_a_row_s_own_checker_decides(code):
    script = f"import sys\n{CHECKER}\nprint(int(check(*(open(path).read() for path in sys.argv[1:]))))"
    row = {"official_tests": SPLITTING, "generated_checker": script}
    assert {program: judge(code, program, row).value for program in SPLITS} == SPLITS
