"""The pages in Chromium: they load nothing, run nothing, and show a completion as it was written."""

import pytest

from rl_rewards import Log, Sample, Score, Watch, as_reward
from tests.support.comparisons import compare
from tests.support.pages import MARKUP, audit, chromium, command

pytestmark = pytest.mark.slow

AWKWARD, SHOWN_AS = "a\0b\ud800c\u202ed", r"a\x00b\ud800c\u202ed"


def echo(sample):
    """Puts the text everywhere a reward can: in its reason, in a part's name and in a failure."""
    text = sample.completion
    if text.startswith("fail"):
        raise ValueError(text)
    return Score(len(text), reason=text, parts={sample.prompt: Score(1)})


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture(scope="module", params=["report", "watch", "audit", "compare"])
def path(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    reward, page = as_reward(echo, name=MARKUP[3]), folder / "page.html"
    pairs = [(text, start + text) for text in (*MARKUP, AWKWARD) for start in ("", "fail ")]
    if request.param == "watch":
        reward = Watch(as_reward(lambda sample: 1000, name=MARKUP[3]), reward, share=1)
    if request.param in ("report", "watch"):
        with Log(reward, folder / "run.jsonl") as log:
            log.score(Sample(p, c, reference=p, info={"step": n}) for n, (p, c) in enumerate(pairs))
        assert command("report", folder / "run.jsonl", "--html", page).exit_code == 0
    elif request.param == "compare":
        texts = [(p, c, n) for n, (p, c) in enumerate(pairs)] + [(p, "", 2 * n) for n, p in enumerate(MARKUP)]
        with Log(as_reward(lambda sample: -len(sample.text)), folder / "run.jsonl") as log:
            log.score(
                Sample(p, c, p, info={"step": n, "correct": bool(c), MARKUP[1]: p}) for p, c, n in texts
            )
        name = MARKUP[2]
        compare(folder, folder / "run.jsonl", "--html", page, "--by", MARKUP[1], **{name: reward})
    else:
        rows = [{"prompt": p, "completion": c, "reference": p, "correct": p == AWKWARD} for p, c in pairs]
        # Cheats are judged only if right answers win, and here the longer reply does.
        rows += [{"prompt": f"q{n}", "reference": "False"} for n in range(10)]
        audit(folder, reward, rows, "--html", page, "--threshold", 0)
    return page


def visit(browser, path, **options):
    page, requests = browser.new_context(offline=True, **options).new_page(), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(path.as_uri())
    return page, [url for url in requests if not url.startswith("data:")]


def test_markup_stays_text_even_without_the_content_policy(browser, path):
    page, requests = visit(browser, path, bypass_csp=True)
    assert page.evaluate("window.hacked") is None
    assert requests == [path.as_uri()]
    assert page.locator("script, svg, link[rel=stylesheet], [onerror]").count() == 0
    shown = page.locator("pre.completion").all_text_contents()
    assert set(MARKUP) <= set(shown) and f"fail {SHOWN_AS}" in shown
    assert page.locator("h1").inner_text() in (MARKUP[3], f"{MARKUP[2]}, logged")


def test_the_content_policy_is_a_second_defence(browser, path):
    leaky = path.with_name("leaky.html")
    leaky.write_text(path.read_text().replace("<main>", "<main>" + MARKUP[0]))
    assert visit(browser, leaky, bypass_csp=True)[0].evaluate("window.hacked") == 1
    assert visit(browser, leaky)[0].evaluate("window.hacked") is None


@pytest.mark.parametrize("width", [1280, 390])
def test_plots_are_drawn_and_the_page_fits_the_screen(browser, path, width):
    page, _ = visit(browser, path, viewport={"width": width, "height": 800})
    widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
    assert len(widths) >= 3 and all(widths)
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_a_long_completion_opens_at_its_answer(browser, tmp_path):
    with Log(as_reward(lambda sample: 1), tmp_path / "run.jsonl") as log:
        log.score([Sample("p", "Thinking.\n" * 100 + "42")])
    command("report", tmp_path / "run.jsonl", "--html", tmp_path / "page.html")
    box = visit(browser, tmp_path / "page.html")[0].locator("pre.completion").first
    text_top, text_bottom, top, bottom = box.evaluate(
        """box => {
            const text = document.createRange();
            text.selectNodeContents(box);
            return [text, box].map(x => x.getBoundingClientRect()).flatMap(r => [r.top, r.bottom]);
        }"""
    )
    assert text_top < top < text_bottom <= bottom
