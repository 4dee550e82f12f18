"""Real chat templates, as TRL ships them, and what they make of a policy's turns."""

import importlib.util
from pathlib import Path

from transformers.utils.chat_template_utils import render_jinja_template

TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"


def template(name):
    return (TEMPLATES / f"{name}.jinja").read_text()


def render(name, messages, add_generation_prompt=False):
    options = {"bos_token": "<s>", "eos_token": "</s>", "add_generation_prompt": add_generation_prompt}
    return render_jinja_template([messages], chat_template=template(name), **options)[0][0]


def generated(name, prompt, completion):
    """The rendered prompt, and the text that follows it."""
    asked, whole = render(name, prompt, add_generation_prompt=True), render(name, [*prompt, *completion])
    assert whole.startswith(asked)
    return asked, whole.removeprefix(asked)


def user(content):
    return {"role": "user", "content": content}


def assistant(content="", **fields):
    return {"role": "assistant", "content": content, **fields}


def tool(content):
    return {"role": "tool", "name": "f", "tool_call_id": "abcdefghi", "content": content}


def call(name, /, **arguments):
    return {"type": "function", "id": "abcdefghi", "function": {"name": name, "arguments": arguments}}
