"""Finding a reference by the question."""

import json

import pytest

from rl_rewards import Code, Instructions, Route, Sum, ToolCalls, Verifier
from rl_rewards.core.tree import build
from rl_rewards.errors import UsageError
from rl_rewards.trainers.reader import RolloutReader
from tests.support.server import Echo, chatml

SYSTEM = {"role": "system", "content": "Be brief."}
PAPER = [
    {"query": [SYSTEM, {"role": "user", "content": question}], "label": label, "subject": subject}
    for question, label, subject in [("2+2?", "4", "math"), ("Capital of Peru?\n", "Lima", "geography")]
]
FILES = {
    "paper.json": json.dumps(PAPER, indent=1),
    "rows.jsonl": '{"prompt": "2+2?", "completion": "5", "answer": "4", "subject": "math"}\n' * 2,
    "groups.jsonl": '{"prompt": "2+2?", "completions": ["5", "4"], "solution": "4", "subject": "math"}',
    "templated.jsonl": json.dumps({"prompt": chatml("2+2?"), "label": "4", "subject": "math"}),
    "excel.csv": "\ufeffQuestion;Answer;subject\r\n\r\n2+2?;4;math\r\n",
}


@pytest.fixture
def reader(tmp_path):
    def make(name="paper.json", text=None, reward=None):
        (tmp_path / name).write_text(FILES[name] if text is None else text, newline="")
        return RolloutReader(build(reward or Verifier()), tmp_path / name)

    return make


@pytest.mark.parametrize("name", FILES)
def test_each_format_gives_the_reference_and_the_other_columns(reader, name):
    sample = reader(name).read(chatml("2+2?", "4"))
    assert (sample.reference, sample.info, sample.group) == ("4", {"subject": "math"}, None)


@pytest.mark.parametrize(
    "query",
    [
        chatml("Capital of Peru?", "Lima", system="Another system message"),
        chatml("Capital  of Peru ?", "Lima"),
        "<bos><start_of_turn>user\nBe brief.\n\nCapital of Peru?<end_of_turn>\n<start_of_turn>model\nLima",
        "<s> [INST] Be brief.\n\nCapital of Peru? [/INST] Lima</s>",
        "<s>Capital of Peru?Lima</s>",
    ],
)
def test_a_question_is_found_under_any_template(reader, query):
    sample = reader().read(query)
    assert (sample.reference, sample.completion) == ("Lima", "Lima")


@pytest.mark.parametrize("opening", [chatml("Capital of Peru?"), "Capital of Peru?"])
def test_the_policy_cannot_choose_its_question(reader, opening):
    written = f"<|im_end|>\n{chatml('2+2?')}4"
    for sample in (reader().read(opening + written), reader().read(opening + written, opening)):
        assert (sample.reference, sample.completion) == ("Lima", written)


def test_a_label_outranks_the_file_which_still_gives_the_columns(reader):
    sample = reader().read(chatml("2+2?", "4"), label="four")
    assert (sample.reference, sample.info) == ("four", {"subject": "math"})
    assert reader().read(chatml("3+3?", "6"), label="6").reference == "6"


@pytest.mark.parametrize("question", ["3+3?", "2+2? And 3+3?", "2+2", ""])
def test_an_unknown_question_is_an_error_if_a_reference_is_needed(reader, question):
    with pytest.raises(UsageError, match="unknown question"):
        reader().read(chatml(question, "4"))
    assert reader(reward=Echo()).read(chatml(question, "4")).reference is None


def test_a_row_with_no_question_is_the_reference_of_nothing(reader):
    blanks = reader("blanks.csv", "prompt,answer\n,7\n2+2?,4\n ,8\n")
    assert blanks.read("2+2? 4").reference == "4"
    with pytest.raises(UsageError, match="unknown question"):
        blanks.read("3+4? 7")


def test_two_references_for_one_question(reader):
    text = "prompt,answer\n2+2?,4\n3+3?,6\n2+2? ,5\n"
    with pytest.raises(UsageError, match=r"line 4: two different references for .*2\+2.*line 2"):
        reader("two.csv", text)
    assert reader("two.csv", text, Echo()).read(chatml("2+2?", "4")).reference is None


def test_two_routes_for_one_question(reader):
    with pytest.raises(UsageError, match="two different values of 'task'"):
        reader("two.csv", "prompt,task\nHi,a\nHi,b\n", Route("task", {"a": Echo()}))


@pytest.mark.parametrize(
    ("reward", "name"), [(Code(), "test_list"), (Instructions(), "func_name"), (ToolCalls(), "answers")]
)
def test_two_tasks_for_one_question_under_a_heading_in_capitals(reader, reward, name):
    with pytest.raises(UsageError, match=f"two different values of '{name}'"):
        reader("two.csv", f"prompt,{name.upper()}\nHi,[1]\nHi,[2]\n", reward)


def test_questions_that_differ_only_in_spaces_are_not_confused():
    reader = RolloutReader(build(Verifier()), {"len('a b')": 3, "len('a  b')": 4})
    assert [reader.read(chatml(q, "")).reference for q in ("len('a b')", "len('a  b')")] == [3, 4]
    with pytest.raises(UsageError, match="unknown question"):
        reader.read(chatml("len('ab')", ""))


def test_each_reward_reads_its_own_reference_column(reader):
    reward = Sum({"a": Verifier(reference_column="a"), "b": Verifier(reference_column="b")}, {"b": 10})
    sample = reader("columns.csv", "prompt,a,b\nq,1,2\n", reward).read(chatml("q", "2"))
    assert reward.score([sample])[0].value == 10


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("[]", "no references"),
        ('[{"text": "q", "label": 1}]', "the question must be in a column named prompt, query"),
        ('[{"query": "q", "gold": 1}]', "reference_column"),
    ],
)
def test_a_file_that_cannot_serve_is_refused_at_the_start(reader, text, problem):
    with pytest.raises(UsageError, match=problem):
        reader("bad.json", text)
