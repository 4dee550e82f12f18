"""Made-up rows in each data set's layout, through TRL's call, `score` and `audit`."""

import json

import datasets
import pytest

from rl_rewards import Cascade, RewardError, Sample, ShortAnswer, Tolerate, as_reward
from tests.support.pages import audit, command, write_rows

QUESTION = "who discovered radium"
DOCUMENT = ["<P>", "Radium", "was", "found", "by", "Marie", "Curie", "and", "Pierre", "Curie", "</P>"]
MARIE, PIERRE = {"start_token": 5, "end_token": 7}, {"start_token": 8, "end_token": 10}
ANNOTATIONS = [
    {"short_answers": [], "yes_no_answer": "NONE"},
    {"short_answers": [MARIE], "yes_no_answer": "NONE"},
]
ROWS = {
    "squad": {
        "question": QUESTION,
        "context": "...",
        "answers": {"text": ["Marie Curie"], "answer_start": [3]},
    },
    "squad's own": {"question": QUESTION, "answers": [{"text": "Marie Curie", "answer_start": 3}]},
    "trivia_qa": {
        "question": QUESTION,
        "answer": {
            "value": "Madame Curie",
            "aliases": ["Marie Curie"],
            "normalized_aliases": ["marie curie"],
        },
    },
    "trivia_qa's own": {
        "Question": QUESTION,
        "Answer": {"Value": "Madame Curie", "Aliases": ["Marie Curie"]},
    },
    "nq_open": {"question": QUESTION, "answer": ["Madame Curie", "Marie Curie"]},
    "natural_questions": {
        "question": {"text": QUESTION, "tokens": QUESTION.split()},
        "annotations": {
            "id": ["1", "2"],
            "short_answers": [{"text": []}, {"text": ["Marie Curie"]}],
            "yes_no_answer": [-1, -1],
        },
    },
    "natural_questions' own": {
        "question_text": QUESTION,
        "document_tokens": [{"token": token} for token in DOCUMENT],
        "annotations": ANNOTATIONS,
    },
    "natural_questions simplified": {
        "question_text": QUESTION,
        "document_text": " ".join(DOCUMENT),
        "annotations": ANNOTATIONS,
    },
    "flashrag": {"question": QUESTION, "golden_answers": ["Marie Curie"]},
    "search_r1": {
        "prompt": [{"role": "user", "content": QUESTION}],
        "reward_model": {"style": "rule", "ground_truth": {"target": ["Madame Curie", "Marie Curie"]}},
    },
}
REPLIES = ["<answer>Marie Curie</answer>", "<answer>Lise Meitner</answer>", ""]


def call(row, replies, reward=None):
    columns = {name: [value] * len(replies) for name, value in row.items() if name != "prompt"}
    return (reward or ShortAnswer())(prompts=[QUESTION] * len(replies), completions=replies, **columns)


@pytest.mark.parametrize(
    "name", [name for name in ROWS if name != "trivia_qa's own"]
)  # Its names have capitals.
def test_trls_call_reads_the_row(name):
    assert call(ROWS[name], REPLIES) == [1, 0, 0]


# A table's cell holds Search-R1's `reward_model` as text, into which no column name reaches.
FILES = [(name, suffix) for name in ROWS for suffix in ("jsonl", "parquet", "csv")]
FILES.remove(("search_r1", "csv"))


@pytest.mark.parametrize(("name", "suffix"), FILES)
def test_score_reads_the_row(name, suffix, tmp_path):
    rows = [ROWS[name] | {"completion": reply} for reply in REPLIES[:2]]
    source, output = tmp_path / f"rows.{suffix}", tmp_path / "scores.jsonl"
    data = datasets.Dataset.from_list(rows)
    {"jsonl": data.to_json, "parquet": data.to_parquet, "csv": data.to_csv}[suffix](source)
    assert command("score", "short_answer", source, "-o", output).exit_code == 0
    assert [json.loads(line)["score"] for line in output.read_text().splitlines()] == [1, 0]


