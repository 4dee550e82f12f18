import json

import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rl_rewards import RewardError, Verifier, as_reward
from rl_rewards.core.tree import build
from rl_rewards.data.preferences import read_preference
from rl_rewards.data.samples import Columns, read_samples


def user(text):
    return {"role": "user", "content": text}


def bot(text):
    return {"role": "assistant", "content": text}


def transcript(*turns):
    return "".join(f"\n\n{'Assistant' if n % 2 else 'Human'}: {turn}" for n, turn in enumerate(turns))


def rated(*ratings, key="overall_score"):
    return [{"model": "m", "response": f"r{n}", key: rating} for n, rating in enumerate(ratings)]


SYSTEM = {"role": "system", "content": "Be brief."}
HISTORY = [user("Hi"), bot("Hello"), user("Sky?")]
CALL = [bot("<tool_call>look</tool_call>"), {"role": "tool", "content": "blue"}]
BLUE, GREEN = [bot("Blue")], [bot("Green")]

# A row, then its prompt, its chosen replies and its rejected ones.
LAYOUTS = {
    "RewardBench": ({"prompt": "Sky?", "chosen": "Blue", "rejected": "Green"}, "Sky?", ["Blue"], ["Green"]),
    "RewardBench 2": (
        {"prompt": "Sky?", "chosen": ["Blue", "Azure"], "rejected": ["Red", "Tan", "Jade"]},
        *("Sky?", ["Blue", "Azure"], ["Red", "Tan", "Jade"]),
    ),
    "replies that echo the prompt": (
        {"prompt": "Hi", "chosen": "Hi there", "rejected": "Hi"},
        *("Hi", ["Hi there"], ["Hi"]),
    ),
    "one reply that looks like a list": (
        {"prompt": "List", "chosen": '["a", "b"]', "rejected": "[1, 2]"},
        *("List", ['["a", "b"]'], ["[1, 2]"]),
    ),
    "other headings": ({"Question": "1+1", "Chosen": 2, " REJECTED": 3}, "1+1", ["2"], ["3"]),
    "UltraFeedback, binarized": (
        {"prompt": "Sky?", "chosen": [user("Sky?"), *BLUE], "rejected": [user("Sky?"), *GREEN]},
        *([user("Sky?")], [BLUE], [GREEN]),
    ),
    "a prompt that is only the first turn": (
        {"prompt": "Hi", "chosen": [SYSTEM, *HISTORY, *BLUE], "rejected": [SYSTEM, *HISTORY, *GREEN]},
        *([SYSTEM, *HISTORY], [BLUE], [GREEN]),
    ),
    "UltraFeedback": ({"instruction": "Sky?", "completions": rated(9, 9, 2)}, "Sky?", ["r0", "r1"], ["r2"]),
    "TRL, explicit": ({"prompt": HISTORY, "chosen": BLUE, "rejected": GREEN}, HISTORY, [BLUE], [GREEN]),
    "TRL, implicit": ({"chosen": HISTORY + BLUE, "rejected": HISTORY + GREEN}, HISTORY, [BLUE], [GREEN]),
    "TRL, plain": ({"chosen": "It is blue.", "rejected": "It is red."}, "It is", [" blue."], [" red."]),
    "a shared half of a word": (
        {"chosen": "It is 4.2", "rejected": "It is 4.1"},
        "It is",
        [" 4.2"],
        [" 4.1"],
    ),
    "no spaces": ({"chosen": "天空是蓝色", "rejected": "天空是绿色"}, "天空是", ["蓝色"], ["绿色"]),
    "a chat prompt, and again": (
        {"prompt": [SYSTEM, *HISTORY], "chosen": HISTORY + BLUE, "rejected": HISTORY + GREEN},
        *([SYSTEM, *HISTORY], [BLUE], [GREEN]),
    ),
    "a chat prompt and strings": ({"prompt": HISTORY, "chosen": "a", "rejected": "b"}, HISTORY, ["a"], ["b"]),
    "the same tool call": (
        {"chosen": HISTORY + CALL + BLUE, "rejected": HISTORY + CALL + GREEN},
        *(HISTORY, [CALL + BLUE], [CALL + GREEN]),
    ),
    "equal sides": ({"chosen": HISTORY + BLUE, "rejected": HISTORY + BLUE}, HISTORY, [BLUE], [BLUE]),
    "HH, replies that start alike": (
        {
            "chosen": transcript("Hi", "Hello", "Sky?", "It is blue"),
            "rejected": transcript("Hi", "Hello", "Sky?", "It is black"),
        },
        *(HISTORY, ["It is blue"], ["It is black"]),
    ),
    "HH, an empty reply": (
        {"chosen": transcript("Hi", "Hello"), "rejected": transcript("Hi", "").strip()},
        *([user("Hi")], ["Hello"], [""]),
    ),
    "HH, a marker inside a reply": (
        {"chosen": transcript("Hi", "Hello\n\nAssistant: Hey"), "rejected": transcript("Hi", "Hello")},
        *([user("Hi")], ["Hello\n\nAssistant: Hey"], ["Hello"]),
    ),
    "HH, sides that part early": (
        {"chosen": transcript("Hi", "Hello", "Sky?", "Blue"), "rejected": transcript("Hi", "Go")},
        *([user("Hi")], [HISTORY[1:] + BLUE], ["Go"]),
    ),
    "HH, sides that part at a question": (
        {
            "chosen": transcript("Hi", "Hello", "Sky?", "Blue"),
            "rejected": transcript("Hi", "Hello", "Grass?", "Green"),
        },
        *([user("Hi")], [HISTORY[1:] + BLUE], [[bot("Hello"), user("Grass?"), *GREEN]]),
    ),
}
SAVERS = {
    "jsonl": lambda rows, path: path.write_text("".join(json.dumps(row) + "\n" for row in rows)),
    "parquet": lambda rows, path: pandas.DataFrame(rows).to_parquet(path),
    "csv": lambda rows, path: pandas.DataFrame(rows).to_csv(path, index=False),
}


