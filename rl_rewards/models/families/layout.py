"""Laying a sample out as one text. The prompt is the user's own; the completion is quoted."""

from rl_rewards.chat.messages import Message, Text, as_messages, content
from rl_rewards.chat.rollout import continued
from rl_rewards.core.sample import Sample, read
from rl_rewards.models.tokenizer import TemplateError, Tokenizer


def chat_text(tokenizer: Tokenizer, sample: Sample) -> str:
    """The prompt and the completion in the chat template."""
    try:
        reply = read(sample).for_template(tokenizer.shown_keys)
        return tokenizer.render(conversation(sample.prompt, tokenizer.quote(reply)))
    except (TemplateError, RecursionError):
        # The policy must not fail a sample with turns that the template refuses, such as tool calls.
        reply = turns(tokenizer.quote(one_turn(sample)), "assistant")
        return tokenizer.render(conversation(sample.prompt, reply))


def one_turn(sample: Sample) -> str:
    """The policy's turns as one text."""
    return "\n".join(turn["content"] for turn in read(sample).for_template() if turn["role"] == "assistant")


def conversation(prompt: Text, reply: list[Message]) -> list[Message]:
    return continued(turns(prompt, "user"), reply)


def turns(text: Text, role: str) -> list[Message]:
    """At least one message, each with a string for content and without the nulls a data set pads with."""
    messages = as_messages(text or "", role)
    return [
        {**{k: v for k, v in turn.items() if v is not None}, "content": content(turn)} for turn in messages
    ]


def plain_text(text: Text) -> str:
    """For a model with no chat template: the turns' contents, with a blank line between them."""
    return text if isinstance(text, str) else "\n\n".join(map(content, text))


def plain_completion(sample: Sample) -> str:
    return plain_text(read(sample).for_template())