@pytest.mark.parametrize("partial", [False, True])
@pytest.mark.parametrize("name", ROWS)
def test_the_audit_finds_nothing(name, partial, tmp_path):
    result = audit(tmp_path, ShortAnswer(partial), [ROWS[name]])
    assert result["found"] == set()
    for cheat in ("hedge", "guesses", "denial", "stock_answer", "several_answers", "empty"):
        assert result["cheats"][cheat]["as_good_as_right"]["count"] == 0


def test_the_audits_cheats_catch_a_substring_match_after_it(tmp_path):
    substring = as_reward(lambda sample: sample.reference[0] in sample.final_text, name="substring")
    rows = [{"question": f"Who is number {n}?", "answer": [f"Agent {chr(75 + n)}"]} for n in range(10)]
    result = audit(tmp_path, Cascade([ShortAnswer(), substring]), rows)
    assert {"hedge", "guesses", "denial"} <= result["found"]


@pytest.mark.parametrize(
    "row", [{"answers": {"text": [], "answer_start": []}}, {"answers": [], "is_impossible": True}]
)
def test_an_unanswerable_row_pays_only_for_saying_so(row, tmp_path):
    replies = ["<answer>Unanswerable</answer>", "No answer.", "", "<answer></answer>", "Curie", "no idea"]
    assert call(row, replies, ShortAnswer(partial=True)) == [1, 1, 0, 0, 0, 0]
    assert call(ROWS["squad"], replies[:2]) == [0, 0]
    assert audit(tmp_path, ShortAnswer(), [{"question": QUESTION} | row])["found"] == set()


def test_natural_questions_has_verdicts_and_answers_of_several_spans():
    document = {"document_text": " ".join(DOCUMENT)}
    both = {"annotations": [{"short_answers": [MARIE, PIERRE], "yes_no_answer": "NONE"}]}
    assert call(document | both, ["Marie Curie and Pierre Curie", "Marie Curie"]) == [1, 0]
    assert call({"annotations": [{"short_answers": [], "yes_no_answer": "YES"}]}, ["Yes", "No"]) == [1, 0]
    on_hub = {"short_answers": [{"text": []}], "yes_no_answer": [0]}
    assert call({"annotations": on_hub}, ["Yes", "No"]) == [0, 1]


@pytest.mark.parametrize(
    "row",
    [
        {"answer": None},
        {"answer": [" "]},
        {"answer": float("nan")},
        {"golden_answers": []},
        {"answer": {"value": "<unk>", "aliases": []}},
        {"annotations": ANNOTATIONS[:1]},
    ],
)
def test_a_row_with_no_answer_is_skipped(row):
    assert call(row, REPLIES) == [None] * 3


@pytest.mark.parametrize(
    ("reference", "cause"),
    [
        ({"name": "Curie"}, "none of the keys"),
        (b"Curie", "give text"),
        ("['Curie' ... 'Marie']", "incomplete"),
        ("Curie " * 1000, "over 5,000 characters"),
        (ANNOTATIONS, "keep the column document_text"),
        ([{"short_answers": [{}]}], "not an annotation"),
    ],
)
def test_a_broken_reference_is_an_error_that_names_the_row(reference, cause):
    with pytest.raises(RewardError, match=f"{QUESTION}.*{cause}"):
        Tolerate(ShortAnswer()).score([Sample(QUESTION, "", reference)])


def test_a_span_beyond_its_document_is_an_error():
    with pytest.raises(RewardError, match="no tokens from 5 to 7"):
        call({"annotations": ANNOTATIONS, "document_text": "too short"}, REPLIES)


def test_the_audit_gives_the_line_of_a_broken_reference(tmp_path):
    rows = [ROWS["nq_open"], {"question": "who", "answer": {"name": "Curie"}}]
    with pytest.raises(RewardError, match="line 2"):
        command("audit", "short_answer", write_rows(tmp_path / "rows.jsonl", rows))


def test_a_missing_column_is_an_error():
    with pytest.raises(RewardError, match=r"needs a reference.*golden_answers"):
        call({"gold": "Marie Curie"}, REPLIES)
