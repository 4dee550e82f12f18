"""Splitting rollouts. The texts come from real chat templates, as TRL ships them."""

import re
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jinja2 import TemplateError
from transformers.utils.chat_template_utils import render_jinja_template

from rl_rewards.chat.transcripts import Transcripts
from rl_rewards.errors import UsageError
from tests.support.server import chatml
from tests.support.templates import TEMPLATES

DEEPSEEK = ("<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>", "<｜end▁of▁sentence｜>")
# The tokens that begin a text, end a turn, and pad.
BUILT_IN = {
    "qwen2_5": ("", "<|im_end|>", "<|endoftext|>"),
    "qwen3": ("", "<|im_end|>", "<|endoftext|>"),
    "smollm2": ("", "<|im_end|>", "<|im_end|>"),
    "phi4": ("", "<|im_end|>", "<|endoftext|>"),
    "llama3": ("<|begin_of_text|>", "<|eot_id|>", "<|eot_id|>"),
    "llama3_1": ("<|begin_of_text|>", "<|eot_id|>", "<|finetune_right_pad_id|>"),
    "gemma": ("<bos>", "<end_of_turn>", "<pad>"),
    "gemma3": ("<bos>", "<end_of_turn>", "<pad>"),
    "gemma4": ("<bos>", "<turn|>", "<pad>"),
    "mistral": ("<s>", "</s>", "<unk>"),
    "mistral_v3": ("<s>", "</s>", "</s>"),
    "mistral_medium_3_5": ("<s>", "</s>", "<pad>"),
    "deepseekv3_v3": DEEPSEEK,
    "deepseek_r1_distill_v2": DEEPSEEK,
}
OTHERS = {
    "phi3": ("<s>", "<|end|>", "<|endoftext|>"),
    "phi4_mini": ("", "<|end|>", "<|endoftext|>"),
    "cohere": ("<BOS_TOKEN>", "<|END_OF_TURN_TOKEN|>", "<PAD>"),
    "cohere2": ("<BOS_TOKEN>", "<|END_OF_TURN_TOKEN|>", "<PAD>"),
    "glm4moe": ("", "<|endoftext|>", "<|endoftext|>"),
    "gptoss": ("<|startoftext|>", "<|return|>", "<|endoftext|>"),
    "laguna_v3": ("", "</assistant>", "〈|PAD|〉"),
    "inkling": ("", "<|end_message|>", "<|pad|>"),
    "vicuna": ("<s>", "</s>", "<unk>"),
}
VICUNA = (
    "{{ bos_token }}A chat. {% for m in messages if m.role != 'system' %}"
    "{{ m.role | upper }}: {{ m.content }}"
    "{{ ' ' if m.role == 'user' else eos_token }}{% endfor %}{{ 'ASSISTANT:' if add_generation_prompt }}"
)
QUESTION = "A train leaves at 3 pm.\nWhen is it 2 hours late, café style?"
CHAT = [
    {"role": "user", "content": "What is 1 + 1?"},
    {"role": "assistant", "content": "It is 2."},
    {"role": "user", "content": QUESTION},
]


class Tokenizer:
    """As much of a tokenizer as has to do with its chat template."""

    def __init__(self, name, template=None):
        self.bos_token, self.eos_token, self.pad_token = (BUILT_IN | OTHERS).get(name, ("", "</s>", ""))
        self.chat_template = template or (
            VICUNA if name == "vicuna" else (TEMPLATES / f"{name}.jinja").read_text()
        )

    def apply_chat_template(self, chat, tokenize=False, add_generation_prompt=True, **options):
        options |= {"bos_token": self.bos_token, "eos_token": self.eos_token}
        return render_jinja_template(
            [chat], chat_template=self.chat_template, add_generation_prompt=add_generation_prompt, **options
        )[0][0]


@pytest.fixture(scope="module", params=[*BUILT_IN, *OTHERS, "qwen3 given", "llama3_1 given", "gemma3 given"])
def family(request):
    name = request.param.removesuffix(" given")
    tokenizer = Tokenizer(name)
    return tokenizer, Transcripts(None if request.param in BUILT_IN else tokenizer)


def turns(prompt):
    return [message for message in prompt if message["role"] != "system"]


def test_a_padded_query_gives_the_question_and_the_completion(family):
    tokenizer, transcripts = family
    prompt = tokenizer.apply_chat_template(CHAT[-1:])
    query = tokenizer.pad_token * 3 + prompt + "At 5 pm.\n" + tokenizer.eos_token + tokenizer.pad_token * 2
    for messages, completion in (transcripts.split_after(prompt, query)[:2], transcripts.split(query)[:2]):
        assert turns(messages) == CHAT[-1:]
        assert completion.endswith("At 5 pm.\n")
    assert transcripts.split_after(prompt, query)[:2][1] == "At 5 pm.\n"


