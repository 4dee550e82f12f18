"""Running `audit` and `report` in this process, and opening their pages in a real browser."""

import json
import shutil
from contextlib import contextmanager

from typer.testing import CliRunner

from rl_rewards import Reward, as_reward
from rl_rewards.cli.main import app

# Each would set `window.hacked`, or ask for a file, if a page let it out of its element.
MARKUP = (
    "<script>window.hacked = 1</script>",
    "</pre></dd></code><img src=x onerror='window.hacked = 1'>",
    '"><svg onload="window.hacked = 1"><!--',
    "</title></style><link rel=stylesheet href=x.css>{{ 7 * 7 }}",
)
_OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]

audited = None  # the reward that `audit`'s config names


def command(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def audit(folder, reward, rows, *options):
    """The JSON result, with what was printed. `reward` may be a function of a sample."""
    global audited
    audited = reward if isinstance(reward, Reward) else as_reward(reward)
    config, output = folder / "reward.yaml", folder / "audit.json"
    config.write_text("{type: python, path: 'tests.support.pages:audited'}")
    source = write_rows(folder / "rows.jsonl", rows) if isinstance(rows, list) else rows
    ran = command("audit", config, source, "--json", output, *options)
    result = json.loads(output.read_text())
    assert ran.exit_code == (1 if result["findings"] else 0)
    return result | {
        "found": {finding["check"] for finding in result["findings"]},
        "cheats": {cheat["name"]: cheat for cheat in result["cheats"]},
        "stdout": ran.stdout,
        "stderr": ran.stderr,
    }


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    with sync_playwright() as playwright:  # with no path, it takes the one from `playwright install`
        yield playwright.chromium.launch(executable_path=path, args=_OFFLINE)