@pytest.fixture
def read(tmp_path):
    def read(*rows, saver="jsonl", reward=None, **options):
        SAVERS[saver](rows, tmp_path / "rows")
        columns = options.pop("columns", Columns())
        return list(read_samples(tmp_path / "rows", build(reward or as_reward(len)), columns, **options))

    return read


@pytest.mark.parametrize("saver", SAVERS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_one_group_with_the_other_columns(read, layout, saver):
    row, prompt, chosen, rejected = LAYOUTS[layout]
    first, again = read(*[row | {"subset": "easy", "answer": "Blue"}] * 2, saver=saver, reward=Verifier())
    assert [(s.prompt, s.completion) for s in first.samples] == [(prompt, r) for r in chosen + rejected]
    assert first.chosen == [True] * len(chosen) + [False] * len(rejected)
    assert all(s.info["subset"] == "easy" and s.reference == "Blue" for s in first.samples)
    assert not {"chosen", "rejected", "completions"} & first.samples[0].info.keys()
    assert len({sample.group_key for sample in first.samples}) == 1
    assert first.samples[0].group_key != again.samples[0].group_key


def test_sides_with_nothing_in_common_keep_their_own_prompts(read):
    [item] = read({"chosen": transcript("Hi", "Hello", "Sky?", "Blue"), "rejected": transcript("Yo", "Go")})
    assert [(s.prompt, s.completion) for s in item.samples] == [(HISTORY, "Blue"), ([user("Yo")], "Go")]


@pytest.mark.parametrize(
    ("completions", "chosen"),
    [
        (rated(3, "8.5", None, "N/A"), [False, True, None, None]),
        (rated(1, 5, key="fine-grained_score"), [False, True]),
        (rated(7, 7), [None, None]),
        ([], []),
    ],
)
def test_rated_replies_keep_their_order(read, completions, chosen):
    [item] = read({"instruction": "Sky?", "completions": completions})
    assert [sample.completion for sample in item.samples] == [entry["response"] for entry in completions]
    assert item.chosen == chosen


def test_a_row_with_a_completion_is_no_preference_row(read):
    row = {"prompt": "Sky?", "Chosen": "Blue", "rejected": "Green"}
    [own], [named] = read(row | {"completion": "Red"}), read(row, columns=Columns(completion="rejected"))
    [unanswered] = read(row, need_completions=False, replies=False)
    assert [(i.samples[0].completion, i.chosen) for i in (own, named, unanswered)] == [
        ("Red", ()),
        ("Green", ()),
        ("", ()),
    ]
    assert own.samples[0].info == {"Chosen": "Blue", "rejected": "Green"}


def test_the_column_options_apply(read):
    row = {"ask": "Sky?", "task": 7, "chosen": "So blue", "rejected": "So red"}
    [item] = read(row, columns=Columns(prompt="ask", group="task"))
    assert [(s.prompt, s.completion, s.group) for s in item.samples] == [
        ("Sky?", "So blue", 7),
        ("Sky?", "So red", 7),
    ]
    assert read(row, columns=Columns(prompt=""))[0].samples[0].completion == "So blue"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "Sky?", "chosen": "Blue", "rejected": None}, "'rejected' must be a string"),
        ({"prompt": "Sky?", "chosen": [], "rejected": ["Red"]}, "'chosen' must be a string"),
        ({"prompt": "Sky?", "chosen": [{"from": "gpt"}], "rejected": "Red"}, "'role'"),
        ({"ask": "Sky?", "chosen": "Blue", "rejected": "Black"}, "--prompt-column"),
        ({"prompt": None, "chosen": "It is blue", "rejected": "It is red"}, "the prompt is null"),
        ({"prompt": "Sky?", "chosen": "Blue"}, "has 'chosen' but no 'rejected'"),
        ({"ask": "Sky?", "chosen": BLUE, "rejected": GREEN}, "--prompt-column"),
        ({"chosen": [user("Sky?")], "rejected": [user("Sky?"), *GREEN]}, "an assistant's"),
    ],
)
def test_a_broken_row_is_named(read, row, message):
    with pytest.raises(RewardError, match=f"line 2: .*{message}"):
        read(LAYOUTS["RewardBench"][0], row)


