"""Equivalent rewrites match, perturbed values do not, and no input raises."""

import re
from decimal import Decimal
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rl_rewards import Sample, Verifier

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
integers = st.integers(-(10**30), 10**30)
fractions = st.builds(Fraction, st.integers(-(10**6), 10**6), st.integers(1, 10**4))
coefficients = st.integers(-30, 30).filter(bool)


def accepts(answer, reference):
    (score,) = Verifier().score([Sample("", rf"So it is $\boxed{{{answer}}}$.", reference)])
    assert score.status == "ok"
    return score.value == 1


def latex(value):
    return rf"\frac{{{value.numerator}}}{{{value.denominator}}}"


@seeded
@given(integers, coefficients)
def test_integers_in_any_notation(n, error):
    grouped = f"{n:,}"
    wide = str(n).translate({ord("0") + digit: ord("０") + digit for digit in range(10)} | {ord("-"): "−"})
    scientific = f"{Decimal(n):e}"
    mantissa, exponent = scientific.split("e")
    spaced = [grouped.replace(",", separator) for separator in (",", "{,}", r"\,", r",\!")]
    for form in (*spaced, wide, f"{n}.00", scientific, rf"{mantissa} \times 10^{{{exponent}}}"):
        assert accepts(form, n), form
        assert not accepts(form, n + error), form


@seeded
@given(fractions, st.integers(2, 50), st.integers(1, 60))
def test_fractions_are_exact(value, factor, places):
    whole, rest = divmod(abs(value.numerator), value.denominator)
    mixed = rf"{'-' * (value < 0)}{whole}\frac{{{rest}}}{{{value.denominator}}}"
    for form in (
        f"{value.numerator * factor}/{value.denominator * factor}",
        mixed,
        rf"{latex(100 * value)}\%",
    ):
        assert accepts(form, latex(value)), form
        assert not accepts(form, latex(value + Fraction(1, 10**places))), form


@seeded
@given(st.integers(0, 99), st.text("0123456789", max_size=3), st.text("012345678", min_size=1, max_size=6))
def test_repeating_decimals(whole, fixed, cycle):
    once, twice = int(f"{whole}{fixed}"), int(f"{whole}{fixed}{cycle}")
    value = Fraction(twice - once, 10 ** len(fixed + cycle) - 10 ** len(fixed))
    assert accepts(rf"{whole}.{fixed}\overline{{{cycle}}}", latex(value))
    assert not accepts(rf"{whole}.{fixed}\overline{{{cycle}9}}", latex(value))


@seeded
@given(st.integers(2, 99), st.integers(2, 99), st.integers(1, 60))
def test_surds(outside, inside, places):
    reference = rf"{outside}\sqrt{{{inside}}}"
    for form in (rf"\sqrt{{{outside**2 * inside}}}", rf"\frac{{{outside * inside}}}{{\sqrt{{{inside}}}}}"):
        assert accepts(form, reference)
        assert not accepts(f"{form} + 10^{{-{places}}}", reference)


@seeded
@given(coefficients, coefficients, coefficients, coefficients)
def test_polynomials_and_equations(a, b, c, error):
    product = f"({a}x{b:+})(x{c:+}y)"
    expanded = f"{a}x^2{a * c:+}xy{b:+}x{b * c:+}y"
    assert accepts(product, expanded)
    assert not accepts(f"{product}{error:+}y", expanded)
    assert accepts(f"{a * error}x{b * error:+}y = {c * error}", f"{a}x{b:+}y{-c:+} = 0")
    assert not accepts(f"{a}x{b:+}y = {c + error}", f"{a}x{b:+}y{-c:+} = 0")


@seeded
@given(st.sets(fractions, min_size=2, max_size=2), *[st.booleans()] * 4)
def test_an_inequality_is_the_interval_with_the_same_ends(ends, left, right, own_left, own_right):
    low, high = map(latex, sorted(ends))
    signs = ("<", r"\le ")
    interval = f"{'(['[left]}{low}, {high}{')]'[right]}"
    inequality = f"{low} {signs[own_left]} x {signs[own_right]} {high}"
    assert accepts(inequality, interval) == ((left, right) == (own_left, own_right))


