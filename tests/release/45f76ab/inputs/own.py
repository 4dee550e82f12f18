"""A user's own rewards, in each form that a config can name."""

from rl_rewards import Check, Reward, RewardError, Score, as_reward


def brief(sample):
    if "TIMEOUT" in str(sample.completion):
        raise RewardError("no answer in time")
    return len(str(sample.completion)) < 30


@as_reward(name="runs", timeout=30, concurrency=2, needs_reference=False, reference_column=None)
async def sandbox(sample):
    return Score.failed("the sandbox crashed") if "CRASH" in str(sample.completion) else 1


class Contains(Reward):
    """Flawed, and shaped like a judge, so that an audit of it fills every field."""

    def __init__(self, odds):
        super().__init__()
        self.odds = odds

    async def evaluate(self, samples):
        return [self.verdict(str(sample.reference), str(sample.completion)) for sample in samples]

    def verdict(self, reference, text):
        if "CRASH" in text:
            return Score.failed("the grader crashed")
        found = reference in text and reference != "13"
        return Score(float(found), parts={"log_odds": Score(self.odds if found else -self.odds)})


def exact(completions, answer, **kwargs):
    return [float(text == right) for text, right in zip(completions, answer, strict=True)]


def after_arrow(sample):
    return sample.final_text.partition("=>")[2]


class SelfChecking(Contains):
    """Fills every field of a check result."""

    def self_check(self):
        yield Check("odds", f"{self.odds} to 1", passed=True, figures={"odds": self.odds})
        yield Check("advice", "this row only informs")


def adds_up(given, expected, output):
    return sum(map(int, output.split())) == int(given)