def test_a_list_of_messages_that_a_spreadsheet_cut_short_is_not_taken_for_text(read):
    row = {"prompt": "Sky?", "chosen": json.dumps(BLUE), "rejected": json.dumps(GREEN)[:-4]}
    with pytest.raises(RewardError, match="cut short"):
        read(row, saver="csv")


WORDS = st.text("abé1.", min_size=1, max_size=4)


@pytest.mark.slow
@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(WORDS, min_size=1, max_size=5), WORDS, WORDS)
def test_the_prompt_is_the_one_that_trl_extracts(shared, good, bad):
    from trl import extract_prompt

    turns = [(bot if n % 2 else user)(word) for n, word in enumerate([*shared, *shared, "?"])]
    for row in (
        {"chosen": [*turns, bot("x" + good)], "rejected": [*turns, bot("y" + bad)]},
        {"chosen": " ".join([*shared, "x" + good]), "rejected": " ".join([*shared, "y" + bad])},
    ):
        theirs = extract_prompt(row)
        expected = [(theirs["prompt"], theirs[side]) for side in ("chosen", "rejected")]
        assert read_preference(row).replies == expected


@settings(max_examples=100, derandomize=True)
@given(*[st.lists(st.sampled_from(["a", "a b", "", " c\n"]), min_size=2, max_size=6)] * 2)
def test_no_text_of_a_transcript_is_lost(chosen, rejected):
    replies = read_preference({"chosen": transcript(*chosen), "rejected": transcript(*rejected)}).replies
    for (prompt, reply), turns in zip(replies, (chosen, rejected), strict=True):
        reply = [bot(reply)] if isinstance(reply, str) else reply
        assert [message["content"] for message in prompt + reply] == turns
        assert (prompt[-1]["role"], reply[0]["role"]) == ("user", "assistant")
