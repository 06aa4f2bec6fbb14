"""The HTML report in real Chromium."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.evaluation.material import EXAMPLES, labelled, write_lines
from tests.server.harness import program

MARKUP = '</title></td><img src="x" onerror="window.ran=1"><script>window.ran=1</script>{{ 7*7 }} &amp;'


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"))


@pytest.fixture
def report(run, browser):
    """Runs `eval` and opens its report. Afterwards, checks that the page fetched nothing."""
    # Without its content policy, so that escaping alone is tested.
    page, fetched = browser.new_page(bypass_csp=True), set()
    page.on("request", lambda request: fetched.add(request.url))
    address = Path("report.html").resolve().as_uri()

    def report(*arguments):
        with ThreadPoolExecutor(1) as thread:  # Playwright's event loop holds this one
            thread.submit(run, "eval", *arguments, "--report", "report.html", "--order-check", 0).result()
        page.goto(address)
        return page

    yield report
    page.close()
    assert fetched == {address}


def yes_or_no(labels, state=str):
    questions = [{"q": {"type": "noul", "label": label}} for label in labels]
    return write_lines(Path("data.jsonl"), [{"state": state(i), "questions": q} for i, q in enumerate(questions)])


@pytest.fixture
def says_yes(server):
    server.probabilities = lambda *question: [0.01, 0.99]
    return ["--url", server.url]


def test_users_text_stays_text(report, server):
    question = {"type": "choice", "instructions": MARKUP, "criteria": {MARKUP: None, "b": MARKUP}, "src": MARKUP}
    records = [
        {"id": MARKUP, "state": f"{i} {MARKUP}", "questions": {MARKUP: question | {"label": "b"}}, "_meta": meta}
        for i, meta in enumerate([{"source": MARKUP}, {"source": "plain"}])
    ]
    server.card = {"name": "jev-latest", "run": MARKUP, "fingerprint": MARKUP}
    server.probabilities = lambda state, name, keys: [0.95, 0.05] if state[0] == "1" else [0.75, 0.25]
    page = report(write_lines(Path("<b>data.jsonl"), records), "--url", server.url)
    assert (page.evaluate("window.ran"), page.locator("img, script, b").count()) == (None, 0)
    assert page.locator("#errors li").first.locator("small, p").all_inner_texts() == [
        f"Id {MARKUP}, line 2",
        f"1 {MARKUP}",
        f"{MARKUP}: answered {MARKUP} (95%), labelled b (5%)",
    ]
    assert page.locator("#by-source tbody th").first.text_content() == MARKUP
    assert "<b>data.jsonl" in page.title()
    assert page.locator("#reliability circle").evaluate_all("all => all.map(c => c.cx.baseVal.value)") == [210, 266]
    assert page.locator(".coverage .data").get_attribute("points").split() == ["0.0,0.0", "140.0,0.0", "280.0,0.0"]


def test_it_says_how_many_errors_it_leaves_out_and_where_it_cuts_a_state(report, says_yes):
    states = ["short", "long " * 200, "line\n" * 20, *map(str, range(115))]
    page = report(yes_or_no([False] * 118, states.__getitem__), *says_yes)
    expect(page.locator("#error-count")).to_contain_text("the 25 surest of 118 wrong answers")
    expect(page.locator("#errors li")).to_have_count(25)
    assert [text.endswith("…") for text in page.locator(".state").all_inner_texts()[:3]] == [False, True, True]


def test_it_names_the_model_behind_a_url_and_the_demo_as_a_toy(report, server, says_yes):
    server.card = {"name": "jev-latest", "run": "tickets-v2"}
    page = report(yes_or_no([True]), *says_yes)
    expect(page.locator("#subject")).to_contain_text(f"tickets-v2 at {server.url}")
    expect(page.locator(".warning")).to_have_count(0)
    server.card |= {"demo": True}
    expect(report("data.jsonl", *says_yes).locator(".warning")).to_contain_text("toy")
    expect(report("data.jsonl", "--model", "demo", "--json", "run.json").locator(".warning")).to_contain_text("toy")
    expect(report("run.json").locator(".warning")).to_contain_text("toy")


def test_it_leads_with_advice_that_tells_few_labels_from_a_bad_model(report, says_yes):
    for labels, advice in (
        ([True] * 20, "Right on 20 of 20 .* too few labels. About 70 more"),
        ([True, False] * 50, "Right on 50 of 100 .* More labels will not change that"),
        ([True] * 100, "Right on 100 of 100 .* within the budget of 5%"),
    ):
        page = report(yes_or_no(labels), *says_yes)
        expect(page.locator("#summary p").first).to_contain_text(re.compile(advice, re.DOTALL))
        expect(page.locator(".thresholds tbody tr")).to_have_count(1)
        expect(page.locator(".coverage circle.chosen, tr.chosen")).to_have_count(2 * ("within" in advice))


def test_options_are_drawn_to_scale(report, server):
    server.probabilities = lambda state, name, keys: [float(key == state.split()[0]) for key in keys]
    answers = [("billing", "billing")] * 3 + [("shipping", "billing"), ("shipping", "shipping")]
    records = [labelled(f"{answer} {index}", label) for index, (answer, label) in enumerate(answers)]
    records = [record | {"questions": {"team": record["questions"]["team"]}} for record in records]
    page = report(write_lines(Path("data.jsonl"), records), "--url", server.url)
    widths = page.locator(".bar").evaluate_all("all => all.map(bar => bar.firstChild.offsetWidth / bar.offsetWidth)")
    assert widths == pytest.approx([3 / 4, 1, 1, 1 / 2], abs=0.01)
    assert page.locator(".confusion td").all_inner_texts() == ["3", "1", "", "", "1", "", "", "", ""]


def test_it_is_readable_in_a_narrow_window(report):
    page = report(EXAMPLES / "export.csv", "--questions", EXAMPLES / "routing.json", "--model", "demo")
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    heights = page.locator("svg text").evaluate_all("all => all.map(text => 12 * text.getScreenCTM().a || 12)")
    assert min(heights) >= 10.5
    broken_words = """() => {
        const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), broken = [];
        while (walker.nextNode()) for (const word of walker.currentNode.data.matchAll(/\\w{2,30}/g)) {
            const range = new Range();
            range.setStart(walker.currentNode, word.index);
            range.setEnd(walker.currentNode, word.index + word[0].length);
            if (range.getClientRects().length > 1 && word[0].length < 30) broken.push(word[0]);
        }
        return broken;
    }"""
    assert page.evaluate(broken_words) == []
