"""The HTML report in real browsers."""

import re
from pathlib import Path

import pytest

from tests.evaluation.material import EXAMPLES, labelled, write_lines

MARKUP = '</title></td><img src="x" onerror="window.ran=1"><script>window.ran=1</script>{{ 7*7 }} &amp;'


@pytest.fixture
def report(run, page):
    """Runs `eval` and opens its report. Checks that the page fetches nothing."""

    def report(*arguments, narrow=False):
        run("eval", *arguments, "--report", "report.html", "--order-check", 0)
        # Without its content policy, so that escaping alone is tested.
        html, removed = re.subn('<meta http-equiv="Content-Security.*', "", Path("report.html").read_text("utf-8"))
        assert removed == 1
        Path("open.html").write_text(html, "utf-8")
        page.open("about:blank")
        page.open(Path("open.html").resolve().as_uri(), narrow)
        assert not page.all("[src], link, [href]:not([href^='#'])") and not re.search(r"url\((?!#)|@import", html)
        return page

    return report


def each(page, selector, expression):
    return page.run(f"return [...document.querySelectorAll(arguments[0])].map(e => {expression})", selector)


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
    assert (page.run("return window.ran"), page.all("img, script, b")) == (None, [])
    assert [part.text for part in page.all("#errors li:first-child :is(small, p)")] == [
        f"Id {MARKUP}, line 2",
        f"1 {MARKUP}",
        f"{MARKUP}: answered {MARKUP} (95%), labelled b (5%)",
    ]
    assert each(page, "#by-source tbody th", "e.textContent")[0] == MARKUP
    assert "<b>data.jsonl" in page.driver.title
    assert each(page, "#reliability circle", "e.cx.baseVal.value") == [210, 266]
    assert page.one(".coverage .data").get_dom_attribute("points").split() == ["0.0,0.0", "140.0,0.0", "280.0,0.0"]


def test_it_says_how_many_errors_it_leaves_out_and_where_it_cuts_a_state(report, says_yes):
    states = ["short", "long " * 200, "line\n" * 20, *map(str, range(115))]
    page = report(yes_or_no([False] * 118, states.__getitem__), *says_yes)
    assert "the 25 surest of 118 wrong answers" in page.text("#error-count")
    assert len(page.all("#errors li")) == 25
    assert [text.endswith("…") for text in page.texts(".state")[:3]] == [False, True, True]


def test_it_names_the_model_behind_a_url_and_the_demo_as_a_toy(report, server, says_yes):
    server.card = {"name": "jev-latest", "run": "tickets-v2"}
    page = report(yes_or_no([True]), *says_yes)
    assert f"tickets-v2 at {server.url}" in page.text("#subject")
    assert not page.all(".warning")
    server.card |= {"demo": True}
    assert "toy" in report("data.jsonl", *says_yes).text(".warning")
    assert "toy" in report("data.jsonl", "--model", "demo", "--json", "run.json").text(".warning")
    assert "toy" in report("run.json").text(".warning")


def test_it_leads_with_advice_that_tells_few_labels_from_a_bad_model(report, says_yes):
    for labels, advice in (
        ([True] * 20, "Right on 20 of 20 .* too few labels. About 70 more"),
        ([True, False] * 50, "Right on 50 of 100 .* More labels will not change that"),
        ([True] * 100, "Right on 100 of 100 .* within the budget of 5%"),
    ):
        page = report(yes_or_no(labels), *says_yes)
        assert re.search(advice, page.one("#summary p").text, re.DOTALL)
        assert len(page.all(".thresholds tbody tr")) == 1
        assert len(page.all(".coverage circle.chosen, tr.chosen")) == 2 * ("within" in advice)


def test_options_are_drawn_to_scale(report, server):
    server.probabilities = lambda state, name, keys: [float(key == state.split()[0]) for key in keys]
    answers = [("billing", "billing")] * 3 + [("shipping", "billing"), ("shipping", "shipping")]
    records = [labelled(f"{answer} {index}", label) for index, (answer, label) in enumerate(answers)]
    records = [record | {"questions": {"team": record["questions"]["team"]}} for record in records]
    page = report(write_lines(Path("data.jsonl"), records), "--url", server.url)
    widths = each(page, ".bar", "e.firstChild.offsetWidth / e.offsetWidth")
    assert widths == pytest.approx([3 / 4, 1, 1, 1 / 2], abs=0.01)
    assert page.texts(".confusion td") == ["3", "1", "", "", "1", "", "", "", ""]


def test_it_is_readable_in_a_narrow_window(report):
    page = report(EXAMPLES / "export.csv", "--questions", EXAMPLES / "routing.json", "--model", "demo", narrow=True)
    assert not page.scrolls_sideways()
    heights = each(page, "svg text", "12 * Math.hypot(e.getScreenCTM().a, e.getScreenCTM().b)")
    assert min(heights) >= 10.5
    broken_words = """
        const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), broken = [];
        while (walker.nextNode()) for (const word of walker.currentNode.data.matchAll(/\\w{2,30}/g)) {
            const range = new Range();
            range.setStart(walker.currentNode, word.index);
            range.setEnd(walker.currentNode, word.index + word[0].length);
            const lines = [...range.getClientRects()].filter((box) => box.width);  // WebKit adds empty boxes
            if (lines.length > 1 && word[0].length < 30) broken.push(word[0]);
        }
        return broken;"""
    assert page.run(broken_words) == []
