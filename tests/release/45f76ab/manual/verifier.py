"""The examples of docs/verifier.md."""

from rl_rewards import Sample, Verifier

right, wrong = Verifier().score(
    [
        Sample("Simplify.", r"So we get $\boxed{\frac{\sqrt{6}}{3}}$.", r"\frac{2}{\sqrt{6}}"),
        Sample("What does it weigh?", "It weighs 8 kg.", "8 g"),
    ]
)
assert (right.value, wrong.value) == (1.0, 0.0)
assert wrong.reason == "'8 kg' does not match '8 g': the units differ (closing statement)"


def after_arrow(sample):
    return sample.final_text.partition("=>")[2]


(score,) = Verifier(extract=after_arrow).score([Sample("Halve 1.", "1 / 2 => 0.5", r"\frac12")])
assert score.value == 1.0
