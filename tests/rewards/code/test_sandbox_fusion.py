"""`Code` against a fake server that has SandboxFusion's format, and runs the test programs."""

import base64
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from rl_rewards import Code, RewardError, Sample
from tests.support.fake_servers import FakeServer
from tests.support.programs import ADDER, ADDING, BROKEN_PROMPT, DECODERS, DECODING, DOUBLER, DOUBLING, judge


def result(status="Finished", return_code=0, stdout="", stderr=""):
    return {"status": status, "return_code": return_code, "stdout": stdout, "stderr": stderr}


def reply(status, run=None, compiled=None):
    return {"status": status, "message": "", "compile_result": compiled, "run_result": run, "files": {}}


def run_code(seen):
    assert seen.path == "/run_code" and seen.body["language"] == "python"
    with tempfile.TemporaryDirectory() as folder:
        for name, content in seen.body.get("files", {}).items():
            Path(folder, name).write_bytes(base64.b64decode(content))
        Path(folder, "main.py").write_text(seen.body["code"])
        options = {"env": {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}, "capture_output": True, "text": True}
        ran = subprocess.run(
            [sys.executable, "main.py"], input=seen.body.get("stdin", ""), cwd=folder, **options
        )
        made = [Path(folder, name) for name in seen.body["fetch_files"]]
        files = {path.name: base64.b64encode(path.read_bytes()).decode() for path in made if path.exists()}
    assert "memory_limit_MB" not in seen.body  # The real server would give every thread a stack that large.
    assert len(ran.stdout + ran.stderr) < 1 << 16  # It would hang, since it reads these only after the exit.
    outcome = result("Finished", ran.returncode, ran.stdout, ran.stderr)
    return reply("Failed" if ran.returncode else "Success", outcome) | {"files": files}


@pytest.fixture(scope="module")
def remote():
    with closing(FakeServer(run_code)) as server, Code(url=server.url, memory="1GiB") as reward:
        yield reward


def test_calls(remote):
    programs = {ADDER: 1, "def add(a, b): return 3": 0, "def add(a, b): os._exit(0)": 0}
    assert {program: judge(remote, program, ADDING["calls"]).value for program in programs} == programs
    assert {
        reply: judge(remote, reply, DECODING["calls"], BROKEN_PROMPT).value for reply in DECODERS
    } == DECODERS


@pytest.mark.parametrize("form", ["asserts", "check", "pytest"])
def test_tests_that_the_program_could_cheat_are_refused(remote, form):
    with pytest.raises(RewardError, match=r"forge the verdict.*no url"):
        judge(remote, ADDER, ADDING[form])


@pytest.mark.parametrize(
    ("program", "output", "reason"),
    [
        ("print('x' * 600_000, file=sys.stderr)\nprint('y' * 600_000)", "y" * 600_000, "passed"),
        ("def depth(n): return n and 1 + depth(n - 1)\nprint(depth(20_000))", "20000", "passed"),
        ("print(10**5000)", "1" + "0" * 5000, "passed"),
        ("import numpy\nthreading.Thread(target=print, args=[numpy.int64(1)]).start()", "1", "passed"),
        ("bytearray(2 << 30)", "1", "memory limit"),
        ("1 / 0", "1", "ZeroDivisionError: division by zero"),
    ],
    ids=lambda value: value[:20],
)
def test_a_program_has_the_limits_of_our_own_sandbox(remote, program, output, reason):
    assert reason in judge(remote, program, [{"input": "", "output": output}]).reason


def test_an_output_that_the_server_cannot_read_is_refused(remote):
    with pytest.raises(RewardError, match="cannot read an output of 600,000 bytes in java"):
        judge(remote, "", {"language": "java", "test_cases": [{"input": "", "output": "y" * 600_000}]})


def test_expected_output_is_never_sent():
    with closing(FakeServer(run_code)) as server, Code(partial=True, url=f"{server.url}/run_code") as reward:
        assert judge(reward, DOUBLER, DOUBLING).value == 1
        score = judge(reward, "print(min(2 * int(input()), 99))", DOUBLING)
    assert score.value == 2 / 3 and score.reason.startswith(
        "test 3 of 3: wrong answer: expected '600', got '99'"
    )
    assert not any("600" in str(seen.body) for seen in server.seen)


@pytest.mark.parametrize(
    ("answer", "value", "reason"),
    [
        (reply("Success", result(stdout="2\n"), result()), 1, "passed 1 of 1"),
        (
            reply("Failed", None, result(return_code=1, stderr="a.cpp: error")),
            0,
            "the compiler: a.cpp: error",
        ),
        (reply("Failed", result("TimeLimitExceeded", None), result()), 0, "time limit"),
        (reply("SandboxError"), None, "sandbox failed"),
        (reply("Failed", result("Error", None)), None, "could not run"),
        (reply("Success"), None, "bad reply"),
    ],
)
def test_another_language_and_the_server_s_own_faults(answer, value, reason):
    text = "```cpp\nint main() {}\n```\nRun it:\n```bash\n./main\n```"
    sample = Sample("Double it.", text, {"language": "C++", "test_cases": DOUBLING[:1]})
    with closing(FakeServer(lambda _: answer)) as server, Code(timeout=3, url=server.url) as reward:
        (score,) = reward.score([sample])
    assert score.value == value and reason in score.reason
    sent = server.seen[0].body
    assert (sent["language"], sent["stdin"], sent["run_timeout"]) == ("cpp", "1\n", 3)
    assert sent["code"].startswith("int main() {}\n")


def test_a_row_s_checker_is_not_ignored():
    with closing(FakeServer(run_code)) as server, Code(url=server.url) as reward:  # noqa: SIM117
        with pytest.raises(RewardError, match="checker of their own"):
            judge(reward, DOUBLER, {"official_tests": DOUBLING, "generated_checker": "print(1)"})