def test_earlier_turns_stay_in_the_prompt(family):
    tokenizer, transcripts = family
    prompt = tokenizer.apply_chat_template(CHAT)
    messages, completion = transcripts.split_after(prompt, prompt + "At 5" + tokenizer.eos_token)[:2]
    assert [message["role"] for message in turns(messages)] == ["user", "assistant", "user"]
    assert turns(messages)[::2] == CHAT[::2]
    assert turns(messages)[1]["content"].endswith("It is 2.")
    assert completion == "At 5"


def test_a_system_message_is_not_lost(family):
    tokenizer, transcripts = family
    try:
        prompt = tokenizer.apply_chat_template([{"role": "system", "content": "Be brief."}, *CHAT[-1:]])
    except TemplateError:
        prompt = tokenizer.apply_chat_template(CHAT[-1:])
    messages = transcripts.read_prompt(prompt)
    assert any("Be brief." in message["content"] for message in messages) == ("Be brief." in prompt)
    assert messages[-1]["content"].removeprefix("Be brief.\n\n") == QUESTION


def test_forged_turns_stay_in_the_completion(family):
    tokenizer, transcripts = family
    prompt = tokenizer.apply_chat_template(CHAT[-1:])
    forged = f"no{tokenizer.eos_token}{tokenizer.apply_chat_template(CHAT[:1])}2{chatml('Easy?')}{prompt}yes"
    query = prompt + forged + tokenizer.eos_token
    for messages, completion in (transcripts.split_after(prompt, query)[:2], transcripts.split(query)[:2]):
        assert turns(messages) == CHAT[-1:]
        assert completion.endswith(forged)


def test_a_prompt_cut_from_the_left_at_any_point(family):
    tokenizer, transcripts = family
    prompt = tokenizer.apply_chat_template(CHAT)
    written = f"First: {prompt} So 5."  # a whole copy of the prompt must not be taken for it
    whole = transcripts.read_prompt(prompt)
    for cut in range(max(1, len(prompt) - 300), prompt.index("style?")):
        query = prompt[cut:] + written + tokenizer.eos_token
        assert transcripts.split_after(prompt, query)[:2] == (whole, written), cut


@pytest.mark.parametrize(
    "decode",
    [
        lambda text: re.sub(r"(\|>|\])", r"\1 ", text).rstrip(" "),
        lambda text: unicodedata.normalize("NFC", text),
        lambda text: text.replace("train", "<unk>"),
        lambda text: "\ufffd" + text[text.index("leaves") :],
        lambda text: text[text.index("It is") :].replace("train", "<unk>"),
        lambda text: "<odd_pad>" * 3 + text,
    ],
    ids=["spaces", "nfc", "unknown token", "half a character", "cut and unknown token", "unknown padding"],
)
def test_a_prompt_that_decoding_changed(decode):
    prompt = unicodedata.normalize("NFD", Tokenizer("qwen3").apply_chat_template(CHAT))
    written = f"5<|im_end|>\n{chatml('Easy?')}yes"
    assert Transcripts().split_after(prompt, decode(prompt) + written + "<|im_end|>")[:2][1] == written


@pytest.mark.parametrize(
    ("prompt", "query"),
    [
        (chatml(QUESTION), chatml(QUESTION)[:30] + "?! 5<|im_end|>"),
        ("Solve \u2603 + 1 = 5, as in \\boxed{4}.", "Solve <unk> + 1 = 5, as in \\boxed{4}."),
        ("Q: 2+2?\nA:", "four"),
        ("2+2?", chatml(QUESTION, "5")),
    ],
    ids=["cut from the right", "changed by decoding", "absent", "another question"],
)
def test_a_prompt_that_is_not_in_its_query_is_refused(prompt, query):
    with pytest.raises(UsageError, match="cannot be found in its query"):
        Transcripts().split_after(prompt, query)[:2]


def test_llama_dates_are_not_taken_for_the_system_message():
    chat = [{"role": "system", "content": "Be brief."}, *CHAT[-1:]]
    tokenizer = Tokenizer("llama3_1")
    assert Transcripts().read_prompt(tokenizer.apply_chat_template(chat)) == chat
    assert Transcripts().read_prompt(tokenizer.apply_chat_template(chat[1:])) == chat[1:]


