"""An over-long input keeps its prompt and both ends of its reply."""

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from rl_rewards import RewardModel, Sample
from rl_rewards.models.families import FamilyOptions, load_family
from rl_rewards.models.families.truncation import kept_positions
from tests.support import checkpoints, families
from tests.support.templates import template

QUESTION = "Tell me about the sea"
REPLY = "First add " + "the sky " * 100 + "check " + "the sky " * 100 + "the result"
CUT_IN_THE_MIDDLE = [name for name in families.BUILDERS if name != "trlx"]


def family_of(checkpoint, max_length=64):
    return load_family(FamilyOptions(**checkpoint.settings, max_length=max_length))


def text_of(family, sample):
    """Return what the model reads. The tokenizers differ in where they decode a space."""
    pieces = family.tokenizer.inner.convert_ids_to_tokens(list(family.encode(sample).ids))
    return "".join(pieces).replace("Ġ", " ").replace("▁", " ")


@pytest.mark.parametrize("name", CUT_IN_THE_MIDDLE)
def test_a_long_reply_loses_its_middle_and_keeps_its_question(tiny, name):
    family, sample = family_of(tiny(name)), Sample(QUESTION, REPLY)
    text = text_of(family, sample)
    assert QUESTION in text and "First add" in text and "the result" in text and "check" not in text

    cut, short = family.encode(sample), family.encode(Sample(QUESTION, "First add the result"))
    assert cut.truncated and not short.truncated and len(cut.ids) == 64
    assert [cut.ids[p] for p in cut.positions] == [short.ids[p] for p in short.positions]


@pytest.mark.parametrize("name", CUT_IN_THE_MIDDLE)
def test_a_prompt_that_leaves_no_room_loses_its_own_middle(tiny, name):
    prompt = "Tell me " + "the sea " * 100 + "check " + "the sea " * 100 + "the numbers"
    text = text_of(family_of(tiny(name), 128), Sample(prompt, REPLY))
    assert all(words in text for words in ("Tell me", "the numbers", "First add", "the result"))
    assert "check" not in text


def test_the_score_is_that_of_the_tokens_that_are_left(tiny):
    tokens = transformers.AutoTokenizer.from_pretrained(tiny().path)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tiny().path)
    prompt = tokens.encode(f"<|im_start|>user\n{QUESTION}<|im_end|>\n<|im_start|>assistant\n")
    reply = tokens.encode(f"{REPLY}<|im_end|>\n", add_special_tokens=False)
    expected = model(torch.tensor([prompt + reply[:10] + reply[-10:]])).logits.item()

    limit = len(prompt) + 20
    [score] = RewardModel(tiny().path, max_length=limit).score([Sample(QUESTION, REPLY)])
    assert score.value == pytest.approx(expected, abs=1e-4)
    assert score.reason == f"truncated: the input lost its middle, to fit {limit} tokens"


def test_a_pair_is_cut_in_the_same_way(tiny):
    reply = "First add the sky the sky the sky the sky check the"
    reward = RewardModel(tiny("encoder").path, max_length=12)
    [score] = reward.score([Sample(QUESTION, reply)])
    assert score.value == pytest.approx(tiny("encoder").expected(QUESTION, "First add check the"), abs=1e-4)


@pytest.mark.parametrize("name", ["qwen_prm", "skywork_prm", "math_shepherd"])
@pytest.mark.parametrize("reduce", ["min", "mean", "product", "last"])
def test_a_step_model_pays_a_reply_only_if_it_reads_all_of_it(tiny, name, reduce):
    samples = [
        Sample(QUESTION, "\n\n".join(["Yes", *["the sky"] * 20, "No", "Yes"])),
        Sample(QUESTION, REPLY),
    ]
    for sample in samples:
        length = len(family_of(tiny(name), None).encode(sample).ids)
        (whole,), (cut,) = (
            RewardModel(**tiny(name).settings, reduce=reduce, max_length=limit).score([sample])
            for limit in (length, length - 1)
        )
        assert whole.value > 0
        assert (cut.value, cut.status, dict(cut.parts)) == (0, "ok", {})
        assert "too long" in cut.reason


def test_a_step_model_still_scores_a_reply_whose_prompt_is_cut(tiny):
    checkpoint = tiny("skywork_prm")
    [score] = RewardModel(checkpoint.path, max_length=64).score([Sample("the sea " * 100, "Yes\nNo")])
    assert score.value > 0 and list(score.parts) == ["step_1", "step_2"] and "truncated" in score.reason


@pytest.mark.parametrize("prefill", ["", "the sea " * 100])
def test_a_gate_is_read_at_the_replys_header_however_much_is_cut(tiny, prefill):
    family = family_of(tiny("armorm"), 40)
    header = family.tokenizer.encode("<|im_end|><|start_header_id|>assistant<|end_header_id|>")
    for words in range(1, 25):
        cut = family.encode(Sample("the sea " * 50, "the sky " * words, prefill=prefill))
        gate, end = cut.positions
        assert (len(cut.ids), cut.ids[0], end) == (40, 1, 39)
        assert list(cut.ids[gate : gate + len(header)]) == header


@pytest.mark.parametrize("name", ["qwen3", "gemma4_v4"])
def test_neither_thinking_nor_further_turns_push_the_question_out(tmp_path, name):
    family = family_of(checkpoints.classifier(tmp_path, tokens=checkpoints.tokenizer(template(name))), 128)
    turns = [{"role": role, "content": "the sky"} for role in ["assistant", "user"] * 50 + ["assistant"]]
    for completion in (f"<think>{REPLY}</think>Yes", turns):
        assert family.encode(Sample(QUESTION, completion)).truncated
        assert QUESTION in text_of(family, Sample(QUESTION, completion))


@given(st.integers(0, 200), st.integers(0, 200), st.integers(1, 200))
def test_what_is_kept_for_any_lengths(prompt, reply, limit):
    kept = kept_positions(prompt, reply, limit)
    assert kept == sorted(set(kept)) and len(kept) == min(prompt + reply, limit)
    assert all(0 <= position < prompt + reply for position in kept)
    if reply:
        assert kept[-1] == prompt + reply - 1
    if prompt <= limit * 3 // 4:
        assert kept[:prompt] == list(range(prompt))
