"""Rows and containers as public data sets store them, with made-up values. `datasets` writes the files."""

import bz2
import json
import lzma
import pickle

import numpy as np
import pytest

from rl_rewards import Rubric, Sample, ToolCalls, Verifier, as_reward
from rl_rewards.core.tree import build
from rl_rewards.data.rows import read_rows
from rl_rewards.data.samples import Columns, read_labels, read_samples
from rl_rewards.errors import UsageError
from rl_rewards.runtime.parsing import parse_printed
from tests.support.pages import command, write_rows

ANY = as_reward(lambda sample: 0, needs_reference=False)
ASKED, ANSWERED = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
OTHER = {"role": "assistant", "content": "B"}
HUMAN, GPT = {"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def save(folder, rows, container):
    from datasets import Dataset

    path = folder / f"rows.{container}"
    if container == "jsonl":
        return write_rows(path, rows)
    dataset = Dataset.from_list(rows)
    {"csv": dataset.to_csv, "parquet": dataset.to_parquet, "saved": dataset.save_to_disk}[container](
        str(path)
    )
    return path


def read(path, reward=ANY, **columns):
    return list(read_samples(path, build(reward), Columns(**columns)))


def scores(config, path, *options):
    return [
        json.loads(line)["score"] for line in command("score", config, path, *options).stdout.splitlines()
    ]


SINGLE = {
    "messages": {"messages": [ASKED, OTHER, ASKED, ANSWERED]},
    "sharegpt": {"conversations": [HUMAN, GPT]},
    "bfcl": {"question": [[ASKED]], "completion": "A"},
    "nemo gym": {
        "responses_create_params": {"input": [ASKED]},
        "response": {"output": [ANSWERED]},
        "question": "x",
    },
    "problem": {"Problem": "Q", "Response": "A"},
    "alpaca": {"instruction": "Q", "input": "", "output": "A"},
    "sandboxfusion": {"content": "Q", "completion": "A"},
}
PAIRS = {
    "judgebench": {"question": "Q", "response_A": "B", "response_B": "A", "label": "B>A"},
    "sharegpt": {"conversations": [HUMAN], "chosen": GPT, "rejected": {"from": "gpt", "value": "B"}},
    "whole": {"chosen_messages": [ASKED, ANSWERED], "rejected_messages": [ASKED, OTHER]},
}
CONTAINERS = ["jsonl", "csv", "parquet", "saved"]


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("layout", SINGLE)
def test_a_reply_is_found_with_no_options(folder, layout, container):
    [item] = read(save(folder, [SINGLE[layout]], container))
    assert [(sample.question, sample.text) for sample in item.samples] == [("Q", "A")]


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("layout", PAIRS)
def test_a_pair_is_found_with_no_options(folder, layout, container):
    [item] = read(save(folder, [PAIRS[layout]], container))
    found = {
        (s.question, s.text, s.reference, chosen) for s, chosen in zip(item.samples, item.chosen, strict=True)
    }
    assert found == {("Q", "A", None, True), ("Q", "B", None, False)}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "a", "problem": "b", "completion": "c"}, "could be the prompt: question, problem"),
        ({"prompt": "a", "response": "b", "output": "c"}, "could be the completion: response, output"),
        (PAIRS["judgebench"] | {"label": 1}, "'label' must be one of A>B"),
        ({"messages": [ASKED]}, "no 'completion' column"),
    ],
)
def test_a_row_that_could_mean_two_things_is_refused(folder, row, message):
    with pytest.raises(UsageError, match=message):
        read(save(folder, [row], "jsonl"))


def test_alpacas_input_follows_its_instruction(folder):
    [item] = read(save(folder, [{"instruction": "Add.", "input": "1 2", "output": "3"}], "jsonl"))
    assert item.samples[0].prompt == "Add.\n1 2"


def test_a_column_that_a_reward_names_is_not_taken_for_the_reply(folder):
    path = save(folder, [{"question": "Q", "output": "7", "response": "It is 7."}], "jsonl")
    [item] = read(path, Verifier(reference_column="output"))
    assert (item.samples[0].completion, item.samples[0].reference) == ("It is 7.", "7")


