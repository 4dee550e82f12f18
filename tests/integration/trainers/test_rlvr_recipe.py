"""The recipe for arXiv 2503.23829 against its released server's formulas, with a scripted judge."""

import json
from statistics import mean, pstdev, stdev

import pytest

from tests.support import fake_servers
from tests.support.openrlhf import launch
from tests.support.server import chatml

SYSTEM = {"role": "system", "content": "Think, then answer on the last line."}
DATA = [
    {"query": [SYSTEM, {"role": "user", "content": question}], "label": label}
    for question, label in [("Capital of Peru?", "Lima"), ("秘鲁在哪个洲？", "南美洲")]
]
# By reference and last line: the probabilities of the judge's first token.
VERDICTS = {
    ("Lima", "It is Lima."): {"YES": 0.7, " yes": 0.2, "NO": 0.05, "Well": 0.05},
    ("Lima", "Cusco"): {"NO": 0.6, "No": 0.2, "YES": 0.1},
    ("Lima", "Lima or Quito"): {"NO": 0.4, "YES": 0.3, "Yes": 0.2},
    ("南美洲", "亚洲"): {"NO": 0.9, "YES": 0.03},
}
COMPLETIONS = [
    "Cusco was.\n\nIt is Lima.\n\n",
    "Lima?\nCusco",
    "Lima or Quito",
    " \n",
    *["南美洲?\n亚洲"] * 4,
]
RAW = {"soft": [0.9 / 0.95, 0.1 / 0.9, 0.5 / 0.9, 0, *[0.03 / 0.93] * 4], "hard": [1, 0, 1, 0, 0, 0, 0, 0]}
CHATS = [row["query"] for row in DATA for _ in range(4)]


def judge(seen):
    text = fake_servers.user_text(seen)
    reference, response = (text.split(f"<{tag}>\n")[1].split("\n</")[0] for tag in ("reference", "response"))
    probabilities = VERDICTS[reference, response]
    return fake_servers.chat(fake_servers.token(max(probabilities, key=probabilities.get), probabilities))


def z_scores(values, by):
    groups = [values] if by == "batch" else [values[:4], values[4:]]
    return [(v - mean(group)) / stdev(group) if stdev(group) else 0 for group in groups for v in group]


@pytest.fixture
def start(tmp_path):
    (tmp_path / "train.json").write_text(json.dumps(DATA, ensure_ascii=False))
    with fake_servers.serving(judge) as server:
        yield lambda **variables: launch(
            "openrlhf_rlvr.sh", tmp_path, DATA="train.json", JUDGE_URL=f"{server.url}/v1", GPUS=1, **variables
        )


def logged(folder):
    return [json.loads(line) for line in (folder / "runs/rlvr/rewards.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("by", ["batch", "group"])
@pytest.mark.parametrize("mode", ["soft", "hard"])
def test_the_server_normalizes_for_an_old_client(openrlhf, start, tmp_path, mode, by):
    queries = [
        chatml(c[1]["content"], text, c[0]["content"]) for c, text in zip(CHATS, COMPLETIONS, strict=True)
    ]
    with start(version="0.6.4", MODE=mode, NORMALIZE=by) as run:
        args = openrlhf.parse(run.flags, "0.6.4")
        rewards = openrlhf.old_client("0.5.7").remote_rm_fn(args.remote_rm_url[0], queries)
    assert (args.advantage_estimator, args.n_samples_per_prompt) == ("reinforce", 4)
    assert rewards.tolist() == pytest.approx(z_scores(RAW[mode], by), abs=1e-6)
    assert [row["parts"]["raw"]["score"] for row in logged(tmp_path)] == pytest.approx(RAW[mode])


@pytest.mark.parametrize(("mode", "by"), [("soft", "group"), ("hard", "batch")])
def test_for_0_11_2_the_server_gathers_groups_and_the_estimator_takes_the_batch(
    openrlhf, start, tmp_path, mode, by
):
    with start(MODE=mode, NORMALIZE=by) as run:
        args = openrlhf.parse(run.flags)
        results = openrlhf.roll_out(
            args.reward.remote_url, list(zip(CHATS, COMPLETIONS, [""] * 8, strict=True))
        )
    rewards = z_scores(RAW[mode], by) if by == "group" else RAW[mode]
    assert (args.data.input_key, args.data.label_key) == ("query", None)
    assert [result["reward"][0] for result in results] == pytest.approx(rewards)
    assert sorted(row["score"] for row in logged(tmp_path)) == pytest.approx(sorted(rewards))
    # OpenRLHF standardises a batch over its tokens, so a long response weighs more.
    tokens = [r for r, text in zip(rewards, COMPLETIONS, strict=True) for _ in range(len(text.encode()) + 1)]
    advantages = openrlhf.at_last_token(openrlhf.experiences(results, args), "advantages")
    assert advantages == pytest.approx([(r - mean(tokens)) / pstdev(tokens) for r in rewards], abs=1e-5)
