"""Writing a page: one file, with no script and nothing to fetch."""

from pathlib import Path
from typing import Any

from rl_rewards.diagnostics.pages.text import number, percent, plural, visible
from rl_rewards.errors import require


def render(template: str, **values: Any) -> str:
    jinja2 = require("jinja2", "report")
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(number=number, percent=percent, plural=plural)
    return visible(environment.get_template(template).render(values))
