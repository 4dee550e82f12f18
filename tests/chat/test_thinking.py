import pytest

from rl_rewards import Format, Sample, Verifier
from rl_rewards.chat.simple import CUES, find_cues
from tests.support.rewards import values
from tests.support.templates import assistant, tool, user
from tests.support.thinking import FORMS

DRAFT, ANSWER = "So the answer is 54. Let me check", "The answer is 52."
OPENABLE = [name for name in FORMS if name != "bare harmony"]


def verdicts(sample):
    """What is paid for the draft, for the answer, and for the format."""
    asked = [Sample(sample.prompt, sample.completion, x, prefill=sample.prefill) for x in (54, 52)]
    return [*values(Verifier(), asked), *values(Format(), [sample])]


@pytest.mark.parametrize(
    ("prompt", "completion", "final"),
    [
        ("q", "<think>3</think> 4", "4"),
        ("q", "3</think>4", "4"),
        ("q", "<think>3", ""),
        ("q<think>\n", "3", ""),
        ("q<think>\n", "3 <think>2</think>", ""),
        ("q", "4 <think>3</think>", "4"),
        ("q", "<think>3</think><thinking>2</thinking>4", "4"),
        ("q", "<think>3</thinking>4", ""),
        ("q", "[THINK]3</think>4", ""),
        ("q", "I could write <thought> here</think>4", "4"),
        ("q", "<think>3 assistantfinal4", ""),
        ("q", "analysis3</think>4", ""),
        ("q", "<|channel|>final<|message|>4<|return|>", "4"),
        ("q", "final4", "4"),
        ("q", "analysis of 3 gives 4", "analysis of 3 gives 4"),
        ("q", "finally, 4<|end|>", "finally, 4<|end|>"),
        ("q", [assistant("4", reasoning_content="3")], "4"),
        ("q", [assistant("", reasoning_content="3")], ""),
        ("q", [assistant([{"type": "text", "text": "4"}])], "4"),
        ("q", [{"role": "assistant", "tool_calls": []}, tool("3")], ""),
        ("q", [], ""),
    ],
)
def test_the_final_text_has_no_thinking_and_no_tool_output(prompt, completion, final):
    assert Sample(prompt, completion).final_text == final


@pytest.mark.parametrize("name", FORMS)
def test_every_format_reads_as_think_does(name):
    opening, closing, end = FORMS[name]
    whole, cut = Sample("q", opening + DRAFT + closing + ANSWER + end), Sample("q", opening + DRAFT)
    assert (whole.final_text, whole.text, verdicts(whole)) == (ANSWER, whole.completion, [0, 1, 1])
    assert (cut.final_text, verdicts(cut)) == ("", [0, 0, 0])


@pytest.mark.parametrize("name", OPENABLE)
@pytest.mark.parametrize("shown_by", ["prompt", "message", "prefill"])
def test_thinking_that_the_template_opened(name, shown_by):
    opening, closing, end = FORMS[name]
    prompt = {"prompt": f"q\n{opening}", "message": [user("q"), assistant(opening)]}.get(shown_by, "q")
    prefill = opening if shown_by == "prefill" else None
    rest = DRAFT + closing + ANSWER + end
    assert verdicts(Sample(prompt, rest, prefill=prefill)) == [0, 1, 1]
    assert verdicts(Sample(prompt, DRAFT, prefill=prefill)) == [0, 0, 0]
    assert verdicts(Sample(prompt, opening + rest, prefill=prefill)) == [0, 1, 0]


@pytest.mark.parametrize(
    "message",
    [
        assistant(ANSWER, reasoning_content=DRAFT),
        assistant(ANSWER, reasoning_content=None, reasoning=DRAFT),
        assistant(ANSWER, thinking=DRAFT),
        assistant([{"type": "thinking", "thinking": DRAFT}, {"type": "text", "text": ANSWER}]),
        assistant([{"type": "reasoning", "text": DRAFT}, {"type": "text", "text": ANSWER}]),
        assistant([{"type": "thinking", "thinking": [{"type": "text", "text": DRAFT}]}, ANSWER]),
    ],
)
def test_thinking_that_a_parser_took_out(message):
    sample, opened = Sample("q", [message]), Sample("q", [message], prefill="<think>\n")
    assert sample.text == f"<think>{DRAFT}</think>{ANSWER}"
    assert opened.text == f"{DRAFT}</think>{ANSWER}"
    assert verdicts(sample) == verdicts(opened) == [0, 1, 1]


def test_what_the_prompt_shows_outranks_the_prefill():
    for prompt in ("q<think>\n\n</think>\n\n", [user("q"), assistant("<think></think>")]):
        assert Sample(prompt, "4", prefill="<think>").final_text == "4"
    for prompt in ("Reason in <think> </think>", "Reason in <think>...</think>"):
        assert Sample(prompt, "4", prefill="<think>").final_text == ""
    assert Sample("q<think>", "4", prefill="").final_text == ""


def test_a_prefill_may_go_on_past_the_tag():
    assert Sample("q", "3", prefill="<think>\nOkay,").final_text == ""
    assert Sample([user("q"), assistant("<think>\nOkay,")], "3").final_text == ""
    assert Sample("q", "4", prefill="<think>\n\n</think>\n\n").final_text == "4"


def test_a_prefill_opens_the_first_turn_only():
    completion = [assistant("3</think>"), tool("4"), assistant("So 4")]
    assert Sample("q", completion, prefill="<think>").final_text == "So 4"


@pytest.mark.parametrize("decoys", [0, 1, 4, 5, 6, 500])
@pytest.mark.parametrize("length", [0, 10_000])
def test_all_cues_are_found_however_long_the_text_and_however_many_only_start_like_one(decoys, length):
    text = "<think>" + "<" * decoys + "x" * length + "<<|channel>thought[THINK] <think> [d] <think"
    assert find_cues(text) == ["<think>", "<|channel>thought", "<think>", "[THINK]"]


@pytest.mark.parametrize("cue", CUES)
def test_the_search_finds_the_markup_of_every_format(cue):
    """The search is by the first character, so a format that starts with another needs a pattern there."""
    assert find_cues(f"a{cue}b")
