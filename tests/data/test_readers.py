import csv
import gzip
import io
import json

import pandas
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rl_rewards import Log, RewardError, Route, Sample, Verifier
from rl_rewards.core.tree import build
from rl_rewards.data.rows import JsonReader
from rl_rewards.data.samples import Columns, read_samples

ROWS = [
    {"prompt": "Half of 1, as a decimal?", "completion": 'It is\n"0.5"; café', "answer": "0.5"},
    {"prompt": "Say nothing", "completion": "", "answer": "007"},
]
SAMPLES = [Sample(*row.values()) for row in ROWS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=",", rows=ROWS):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(
        [rows[0], *(row.values() for row in rows)]
    )
    return text.getvalue()


def parquet(rows):
    data = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows) if isinstance(rows, list) else rows, data)
    return data.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(data, name="data", reward=None, encoding=None, **columns):
        (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        items = read_samples(
            tmp_path / name, build(reward or Verifier()), Columns(**columns), encoding=encoding
        )
        return [sample for item in items for sample in item.samples]

    return read


SAVED = {
    "jsonl": JSONL,
    "array": json.dumps(ROWS),
    "indented array": json.dumps(ROWS, indent=2),
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "bom, crlf and blank lines": "\ufeff\r\n" + JSONL.replace("\n", "\r\n \r\n"),
    "no last newline": JSONL.strip(),
    "other case": JSONL.replace('"prompt"', '"Prompt"').replace('"answer"', '"ANSWER"'),
    "gzip": gzip.compress(JSONL.encode()),
    "csv": table(),
    "tsv": table("\t"),
    "semicolons": table(";"),
    "excel": "\ufeffsep=;\r\n" + table(";").replace("\n", "\r\n") + ";;\r\n",
    "utf-16": table("\t").encode("utf-16"),
    "utf-16 with no mark": table().encode("utf-16-be"),
    "utf-32": JSONL.encode("utf-32"),
    "title": "Results, by model,\n,,\n" + table(),
    "padded headings": table().replace("prompt,completion", " Prompt , COMPLETION", 1),
    "parquet": parquet(ROWS),
}


@pytest.mark.parametrize("form", SAVED)
def test_every_form_reads_like_a_clean_file(read, form):
    assert read(SAVED[form]) == SAMPLES


@pytest.mark.parametrize("text", [JSONL, table()], ids=["jsonl", "csv"])
@pytest.mark.parametrize(
    ("saved", "named"), [("cp1252", "cp1252"), ("gb18030", "GB18030"), ("utf-8-sig", "utf8")]
)
def test_a_named_encoding_is_used(read, text, saved, named):
    assert read(text.encode(saved), encoding=named) == SAMPLES
    assert read(gzip.compress(text.encode(saved)), encoding=named) == SAMPLES


@pytest.mark.parametrize(
    ("encoding", "message"),
    [
        ("ansi-1252", "--encoding ansi-1252: there is no such text encoding"),
        ("base64", "no such text encoding"),
        ("ascii", "line 2: this is not ASCII"),
        ("utf-16", "not in --encoding utf-16"),
    ],
)
def test_a_wrong_encoding_is_named(read, encoding, message):
    with pytest.raises(RewardError, match=message):
        read(table(), encoding=encoding)


def test_options_map_other_and_nested_columns(read):
    row = {"q": "p", "out": ["a", "b"], "meta": {"gold": "4"}, "id": 7, "answer": "unused"}
    info = {"meta": {"gold": "4"}, "answer": "unused"}
    found = read(parquet([row]), prompt="q", completion="out", reference="meta.gold", group="id")
    assert found == [Sample("p", "a", "4", 7, info), Sample("p", "b", "4", 7, info)]


def test_a_file_may_be_declared_to_have_no_prompts(read):
    assert read("completion,answer\n4,4", prompt="") == [Sample("", "4", "4")]


def test_a_row_may_leave_out_the_reference_that_others_have(read):
    assert [s.reference for s in read('{"prompt": "p", "completion": "c"}\n' + JSONL)] == [None, "0.5", "007"]


def test_lists_in_a_table_are_read_but_a_completion_stays_text(read):
    chat = [{"role": "user", "content": "p"}]
    assert read(table(rows=[{"prompt": json.dumps(chat), "completions": ["a"], "answer": "[1, 2]"}])) == [
        Sample(chat, "a", "[1, 2]")
    ]
    assert read(table(rows=[{"prompt": "p", "completion": json.dumps(chat), "answer": ""}])) == [
        Sample("p", json.dumps(chat))
    ]


def test_lists_that_pandas_wrote_from_parquet_keep_their_entries(read):
    chat = [{"role": "system", "content": "it's 'a' 'b'"}, {"role": "user", "content": 'say "x" \\'}]
    completions = ["1", "2", "", "a long one, " * 9, "it's\n} {"]
    frame = pandas.read_parquet(
        io.BytesIO(parquet([{"prompt": chat, "completions": completions, "answer": 1}]))
    )
    assert read(frame.to_csv(index=False)) == [Sample(chat, text, "1") for text in completions]


@pytest.mark.parametrize("version", [1, 1.0, "1"])
def test_a_log_that_another_tool_saved_again_keeps_its_version(read, version):
    assert read(json.dumps({"log_version": version, "prompt": "p", "completion": "c"})) == [Sample("p", "c")]


def test_a_log_reads_back_as_its_samples_around_lines_cut_short(read, tmp_path):
    logged = [Sample("p", "c", "4", "g", {"task": "math", "solution": "long", "completion_ids": [1]})]
    Log(Verifier(), tmp_path / "log").score(logged)
    line = (tmp_path / "log").read_bytes()
    reward = Route("task", {"math": Verifier()})
    for cut in range(1, len(line) - 1):
        assert read(line + line[:cut] + b"\n" + line + line[:cut], reward=reward) == logged * 2
        assert read(line + line[:cut] + line + line, reward=reward) == logged * 3


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (JSONL + '\n{"prompt": "p", oops}\n' + JSONL, "line 4: not valid JSON"),
        (JSONL + "// rows\n", "line 3: not valid JSON.*'// rows'"),
        ('{"completion": "c", "answer": 1}', "no 'prompt' column.*--prompt-column ''"),
        ('{"log_version": 1, "info": 5}', "line 1: a log's 'info' is an object"),
        (JSONL + '{"prompt": "cut', "line 3: not valid JSON"),
        (json.dumps(ROWS)[:-1], "ends before its closing"),
        (JSONL + '{"prompt": "p", "answer": 1}', "line 3: no 'completion' column.*--completion-column"),
        (JSONL + '{"prompt": "p", "completion": null}', "line 3: the completion is null"),
        (JSONL + '{"prompt": {}, "completion": "c"}', "line 3: the prompt must be a string"),
        (pandas.DataFrame(ROWS).to_json(), "laid out by column.*orient='records'"),
        (JSONL + "5", "line 3: expected an object"),
        ('["p", [], "a", "b"]', "--format rrhf"),
        ('{"prompt": "p", "completion": "c"}', "needs a reference.*--reference-column"),
        ('{"a": ' * 200 + "0" + "}" * 200, "nested more than 100"),
        ('{"a": ' * 100_000, "nested more than 100"),
        ('{"a": ' + "9" * 5000 + "}", "too long"),
        (JSONL.encode("cp1252"), "line 1: this is not UTF-8"),
        (table().encode("cp1252"), "line 2: this is not UTF-8.*--encoding"),
        ('{"prompt": "表"}'.encode("shift_jis"), "line 1: this is not UTF-8.*--encoding"),
        (table() + "a,b,c,d\n", "line 5: 4 cells under 3 headings"),
        (table() + 'a,"b,c\n', "line 5: unexpected end of data"),
        ("prompt,completion,completion\na,b,c", "two columns are named 'completion'"),
        ("prompt;completion;answer\na;b;3,5", "line 2: .*decimal mark"),
        (b"PK\x03\x04", "workbook"),
        (parquet(ROWS)[:-20], "not readable as Parquet"),
        (gzip.compress(JSONL.encode())[:-20], "damaged"),
        ('{"log_version": 2}', "Upgrade rl-rewards"),
    ],
    ids=lambda value: ascii(value)[-24:],
)
def test_a_fault_is_named_with_its_line(read, data, message):
    with pytest.raises(RewardError, match=message):
        read(data)


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(),
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=5,
)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(st.dictionaries(st.text(max_size=3), json_values, max_size=3), max_size=4), st.integers(1, 9))
def test_json_reads_the_same_wherever_the_buffer_ends(rows, chunk):
    class Trickle(io.StringIO):
        def read(self, size):
            return super().read(chunk)

    for text in (json.dumps(rows, indent=3), "\n".join(map(json.dumps, rows))):
        assert [row.data for row in JsonReader("", Trickle(text), "file").rows()] == rows


