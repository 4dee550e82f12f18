import json
import os
import subprocess

from tests.support.commands import COMMAND, environment


def test_the_files_are_written_though_no_one_reads_the_table(tmp_path):
    row = {"prompt": "1 + 1?", "chosen": "2", "rejected": "3", "answer": "2"}
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    reader, writer = os.pipe()
    os.close(reader)
    command = [*COMMAND, "compare", "verifier", "rows.jsonl", "--json", "out.json"]
    with open(writer) as closed_pipe:
        subprocess.run(command, cwd=tmp_path, env=environment(), stdout=closed_pipe, check=True)
    assert json.loads((tmp_path / "out.json").read_text())["rewards"][0]["accuracy"] == 1