@pytest.mark.parametrize("container", ["jsonl", "csv"])
def test_a_true_or_false_label_rates_the_reply_unless_it_is_the_answer(folder, container):
    path = save(
        folder, [{"messages": [ASKED, ANSWERED], "label": label} for label in (True, False)], container
    )
    for reward, labels in ((ANY, [[True], [False]]), (Verifier(), [[None], [None]])):
        assert [read_labels(item, [build(reward)]) for item in read(path, reward)] == labels


def test_compare_measures_a_reward_on_unpaired_rows(folder):
    rows = [
        {"prompt": f"Q{n}", "completion": text, "label": text != "no"}
        for n in range(4)
        for text in ("<think>a</think>b", "no")
    ]
    command("compare", "format", save(folder, rows, "jsonl"), "--json", "out.json")
    assert json.loads((folder / "out.json").read_text())["rewards"][0]["accuracy"] == 1


# Lists as `to_csv` prints them.

PRINTED = {
    "verifier": ({"answer": ["Paris", "City of Paris", "Ville d'Or"]}, "City of Paris", "Lyon"),
    "code": (
        {"test_list": ["assert f(1) == 2", "assert f(2) == 4"]},
        "def f(x): return 2 * x",
        "def f(x): return 2",
    ),
    "instructions": (
        {
            "instruction_id_list": ["punctuation:no_comma", "keywords:existence"],
            "kwargs": [{"keywords": None}, {"keywords": ["snow", "night"]}],
        },
        "Snow fell all night",
        "Snow fell all day",
    ),
    "tool_calls": (
        {"answers": [{"name": "f", "arguments": {"x": [1, -2]}}, {"name": "g", "arguments": {"x": [3, 4]}}]},
        "[f(x=[1, -2]), g(x=[3, 4])]",
        "[h(x=[1, -2])]",
    ),
}


@pytest.mark.parametrize("config", PRINTED)
def test_a_printed_list_scores_as_the_list_does(folder, config):
    columns, *completions = PRINTED[config]
    rows = [{"prompt": "Q", "completion": completion, **columns} for completion in completions]
    assert scores(config, save(folder, rows, "csv")) == scores(config, save(folder, rows, "jsonl")) == [1, 0]


@pytest.mark.parametrize(
    "value", [["a b", "it's", 'a "b"', "x' 'y\n"], [1, -2, 30], [0.5, -1.0], [[1, 2], [3, 4]]]
)
def test_what_numpy_prints_is_read_back(value):
    assert parse_printed(str(np.array(value))) == value
    assert parse_printed(str({"key": np.array(value)})) == {"key": value}


def test_printed_numbers_are_alternatives_and_an_interval_is_not():
    samples = [Sample("Q", "13", reference) for reference in (str(np.array([0.5, 13])), "[12, 13]")]
    assert [score.value for score in Verifier().score(samples)] == [1, 0]


def test_a_list_that_numpy_shortened_is_refused():
    printed = str(np.array([f"name {n}" for n in range(1001)]))
    with pytest.raises(UsageError, match="in place of some entries"):
        Verifier().score([Sample("Q", "name 500", printed)])


# Rubrics.

ICE = as_reward(lambda sample: "ice" in sample.info["criterion"], needs_reference=False)
POINTS = "Points: 1.5, Item: Mentions ice, as\n- (0.5pts) a pack\n- a bath\nPoints: 0.5, Item: Mentions rest"
WEIGHTED = [{"criterion": "ice", "points": 3}, {"criterion": "rest", "points": 1}]


@pytest.mark.parametrize(
    ("columns", "value"),
    [
        ({"rubric": POINTS}, 0.75),
        ({"answer": POINTS}, 0.75),
        ({"reference": ["ice", "rest"]}, 0.5),
        ({"reference": "ice\nrest"}, 0.5),
        ({"rubric": [{"id": "C1", "criteria": "ice"}, {"id": "C2", "criteria": "rest"}]}, 0.5),
        ({"rubric": [{"point": "ice", "weight": 3}, {"point": "rest", "weight": 1}]}, 0.75),
        ({"rubric": [{"question": "ice?", "pass_criteria": "YES"}]}, 1),
        ({"reward_model": {"ground_truth": "", "rubrics": WEIGHTED}}, 0.75),
    ],
)
def test_a_rubric_keeps_its_criteria_and_weights(columns, value):
    columns = {name: [cell] for name, cell in columns.items()}
    assert Rubric(ICE)(prompts=["Q"], completions=["A"], **columns) == [value]


