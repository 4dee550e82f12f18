"""From decoded rollouts to samples, for the callers that send text with the chat template in it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rl_rewards.chat.thinking import TAG, left_open, prefill_ending
from rl_rewards.chat.tokenizers import Policy, load_tokenizer
from rl_rewards.chat.transcripts import Split, Transcripts
from rl_rewards.core.columns import ABSENT, Missing, column
from rl_rewards.core.markup import check_template
from rl_rewards.core.sample import Sample, Text
from rl_rewards.core.tree import Node
from rl_rewards.errors import UsageError, excerpt
from rl_rewards.trainers.references import References, Source

NO_LABEL = ""  # OpenRLHF sends this when no label key is set.

_HAS_LABELS = Missing()
_NO_LABELS = Missing(
    "`labels` is missing or holds an empty string. Set OpenRLHF's --data.label_key, or use --references."
)


class RolloutReader:
    def __init__(
        self,
        root: Node,
        references: Source | None = None,
        tokenizer: Any = None,
        reference_column: str | None = None,
        encoding: str | None = None,
    ) -> None:
        self.reward = root.reward
        tokenizer = load_tokenizer(tokenizer)
        if getattr(tokenizer, "chat_template", None):
            check_template(root, Policy(tokenizer, {}).render)
        self._transcripts = Transcripts(tokenizer, root.all_tags)
        self._references = None
        if references is not None:
            self._references = References(references, root, self._transcripts, reference_column, encoding)
        self._needs_reference = root.needs_reference
        self._required_columns = root.required_columns
        self._sets_prefill = root.sets_prefill

    def read(self, query: str, prompt: str | None = None, label: Any = NO_LABEL) -> Sample:
        """`query` is the prompt and the completion as one text, with special tokens."""
        if self._required_columns and self._references is None:
            raise UsageError(
                f"Route needs the column '{self._required_columns[0]}', which OpenRLHF does not send. "
                "Use --references, a file with each question and that column."
            )
        split = self._transcripts.split_after(prompt, query) if prompt else self._split(query)
        asked, completion, truncated = split
        prefill = "" if self._shows_whole_opening(prompt, asked, completion) else None
        reference = None if _is_unset(label) else label
        return self.add_references(Sample(asked, completion, reference, prefill=prefill, truncated=truncated))

    def read_apart(self, prompt: Text, generated: str) -> Sample:
        """Read a prompt, which may be rendered, and what was generated for it, with special tokens."""
        if isinstance(prompt, str):
            asked, completion, _ = self._transcripts.split_generated(prompt, generated)
            prefill = "" if self._shows_whole_opening(prompt, asked, completion) else None
            return Sample(asked, completion, prefill=prefill)
        return Sample(prompt, self._transcripts.plain.without_ending(generated))

    def missing(self, labels: Sequence[Any]) -> Missing:
        """Return what a request with these labels lacks."""
        if not any(map(_is_unset, labels)):
            return _HAS_LABELS
        return self.with_references(_NO_LABELS)

    def with_references(self, missing: Missing) -> Missing:
        """Return what is still missing once the references have been looked up."""
        if self._references is None or not missing.reference:
            return missing
        return self._references.missing

    def add_references(self, sample: Sample) -> Sample:
        """Add what the references know of the question. What the sample brought is kept."""
        if self._references is None:
            return sample
        entry = self._references.find(sample.prompt)
        if entry:
            reference = entry.reference if sample.reference is None else sample.reference
            return replace(sample, reference=reference, info={**entry.info, **sample.info})
        lacks_reference = self._needs_reference and sample.reference is None
        if lacks_reference or any(column(sample.info, name) is ABSENT for name in self._required_columns):
            raise UsageError(
                f"unknown question: {excerpt(sample.question or sample.completion)} is not among the "
                f"{len(self._references)} in the references. Add it there. If this is not the question as "
                "asked, the prompt was cut short or its template was not recognised: see --tokenizer."
            )
        return sample

    def splits_at_question(self, query: str) -> bool:
        """Tell whether a query with no known prompt is split after the question that the references have."""
        return self._references is not None and not self._transcripts.is_templated(query)

    def _split(self, query: str) -> Split:
        if self._references is not None and self.splits_at_question(query):
            # In plain text only the question shows where the completion starts. Any header is the policy's.
            text = self._transcripts.plain.without_opening(query).lstrip()
            question = self._references.question_opening(text)
            if question:
                return self._transcripts.read_ending(question, text[len(question) :], self._transcripts.plain)
        return self._transcripts.split(query)

    def _shows_whole_opening(self, prompt: str | None, asked: Text, completion: str) -> bool:
        """Tell whether the text holds all that the template wrote, so that no prefill is hidden."""
        if self._sets_prefill:
            # A client may have rendered the prompt without the template's opening, so the setting stands,
            # unless the text turns thinking off or has the opening tag itself.
            return prefill_ending(prompt) == "" if prompt else bool(TAG.match(completion.lstrip()))
        if isinstance(asked, str):
            return bool(asked) and not left_open(asked)
        return True


def _is_unset(label: Any) -> bool:
    return isinstance(label, str) and label == NO_LABEL