@pytest.mark.parametrize("cell", ["NaN", "nan", " #N/A ", "<NA>"])
def test_a_cell_with_no_value_is_a_missing_reference(read, cell):
    samples = read(f"prompt,completion,reference\nq,{cell},{cell}\nq,a,Nan\n")
    assert [(sample.completion, sample.reference) for sample in samples] == [(cell, None), ("a", "Nan")]


def test_a_point_that_may_be_a_thousands_mark_is_refused(read):
    with pytest.raises(RewardError, match=r"line 2.*Write the number plainly"):
        read("prompt;completion;answer\np;c;1.500\n")
    assert read("prompt;completion;answer\np;c;1.5\n")[0].reference == "1.5"


@pytest.mark.parametrize(
    "text",
    [
        'a,"two\nlines",1\nprompt,completion,answer\nz,b,2\n',
        "ask,reply,answer\nq,a,1\nq,rejected,2\n",
    ],
    ids=["the header was sorted with the rows", "a cell looks like a heading"],
)
def test_rows_above_the_header_are_not_dropped_as_a_title(read, text):
    with pytest.raises(RewardError, match="looks like a row, but the header seems to be line 3"):
        read(text)


@pytest.mark.parametrize("cell", ["#NAME?", "#DIV/0!"])
def test_a_spreadsheets_error_is_no_reference(read, cell):
    with pytest.raises(RewardError, match=r"line 2: the answer .* is a spreadsheet's error"):
        read(f"prompt,completion,answer\np,c,{cell}\n")
    assert read(json.dumps({"prompt": "p", "completion": "c", "answer": cell}))[0].reference == cell


