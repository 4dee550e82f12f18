import json

import pytest

from tests.support.commands import COMMAND, run

TABLE = "prompt,completion,answer\nWhat is 2 € + 2 €?,It is 4.,4\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "excel.csv").write_bytes(TABLE.encode("cp1252"))


@pytest.mark.parametrize("command", [["score"], ["audit"], ["serve", "--port", "0"]], ids=lambda c: c[0])
@pytest.mark.parametrize(
    ("flags", "message"),
    [([], "line 2: this is not UTF-8"), (["--encoding", "excel"], "no such text encoding")],
)
def test_each_command_names_the_flag(command, flags, message):
    source = ["--references", "excel.csv"] if "serve" in command else ["excel.csv"]
    result = run(*COMMAND, *command, "verifier", *source, *flags)
    assert result.returncode == 2
    assert message in result.stderr and "--encoding" in result.stderr


def test_score_writes_utf_8_whatever_it_read(tmp_path):
    run(*COMMAND, "score", "verifier", "excel.csv", "--encoding", "cp1252", "-o", "out.jsonl", check=True)
    row = json.loads((tmp_path / "out.jsonl").read_bytes())
    assert (row["prompt"], row["score"]) == ("What is 2 € + 2 €?", 1)


def test_audit_reads_the_named_encoding():
    result = run(*COMMAND, "audit", "verifier", "excel.csv", "--encoding", "cp1252")
    assert "Auditing 1 prompt from 1 row" in result.stderr


def test_rrhf_reads_the_named_encoding(tmp_path):
    (tmp_path / "rrhf.jsonl").write_bytes('["Café?", [], "Oui", "Non"]'.encode("cp1252"))
    flags = ["--format", "rrhf", "--encoding", "cp1252", "-o", "out.json"]
    run(*COMMAND, "score", "format", "rrhf.jsonl", *flags, check=True)
    assert json.loads((tmp_path / "out.json").read_bytes())[0]["prompt"] == "Café?"