def test_a_named_column_is_a_rubric_but_an_answer_is_not():
    call = {"prompts": ["Q"], "completions": ["A"]}
    assert Rubric(ICE, reference_column="golden")(**call, golden=["Mentions ice"]) == [1]
    for columns in (
        {"answer": [["ice", "frozen water"]]},
        {"solution": ["Freeze it.\nice"]},
        {"reference": ["ice"]},
    ):
        with pytest.raises(UsageError, match="finds no column"):
            Rubric(ICE)(**call, **columns)


def test_a_question_that_passes_on_no_is_asked_that_way():
    [score] = Rubric(ICE).score(
        [Sample("Q", "A", info={"rubric": [{"question": "Rude?", "pass_criteria": "NO"}]})]
    )
    assert list(score.parts) == ['The answer to this question about the response is "no": Rude?']


# Expected calls.

SORT = {"name": "sort", "parameters": {"type": "dict", "properties": {"file": {}, "by": {}}}}


@pytest.mark.parametrize(
    "reference",
    [
        json.dumps([{"Action": "sort", "Action_Input": json.dumps({"file": "a", "by": "b"})}]),
        [["sort('a', 'b')"]],
        "sort('a', by='b')",
    ],
)
def test_expected_calls_by_action_or_by_position(reference):
    replies = ["[sort(file='a', by='b')]", "[sort(file='b', by='a')]"]
    samples = [Sample("Q", reply, reference, info={"tools": [SORT]}) for reply in replies]
    assert [score.value for score in ToolCalls().score(samples)] == [1, 0]


@pytest.mark.parametrize("properties", [{}, {"other": None, "file": {}}])
def test_a_position_that_no_schema_names_is_refused(properties):
    tools = [{"name": "sort", "parameters": {"properties": properties}}]
    with pytest.raises(UsageError, match="need the tools' schemas"):
        ToolCalls().score([Sample("Q", "", "sort('a')", info={"tools": tools})])


# Containers.

ROWS = [{"prompt": f"Q{n}", "n": n} for n in range(70)]


def rows_in(path):
    return [row.data for row in read_rows(path, ["prompt"])]


def test_arrow_files_and_saved_data_sets(folder):
    import pyarrow as pa
    from datasets import Dataset, DatasetDict

    dataset, table = Dataset.from_list(ROWS), pa.Table.from_pylist(ROWS)
    dataset.save_to_disk("shards", num_shards=3)
    DatasetDict(train=dataset).save_to_disk("one")
    DatasetDict(train=dataset, test=dataset).save_to_disk("two")
    with pa.ipc.new_file("file.arrow", table.schema) as writer:
        writer.write_table(table)
    for path in ("shards", "one", "two/test", "file.arrow", "one/train/data-00000-of-00001.arrow"):
        assert rows_in(path) == ROWS
    with pytest.raises(UsageError, match=r"several splits\. Name one: two/train, two/test"):
        rows_in("two")


def test_shards_are_read_in_order_and_splits_are_not_mixed(folder):
    (shards := folder / "data").mkdir()
    for number in range(12):
        write_rows(shards / f"train-{number}.jsonl", ROWS[7 * number : 7 * number + 7])
    (shards / "README.md").write_text("About")
    items = read_samples(shards, build(ANY), Columns(), need_completions=False)
    assert [item.row.data for item in items] == ROWS
    with pytest.raises(UsageError, match="part of the input"):
        command("score", "format", shards, "-o", shards / "train-12.jsonl")
    write_rows(shards / "test-0.jsonl", ROWS)
    with pytest.raises(UsageError, match="more than the shards of one split"):
        rows_in(shards)


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (bz2.compress(b"{}"), "bzip2"),
        (lzma.compress(b"{}"), "xz"),
        (b"\x28\xb5\x2f\xfd\x20\x02\x11\x00\x00{}", "zstd"),
        (pickle.dumps(ROWS), "pickle"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"Obj\x01\x04\x00\xfe", "binary format"),
    ],
)
def test_a_format_that_is_not_read_is_named(folder, content, name):
    (folder / "rows").write_bytes(content)
    with pytest.raises(UsageError, match=name):
        rows_in("rows")


def test_a_title_that_is_a_columns_name_is_not_the_header(folder):
    (folder / "rows.csv").write_text("Responses\nQuestion,Response,Note\nQ,A,\n")
    [item] = read(folder / "rows.csv")
    assert (item.samples[0].prompt, item.samples[0].completion) == ("Q", "A")
