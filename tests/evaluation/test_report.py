import shutil
from pathlib import Path

import pytest

from tests.evaluation.material import write_lines

MARKUP = '</title></td><img src="x" onerror="window.ran=1"><script>window.ran=1</script>{{ 7*7 }} &amp;'


def test_users_text_stays_text_in_a_browser(run, server):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    question = {"type": "choice", "instructions": MARKUP, "criteria": {MARKUP: None, "b": MARKUP}, "src": MARKUP}
    records = [
        {"state": f"{index} {MARKUP}", "questions": {MARKUP: question | {"label": "b"}}, "_meta": {"source": source}}
        for index, source in enumerate([MARKUP, "plain"])
    ]
    server.probabilities = lambda state, name, keys: [0.95, 0.05] if state[0] == "1" else [0.75, 0.25]
    run("eval", write_lines(Path("<b>data.jsonl"), records), "--url", server.url, "--report", "report.html")

    with playwright.sync_playwright() as driver:
        # Without its content policy, so that escaping alone is tested.
        page, fetched = driver.chromium.launch(executable_path=chromium).new_page(bypass_csp=True), []
        page.on("request", lambda request: fetched.append(request.url))
        page.goto(address := Path("report.html").resolve().as_uri())
        assert (fetched, page.evaluate("window.ran"), page.locator("img, script, b").count()) == ([address], None, 0)
        worst = page.locator("#errors tr").nth(1).locator("td").all_text_contents()
        assert worst == ["2", f"1 {MARKUP}", MARKUP * 2, f"{MARKUP}0.9500", f"b: {MARKUP}0.0500"]
        assert page.locator("#by-source td").first.text_content() == MARKUP
        assert "<b>data.jsonl" in page.title()
        assert page.locator("#reliability circle").evaluate_all("all => all.map(c => c.cx.baseVal.value)") == [300, 380]
        assert page.locator("#coverage polyline").get_attribute("points").split() == ["0,0.0", "200.0,0.0", "400.0,0.0"]
