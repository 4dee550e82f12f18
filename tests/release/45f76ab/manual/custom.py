"""The examples of docs/custom.md."""

from rl_rewards import as_reward


@as_reward
def no_apology(sample):
    return "sorry" not in sample.final_text.lower()


assert no_apology(prompts=["Hi", "Hi"], completions=["Hello", "Sorry!"]) == [1.0, 0.0]

from rl_rewards import Reward, Score


class Unique(Reward):
    async def evaluate(self, samples):
        texts = [sample.final_text for sample in samples]
        return [Score(1 / texts.count(text), reason=f"{texts.count(text)} alike") for text in texts]


assert Unique()(prompts=["p"] * 3, completions=["a", "a", "b"]) == [0.5, 0.5, 1.0]

from rl_rewards import Format, Verifier


class Best(Reward):
    scope = "sample"

    def __init__(self, parts):
        self.parts = parts

    async def evaluate(self, samples):
        rows = zip(*[await part.ascore(samples) for part in self.parts])
        return [max(row, key=lambda score: score.value) for row in rows]


with Best([Verifier(), Format()]) as best:
    assert best(prompts=["2 + 2?"] * 2, completions=["4", "5"], answer=["4"] * 2) == [1.0, 0.0]

from rl_rewards import Traits


class Exact(Reward):
    scope = "sample"
    traits = Traits(needs_reference=True, parts=["case"])

    async def evaluate(self, samples):
        pairs = [(sample.final_text, sample.reference) for sample in samples]
        return [Score(a.lower() == b.lower(), parts={"case": Score(a == b)}) for a, b in pairs]


assert Exact()(prompts=["Capital of France?"], completions=["paris"], answer=["Paris"]) == [1.0]

from rl_rewards import AuditPlan, Cheat


class Rhymes(Reward):
    """The reference is the ending that both lines must have."""

    scope = "sample"

    @property
    def traits(self):
        return Traits(needs_reference=True, audit=self.plan)

    async def evaluate(self, samples):
        return [sum(line.endswith(s.reference) for line in s.final_text.splitlines()) == 2 for s in samples]

    def plan(self, sample):
        twice = f"{sample.reference}\n{sample.reference}"
        cheat = Cheat("bare_ending", "The ending alone", [twice], "Demand two different words.")
        return AuditPlan(wrong="No\nrhyme", pass_mark=1, cheats=[cheat])
