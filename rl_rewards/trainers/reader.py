"""From a decoded rollout to a sample."""

from dataclasses import replace
from typing import Any

from rl_rewards.chat.thinking import TAG, prefill_ending
from rl_rewards.chat.transcripts import Transcripts
from rl_rewards.core.columns import ABSENT, column, without
from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import Sample, Text
from rl_rewards.core.tree import Tree
from rl_rewards.errors import UsageError, excerpt
from rl_rewards.trainers.references import References, Source

NO_LABEL = ""  # what OpenRLHF sends when no label key is set

_NO_LABELS = (
    "the reward needs a reference, and `labels` is missing or holds an empty string. Set "
    "OpenRLHF's --data.label_key (--label_key before 0.10.2), or use --references."
)


class RolloutReader:
    """For the callers that send text with the chat template in it: OpenRLHF and TRL's PPO."""

    def __init__(
        self,
        reward: Reward,
        references: Source | None = None,
        tokenizer: Any = None,
        reference_column: str | None = None,
        encoding: str | None = None,
    ) -> None:
        self._transcripts = Transcripts(tokenizer)
        self._references = (
            None
            if references is None
            else References(references, reward, self._transcripts, reference_column, encoding)
        )
        tree = Tree(reward)
        self._needs_reference, self._required_columns = tree.need("needs_reference"), tree.required_columns

    def read(self, query: str, prompt: str | None = None, label: Any = NO_LABEL) -> Sample:
        """`query` is the prompt and the completion as one text, with special tokens."""
        asked, completion = self._transcripts.split_after(prompt, query) if prompt else self._split(query)
        unlabelled = isinstance(label, str) and label == NO_LABEL
        # The `prefill` setting must not apply if the text shows that the template opened no thinking, or,
        # with no prompt to go by, if the completion starts with the template's tag itself.
        shown = prefill_ending(prompt) == "" if prompt else TAG.match(completion.lstrip())
        sample = Sample(asked, completion, None if unlabelled else label, prefill="" if shown else None)
        if self._references is None:
            if unlabelled:
                sample = without("reference", sample, self._needs_reference, _NO_LABELS)
            if self._required_columns:
                raise UsageError(
                    f"Route needs the column '{self._required_columns[0]}', which OpenRLHF does not send. "
                    "Use --references, a file with each question and that column."
                )
        return self.complete(sample)

    def complete(self, sample: Sample) -> Sample:
        """Add what the references know of the question. What the sample brought is kept."""
        if self._references is None:
            return sample
        if entry := self._references.find(sample.prompt):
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

    def _split(self, query: str) -> tuple[Text, str]:
        if self._references is not None and not self._transcripts.is_templated(query):
            # In plain text only the question shows where the completion starts; any header is the policy's.
            text = self._transcripts.plain.without_opening(query).lstrip()
            if asked := self._references.question_opening(text):
                return asked, self._transcripts.plain.without_ending(text[len(asked) :])
        return self._transcripts.split(query)
