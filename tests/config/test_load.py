import json
import pickle
import sys
import traceback

import pytest

import rl_rewards
from rl_rewards import RewardError, Verifier, load
from rl_rewards.config.kinds import KINDS
from tests.support.commands import run
from tests.support.docs import ROOT
from tests.support.rewards import samples, values

TREE = """\
type: sum
weights: {shape: 1e-1}
parts:
  correct:
    type: cascade
    stages: [verifier, {type: format, pattern: "forty"}]
  shape: {type: gate, condition: {type: format}, reward: verifier, otherwise: -1}
"""


@pytest.fixture
def config(tmp_path):
    def write(text, name="reward.yaml"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write


@pytest.mark.parametrize(
    "text",
    [
        TREE,
        "\ufeff" + TREE.replace("\n", "\r\n\r\n"),
        TREE.encode("utf-16"),
        TREE.replace("type: sum", "Type: SUM"),
        "---\n" + TREE.replace("otherwise: -1", 'otherwise: "-1"'),
    ],
)
def test_a_tree_loads_however_it_was_saved(config, text):
    batch = samples("<think>a</think>40", "forty", "41", reference="40")
    assert values(load(config(text)), batch) == pytest.approx([1.1, 0.9, -0.1])


def test_json_and_a_bare_type_load(config):
    assert isinstance(load("verifier"), Verifier)
    assert (
        load(config(json.dumps({"type": "length", "max_tokens": 9}, indent="\t"), "a.json")).max_tokens == 9
    )


def test_words_that_old_yaml_takes_for_other_values_stay_words(config):
    reward = load(
        config("type: route\ncolumn: language\nroutes: {no: {type: format, answer: yes}, 010: format}")
    )
    assert list(reward.routes) == ["no", "010"]
    assert reward.routes["no"].answer is True


def test_variables_are_expanded_as_text(config, monkeypatch):
    monkeypatch.setenv("WORDS", "a: [b")
    assert load(config("type: format\npattern: ${WORDS}] $${KEPT} ${UNSET:-c}")).pattern == (
        "a: [b] ${KEPT} c"
    )
    monkeypatch.setenv("TOKENS", "12")
    assert load(config("type: length\nmax_tokens: ${TOKENS}")).max_tokens == 12


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            TREE.replace("pattern", "patern"),
            r"at parts.correct.stages\[1\].patern: .* Did you mean 'pattern'",
        ),
        (TREE.replace("cascade", "cascad"), "at parts.correct.type: .* Did you mean 'cascade'"),
        (TREE.replace(", otherwise: -1", ""), "at parts.shape: type gate needs 'otherwise'"),
        (TREE.replace("otherwise: -1", "otherwise: low"), "at parts.shape: Gate: bad 'otherwise'"),
        (TREE.replace("forty", "${NOT_SET}"), "pattern: the environment variable NOT_SET is not set"),
        (TREE.replace('"forty"', "${HOME}"), "put quotes round"),
        (TREE + "weights: {}", "line 8, column 1: 'weights' is given twice"),
        (TREE.replace("  shape", "\tshape"), "line 7.*spaces, not tabs"),
        ('{"type": "format", "type": "verifier"}', "given twice"),
        ("{type: cascade, stages: [{type: normalize, reward: verifier}]}", "Normalize needs whole groups"),
        ("type:\xa0format\nthink: true", "Line 1 has a no-break space"),
        ('// mine\n{\n"type": "format"}', "Line 1 looks like a comment"),
        ("```yaml\ntype: format\n```", "Remove the lines of ```"),
        ("", "found nothing"),
        ("kind: sum", "'type' is missing"),
        (b"type: format\npattern: caf\xe9", "line 2: this is not UTF-8"),
        ("[" * 5000, "nested more than 64"),
        ("&a {type: tolerate, reward: *a}", "nested more than 64"),
        (
            "a0: &a0 [0]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
            "100,000 values",
        ),
        ("type: !!python/object/apply:os.getcwd []", "constructor"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_fault_is_named_with_its_place(config, text, message):
    with pytest.raises(RewardError, match=message):
        load(config(text))


def test_a_syntax_error_does_not_quote_the_line(config):
    path = config('type: remote\nurl: "http://host/?token=s3cret')
    with pytest.raises(RewardError) as raised:
        load(path)
    assert "s3cret" not in "".join(traceback.format_exception(raised.value))


MODULE = """
from rl_rewards import Reward, as_reward

def plain(sample):
    return {0}

@as_reward
def decorated(sample):
    return {0}

class Constant(Reward):
    def __init__(self, value={0}):
        self.value = value

    async def evaluate(self, samples):
        return [self.value] * len(samples)
"""


@pytest.mark.parametrize("path", ["mine:plain", "mine:decorated", "mine:Constant", "mine.py:plain"])
def test_each_config_finds_the_module_beside_it(config, path):
    for value in (1, 2):
        config(MODULE.format(value), f"{value}/mine.py")
        assert values(load(config(f"type: python\npath: {path}", f"{value}/r.yaml")), samples("a")) == [value]


def test_a_python_reward_takes_arguments_and_pickles_into_another_process(config):
    config(MODULE.format(1), "mine.py")
    reward = load(config("{type: python, path: 'mine:Constant', args: {value: 7}}"))
    script = f"import pickle; print(pickle.loads({pickle.dumps(reward)!r})(prompts=['p'], completions=['c']))"
    assert run(sys.executable, "-c", script, check=True).stdout == "[7.0]\n"
    with pytest.raises(RewardError, match="Did you mean 'plain'"):
        load(config("{type: python, path: 'mine:plane'}"))


def test_every_public_reward_has_a_type():
    public = {name: getattr(rl_rewards, name) for name in rl_rewards.__all__}
    rewards = {
        name for name, value in public.items() if rl_rewards.Reward in getattr(value, "__mro__", ())[1:]
    }
    assert rewards == {name for _, name in KINDS.values()} - {"PythonReward"}


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.name)
def test_the_shipped_configs_load(path):
    assert isinstance(pickle.loads(pickle.dumps(load(path))), rl_rewards.Reward)


