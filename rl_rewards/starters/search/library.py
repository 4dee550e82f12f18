"""An environment with a search tool. The towns in its corpus are made up, so the agent has to look."""

import re
from pathlib import Path
from typing import Any

PASSAGES = Path(__file__).with_name("corpus.txt").read_text(encoding="utf-8").splitlines()
STOP_WORDS = {"a", "does", "in", "is", "of", "the", "what", "which", "who"}


def keywords(text: str) -> set[str]:
    return {word.removesuffix("s") for word in re.findall(r"\w+", text.lower()) if word not in STOP_WORDS}


class Library:
    """TRL makes one for each rollout, and offers its public methods as tools."""

    state_attributes = ("queries",)  # These reach the log, and a reward can read them.

    # A very small model calls a tool only if it is shown how. If shown a result too, it copies that instead.
    example = (
        {"role": "user", "content": "Who is the mayor of Brill?"},
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [
                {"type": "function", "function": {"name": "search", "arguments": {"query": "mayor of Brill"}}}
            ],
        },
    )

    def reset(self, **row: Any) -> None:
        self.queries: list[str] = []

    def search(self, query: str) -> str:
        """Look up a fact.

        Args:
            query: A few keywords.
        """
        wanted = keywords(query)
        self.queries.append(query)
        best = max(PASSAGES, key=lambda passage: len(wanted & keywords(passage)))
        if not wanted & keywords(best):
            return "Nothing was found."
        return f"{best}\nNow answer in one word."  # Without this, a very small model only echoes the result.
