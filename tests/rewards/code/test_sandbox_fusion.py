"""`Code` against a fake server that follows SandboxFusion's documented format and runs the test programs."""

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
    return reply(
        "Failed" if ran.returncode else "Success", result("Finished", ran.returncode, ran.stdout, ran.stderr)
    )


@pytest.mark.parametrize("form", ADDING)
def test_each_form_of_tests(form):
    programs = {ADDER: 1, "def add(a, b): return 3": 0, "def add(a, b): os._exit(0)": 0}
    with closing(FakeServer(run_code)) as server, Code(url=server.url) as reward:
        assert {program: judge(reward, program, ADDING[form]).value for program in programs} == programs


@pytest.mark.parametrize("form", DECODING)
def test_a_failing_statement_in_the_prompt_does_not_stop_the_later_ones(form):
    with closing(FakeServer(run_code)) as server, Code(url=server.url) as reward:
        scores = {reply: judge(reward, reply, DECODING[form], BROKEN_PROMPT).value for reply in DECODERS}
    assert scores == DECODERS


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
    sent = {
        "code": "int main() {}\n",
        "language": "cpp",
        "stdin": "1\n",
        "run_timeout": 3,
        "memory_limit_MB": 2048,
    }
    assert server.seen[0].body.items() >= sent.items()


def test_a_row_s_checker_is_not_ignored():
    with closing(FakeServer(run_code)) as server, Code(url=server.url) as reward:  # noqa: SIM117
        with pytest.raises(RewardError, match="checker of their own"):
            judge(reward, DOUBLER, {"official_tests": DOUBLING, "generated_checker": "print(1)"})
