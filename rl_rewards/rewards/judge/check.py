"""The rows of `rl-rewards check` for a judge."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from rl_rewards.core.check import Check
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.models.checkpoint import Checkpoint
from rl_rewards.models.engine_thread import EngineThread
from rl_rewards.models.network import Tokens
from rl_rewards.models.tokenizer import Tokenizer, tokenizer_of
from rl_rewards.rewards.remote.check import ask_each_replica

_PROBABILITY = re.compile(r"P\(.*?\) = ([\d.e-]+)")  # as a score's reason gives each label's


def remote_rows(judge: Any) -> Iterator[Check]:
    for reachable, scores in ask_each_replica(judge, _samples(judge)):
        yield reachable
        if reachable.passed:
            yield _label_mass(scores)


def local_rows(judge: Any, engine_thread: EngineThread) -> Iterator[Check]:
    from rl_rewards.models.check import EngineCheck

    checkpoint = Checkpoint(judge.model, revision=judge.revision, trust_remote_code=judge.trust_remote_code)
    tokenizer, room = Tokenizer(tokenizer_of(checkpoint)), engine_thread.options.max_length - 1

    def encode(sample: Sample) -> Tokens:
        return Tokens.read_at_end(tokenizer.encode(f"{sample.question} {sample.text}", add_bos=True)[:room])

    engine = EngineCheck(
        engine_thread, "judge", encode, [tokenizer.encode(label)[0] for label in judge.labels]
    )
    yield from engine.while_loaded()
    yield _label_mass(judge.score(_samples(judge)))
    judge.close()
    yield from engine.once_closed()


def _samples(judge: Any) -> list[Sample]:
    info = dict.fromkeys(judge.traits.row_columns, "none")
    return [Sample("What is 2 + 2?", f"The answer is {answer}.", "4", info=info) for answer in (4, 5)]


def _label_mass(scores: Sequence[Score]) -> Check:
    if failure := next((score for score in scores if score.status != "ok"), None):
        return Check("labels", failure.reason, False)
    values = "a right answer scores {:.2g} and a wrong one {:.2g}".format(*(score.value for score in scores))
    if not (mass := min(sum(map(float, _PROBABILITY.findall(score.reason))) for score in scores)):
        return Check("labels", values, True)  # its verdicts are read from text
    return Check("labels", f"they have {mass:.1%} of the probability; {values}", True, figures={"mass": mass})