@pytest.mark.parametrize(
    "text",
    [
        "{type: remote, url:http://host?token=SECRET}",
        "{type:remote, url:http://host?token=SECRET}",
        "{type: remote, url=http://user:SECRET@host}",
        "{type: remote, url http://host/SECRET}",
        "{type: remote, http://host/SECRET}",
        "{type: remote, url:http://host/SECRET, url:http://host/SECRET}",
        '{"type": "remote", "url=SECRET": 1, "url=SECRET": 1}',
        "type: remote url:http://h/SECRET",
        "type: remote\n  url:http://h/SECRET",
        "url:http://host?token=SECRET",
        "{type: sum, parts: {url:http://host/SECRET}}",
        "{type: sum, parts: [url:http://host/SECRET]}",
        "{type: remote, url: *SECRET}",
        "{type: remote, url: !SECRET }",
        "{type: remote, url: !SECRET!x }",
    ],
)
def test_a_slip_shows_no_secret(tmp_path, text):
    (tmp_path / "reward.yaml").write_text(text)
    with pytest.raises(ValueError, match=r"reward\.yaml") as raised:
        load(tmp_path / "reward.yaml")
    assert "secret" not in "".join(traceback.format_exception(raised.value)).lower().replace("no_secret", "")


def test_a_setting_that_is_a_function_is_named_by_its_path(tmp_path):
    (tmp_path / "own.py").write_text("def first_word(sample): return sample.final_text.split()[0]")
    config = tmp_path / "reward.yaml"
    config.write_text("{type: verifier, extract: 'own.py:first_word'}")
    reward = pickle.loads(pickle.dumps(load(config)))
    assert reward(prompts=["q"], completions=["7 or 8"], answer=[7]) == [1]
    config.write_text("{type: verifier, extract: 'own.py:frist_word'}")
    with pytest.raises(RewardError, match=r"at extract: .*Did you mean 'first_word'"):
        load(config)


@pytest.mark.parametrize(
    ("text", "fix"),
    [
        ("{type: sum, parts: ['mine.py:brief']}", "type: python, path"),
        ("{type: sum, parts: [{type: format, weight: 0.1}]}", "weights beside its parts"),
        ("{type: python, path: 'mine.py:Short', limit: 20}", "go under `args`"),
        ("{type: python, path: 'mine.py:brief', args: {limit: 5}}", "functools.partial"),
        ("{type: python, path: mine.py}", "file.py:name"),
    ],
)
def test_a_mistake_in_naming_your_own_reward_gets_its_fix(config, text, fix):
    config("def brief(sample, limit=20): return len(sample.text) < limit", "mine.py")
    with pytest.raises(RewardError, match=fix):
        load(config(text))


@pytest.mark.parametrize("name", ["", ":brief"])
def test_a_python_file_in_place_of_a_config_is_told_how_to_be_named_in_one(config, name):
    file = config("def brief(sample): return 1", "mine.py")
    with pytest.raises(RewardError, match=r"is not a config.*type: python"):
        load(f"{file}{name}")
