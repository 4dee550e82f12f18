"""What a judge would be sent, found without a model or a server."""

from rl_rewards import Judge


def shown(sample, **options):
    """The user message that a `Judge` with these settings first tries for the sample."""
    (question,) = Judge("m", **options)._questions([sample])
    return question.prompt.messages(next(question.prompt.cuts_to_try()))[-1]["content"]