def test_two_parquet_columns_of_one_name_are_refused(read):
    rows = pyarrow.table([["p"], ["4"], ["4"], ["5"]], names=["prompt", "completion", "answer", "answer"])
    with pytest.raises(RewardError, match="two columns are named 'answer'"):
        read(parquet(rows))


def test_a_parquet_date_that_python_cannot_hold_is_an_error_and_no_crash(read):
    rows = pyarrow.table({"prompt": ["p"], "time": pyarrow.array([2**60], pyarrow.timestamp("us"))})
    with pytest.raises(RewardError, match="not readable as Parquet"):
        read(parquet(rows))


FLOAT32 = pyarrow.float32()


@pytest.mark.parametrize(
    ("name", "data_type", "stored", "option", "reference"),
    [
        ("Answer", FLOAT32, 0.1, None, 0.1),
        ("answer", FLOAT32, None, None, None),
        ("answer", pyarrow.list_(FLOAT32), [0.1, 1e-7], None, [0.1, 1e-7]),
        ("reward_model", pyarrow.struct({"ground_truth": FLOAT32}), {"ground_truth": 0.1}, None, 0.1),
        ("meta", pyarrow.struct({"gold": FLOAT32}), {"gold": 0.1}, "meta.gold", 0.1),
    ],
)
def test_a_32_bit_reference_is_the_decimal_that_was_saved(read, name, data_type, stored, option, reference):
    rows = pyarrow.table({"prompt": ["p"], "completion": ["c"], name: pyarrow.array([stored], data_type)})
    assert read(parquet(rows), reference=option)[0].reference == reference
