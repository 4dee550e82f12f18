"""Laying a sample out as one text. The prompt is the user's own; the completion is quoted."""

from rl_rewards.core.sample import Message, Sample, Text
from rl_rewards.core.text import content, full_text
from rl_rewards.models.tokenizer import TemplateError, Tokenizer


def chat_text(tokenizer: Tokenizer, sample: Sample) -> str:
    """The prompt and the completion in the chat template."""
    try:
        reply = turns(sample.completion, "assistant")
        return tokenizer.render(conversation(sample.prompt, tokenizer.quote(reply)))
    except (TemplateError, RecursionError):
        # The policy must not fail a sample with turns that the template refuses, such as tool calls.
        reply = turns(full_text(sample.completion), "assistant")
        return tokenizer.render(conversation(sample.prompt, tokenizer.quote(reply)))


def conversation(prompt: Text, reply: list[Message]) -> list[Message]:
    """The prompt's turns, then the reply's. A prompt that ends in an assistant turn is a prefill."""
    asked = turns(prompt, "user")
    if asked[-1]["role"] == reply[0]["role"] == "assistant":
        continued = {**reply[0], "content": asked[-1]["content"] + reply[0]["content"]}
        return [*asked[:-1], continued, *reply[1:]]
    return [*asked, *reply]


def turns(text: Text, role: str) -> list[Message]:
    """At least one message, each with a string for content and without the nulls a data set pads with."""
    if isinstance(text, str) or not text:
        return [{"role": role, "content": text or ""}]
    return [{**{k: v for k, v in turn.items() if v is not None}, "content": content(turn)} for turn in text]


def plain_text(text: Text) -> str:
    """For a model with no chat template: the turns' contents, with a blank line between them."""
    return text if isinstance(text, str) else "\n\n".join(map(content, text))
