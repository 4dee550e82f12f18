"""The error for a row whose reference, schema or other cell cannot be used."""

from rl_rewards.core.groups import digest
from rl_rewards.core.sample import Sample
from rl_rewards.errors import UsageError, excerpt

_ID_COLUMNS = ("question_id", "id", "source_record_id", "index")


class RowError(UsageError):
    """A row of the data is broken. A command that knows the rows' places finds it by `prompt_digest`."""

    prompt_digest = ""

    @classmethod
    def of(cls, sample: Sample, problem: object) -> "RowError":
        """Return an error that names the sample's row by its id and its question, as far as it has them."""
        ids = [name for name in _ID_COLUMNS if sample.info.get(name) is not None]
        clues = [f"{name} {excerpt(sample.info[name], 60)}" for name in ids[:1]]
        if sample.question:
            clues.append(f"the prompt {excerpt(sample.question, 160)}")
        error = cls(f"in the row with {' and '.join(clues)}: {problem}" if clues else str(problem))
        error.prompt_digest = digest([sample.prompt])
        return error
