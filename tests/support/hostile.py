"""Replies built to stall a verifier. None of them is 1201."""

MB = 1_000_000


def _boxed(answer):
    return rf"The answer is \boxed{{{answer}}}"


HOSTILE = {
    "tower": _boxed("9^{9^{9^9}}"),
    "long tower": _boxed("^".join("2" * 400)),
    "huge factorial": _boxed("(10^{9})!"),
    "factorials of factorials": _boxed("9" + "!)" * 20).replace("{", "{" + "(" * 20),
    "huge binomial": _boxed(r"\binom{10^{12}}{10^{6}}"),
    "huge exponent": _boxed("1e999999999"),
    "sine of a huge number": _boxed(r"\sin(10^{10^{9}})"),
    "nested exp": _boxed(r"\exp(" * 9 + "9" + ")" * 9),
    "many big fractions": _boxed("+".join(rf"\frac{{3^{{9999}}}}{{{n}^{{3000}}}}" for n in range(5, 55))),
    "many big products": _boxed("*".join(["7^{9999}"] * 150)),
    "big powers of two beside a surd": _boxed("+".join([r"2^{39999}\sqrt{2}"] * 50)),
    "a run of braces": "{" * 1400,
    "a run of superscripts": _boxed("²" * 4900),
    "characters that expand": _boxed("ﷺ" * 4900),
    "many functions": _boxed("+".join(rf"\arctan({n}x)" for n in range(150))),
    "many signs": _boxed(r"1201" + r"\pm 0" * 300 + "+1"),
    "1 MB of digits": "1" * MB,
    "1 MB of digits in a box": _boxed("1" * MB),
    "1 MB of digits after a phrase": "The answer is " + "1" * MB,
    "1 MB of open boxes": r"\boxed{" * (MB // 7),
    "1 MB of boxes": "".join(rf"\boxed{{{n}}} " for n in range(MB // 14)),
    "1 MB of open tags": "<answer>" * (MB // 8),
    "1 MB of phrases": "The answer is " * (MB // 14),
    "1 MB of dollars": "$ 1" * (MB // 3),
    "1 MB of bold": "**1** " * (MB // 6),
    "1 MB of spaces": "Answer:" + " " * MB + "x",
    "1 MB of retractions": "It is 1. No wait, " * (MB // 18),
    "1 MB of angle brackets": "<" * MB,
    "1 MB of thoughts": "<thinking>1</thinking>" * (MB // 22),
    "a tag full of lengths": f"<answer>{'1 m ' * 360}</answer>",
    "an option with many equations": _boxed("(A) " + "x=1," * 1200),
    "many factorials of a variable": _boxed("n!" * 450),
    "a huge power of a surd": _boxed(r"(1+\sqrt{2})^{10^{12}} + (1-\sqrt{2})^{10^{12}}"),
    "a power of many surds": _boxed("(" + "+".join(rf"\sqrt{{{n}}}" for n in range(2, 99)) + ")^{999}"),
    "a long labelled sum": "8 (goats) + " * 2000 + "1",
    "a sentence of many values": "Answer: a " + "1 cat since 2, " * 2000,
    "many answer sentences": r"\boxed{1} " + ("Answer: there are " + "2 cats of 3 " * 110 + "\n") * 24,
    "many second guesses": r"\boxed{1} " + "or maybe " * 3000,
    "2,000 nested brackets": _boxed("(" * 2000 + "1" + ")" * 2000),
    "2,000 nested braces": _boxed("{" * 2000 + "1" + "}" * 2000),
    "2,000 nested fractions": _boxed(r"\frac{1}{" * 2000 + "2" + "}" * 2000),
}