@seeded
@given(st.lists(st.integers(-99, 99), min_size=2, max_size=8, unique=True), st.randoms(use_true_random=False))
def test_order_counts_in_a_tuple_but_not_in_a_set(items, random):
    shuffled = random.sample(items, len(items))
    answer, reference, short = (", ".join(map(str, values)) for values in (shuffled, items, items[1:]))
    assert accepts(rf"\{{{answer}\}}", reference)
    assert accepts(f"({answer})", f"({reference})") == (shuffled == items)
    assert not accepts(short, reference)
    assert not accepts(reference, short)


PIECES = r"""
    0 1 2.5 99999 1,000 x y n e i A B f( \pi \infty \frac \sqrt \sqrt[ \sin \log_ \arcsin \binom \pm \mp
    \cup \setminus \in \le \ne \approx \lfloor \rfloor \text{ \boxed{ \begin{pmatrix} \end{pmatrix}
    \overline{ \{ \} \\ & { } ( ) [ ] | ^ _ + - * / ! % ° = < , : ; . $ ** or and not kg 4:30 ½ ² ①
    答案是 Answer: <answer> </answer> <think>
"""
soup = st.lists(st.sampled_from([*PIECES.split(), " ", "\n", "\0", "\ud800"]), max_size=14).map("".join)


@settings(seeded, max_examples=300)
@given(soup | st.text(), soup | st.text())
def test_nothing_raises(reply, reference):
    replies = (reply, rf"\boxed{{{reply}}}", f"The answer is {reply}")
    scores = Verifier().score([Sample("(A) 1\n(B) x", text, ["7", reference]) for text in replies])
    assert [score.status for score in scores] == ["ok"] * 3
    for score in scores:
        score.reason.encode()


def accepts_in_any_form(answer, reference):
    forms = (f"<answer>{answer}</answer>", rf"\boxed{{{answer}}}", f"The answer is {answer}.")
    scores = Verifier().score([Sample("Which?", form, reference) for form in forms])
    return [score.value == 1 for score in scores]


syllables = st.sampled_from(
    [
        "Li",
        "Na",
        "Al",
        "Bo",
        "Xi",
        "Ed",
        "Wu",
        "Jo",
        "Ann",
        "Lee",
        "Kim",
        "Rose",
        "Wonders",
        "Up",
        "Doubt",
        "Paris",
    ]
)
months = st.sampled_from(["March", "May", "June", "Jan"])
days, years = st.integers(1, 12), st.integers(1990, 1999)
labels = {
    "names": st.builds("{}{} {}".format, st.sampled_from(["", "7 ", "50 "]), syllables, syllables),
    "dates": st.one_of(
        st.builds("{} {} {}".format, days, months, years),
        st.builds("{} {}, {}".format, months, days, years),
        st.builds("{}-{:02}-{:02}".format, years, days, days),
        st.builds("{}/{}/{}".format, days, days, years),
    ),
    "ranges": st.builds("{1}-{2}{0}".format, st.sampled_from(["", " years", "%"]), days, days),
}


@pytest.mark.parametrize("kind", labels)
@settings(seeded, max_examples=300)
@given(data=st.data())
def test_different_names_dates_and_ranges_never_match(kind, data):
    reference, other = data.draw(labels[kind]), data.draw(labels[kind])
    assert all(accepts_in_any_form(reference, reference))
    words = iter(data.draw(st.permutations(re.findall(r"\w+", reference))))
    reordered = re.sub(r"\w+", lambda _: next(words), reference)
    for answer in (other, reordered):
        if re.findall(r"[A-Z][a-z]+|\d+", answer) != re.findall(r"[A-Z][a-z]+|\d+", reference):
            assert not any(accepts_in_any_form(answer, reference))