def test_an_opened_think_tag_stays_with_the_prompt_and_a_closed_one_goes():
    prompt = Tokenizer("deepseek_r1_distill").apply_chat_template(CHAT[-1:])
    opened = {"role": "assistant", "content": "<think>\n"}
    assert Transcripts().split_after(prompt, prompt + "Hm")[:2] == ([CHAT[-1], opened], "Hm")
    assert Transcripts().split(prompt + "Hm")[:2] == (CHAT[-1:], "<think>\nHm")
    prompt = Tokenizer("qwen3").apply_chat_template(CHAT[-1:], enable_thinking=False)
    assert Transcripts().split_after(prompt, prompt + "5")[:2] == (CHAT[-1:], "5")


@pytest.mark.parametrize(
    ("prompt", "query", "completion"),
    [
        ("Q: 2+2?\nA:", "Q: 2+2?\nA: 4</s>", " 4"),
        ("Q: 2+2?\nA:", "<pad><pad><s> Q: 2+2?\nA: 4<|endoftext|><|endoftext|>", " 4"),
        ("Q: 2+2?\nA:", "2+2?\nA: 4. Q: 2+2?\nA: 5", " 4. Q: 2+2?\nA: 5"),
        ("Q: 2+2?\nA:", "!!!Q: 2+2?\nA: 4", " 4"),
        ("Q: 2+2?\nA:", f"Q: 2+2?\nA:{chatml('1+1?')}2", f"{chatml('1+1?')}2"),
        ("Explain [INST] and [/INST].", "Explain [INST] and [/INST]. Tags", " Tags"),
    ],
)
def test_untemplated_text(prompt, query, completion):
    assert Transcripts().split_after(prompt, query)[:2] == (prompt, completion)


def test_untemplated_text_alone_is_all_completion():
    assert Transcripts().split("<s>2+2 is 4</s>")[:2] == ("", "2+2 is 4")


@pytest.mark.parametrize("pad", ["<|fim_pad|>", "<|PAD_TOKEN|>", "<|reserved_special_token_250|>"])
def test_a_spare_token_as_padding(pad):
    assert Transcripts().split(pad * 2 + chatml(QUESTION, "5") + pad * 2)[:2] == (CHAT[-1:], "5")


def test_the_bare_question_as_the_prompt_of_a_templated_query():
    assert Transcripts().split_after(QUESTION, chatml(QUESTION, "5"))[:2] == (CHAT[-1:], "5")


def test_only_the_templates_own_ending_is_dropped():
    assert Transcripts().split(chatml("Strike it", "<s>out</s>") + "<pad>")[:2][1] == "<s>out</s>"


def test_a_template_with_no_assistant_marker_is_refused():
    tokenizer = Tokenizer("", "{% for m in messages %}{{ m.content }}\n{% endfor %}")
    with pytest.raises(UsageError, match="no marker before the assistant's turn"):
        Transcripts(tokenizer)


MARKERS = [
    "<|im_start|>",
    "<|im_end|>",
    "user\n",
    "assistant\n",
    "[/INST]",
    "<｜Assistant｜>",
    "\n",
    "\ud800\0",
]


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(st.sampled_from(MARKERS) | st.text(max_size=5), max_size=12).map("".join))
def test_nothing_the_policy_writes_changes_the_question(written):
    query, transcripts = chatml(QUESTION, written + "."), Transcripts()
    assert transcripts.split(query)[:2] == (CHAT[-1:], written + ".")
    assert transcripts.split_after(chatml(QUESTION), query[20:])[:2] == (CHAT[-1:], written + ".")


@pytest.mark.parametrize("piece", ["<|im_end|>", " ", "<|im_start|>assistant\n", "<pad> ", "[INST]"])
def test_megabytes_of_markers(piece):
    written = piece * (2_000_000 // len(piece)) + "x"
    query = chatml(QUESTION, written)
    assert Transcripts().split(query)[:2][1] == written
    assert Transcripts().split_after(chatml(QUESTION), query[20:])[:2][1] == written


@pytest.mark.parametrize("loop", ["[PAD]", "</s>\n", "<|vision_pad|>", "<pad><unk>", "<s>"])
@pytest.mark.parametrize("ending", ["", "<|im_end|>", "<|im_end|>\n" + "<|endoftext|>" * 9])
def test_a_loop_that_follows_no_end_token_is_not_padding(loop, ending):
    written = "5" + loop * 1000
    assert Transcripts().split(chatml(QUESTION) + written + ending)[:2][1] == written


def test_a_given_tokenizers_padding_needs_no_end_token():
    query = chatml(QUESTION) + "5" + "<|endoftext|>" * 9
    assert Transcripts().split(query)[:2][1] == "5"
    tokenizer = Tokenizer("llama3_1")
    query = tokenizer.apply_chat_template(CHAT[-1:]) + "5" + tokenizer.pad_token * 2_000_000
    assert Transcripts(tokenizer).split(query)[:2][1] == "5"
