"""The examples of docs/check.md."""

from tests.release.manual import save_config, shell

save_config(r"""
type: sum
parts:
  correct: verifier
  format: format
""")

shell("rl-rewards check reward.yaml", status=0)

from rl_rewards import Check, Reward, Sample


class Polite(Reward):
    async def evaluate(self, samples):
        return ["please" in sample.final_text.lower() for sample in samples]

    def self_check(self):
        kind, rude = self.score([Sample("Ask for tea.", "Tea, please."), Sample("Ask for tea.", "Tea!")])
        yield Check("ranking", f"{kind.value} against {rude.value}", passed=kind.value > rude.value)


assert [row.passed for row in Polite().self_check()] == [True]
