"""The playground in real browsers."""

import json
import os
import re
import subprocess
import sys

import pytest
from selenium.webdriver import ActionChains, Keys

from kev_bench.server_process import ServerProcess
from tests.server.harness import KEY, client_of

MARKUP = '<img src=x onerror=alert(1)> it\'s $(echo "no") `x` \\ 日本 🙂'
PRESET_IDS = ["team", "urgent", "mood"]
# Notes the page's faults and calls, and lets a test answer in the server's place.
WATCH = """
window.faults = []; window.calls = []; window.rewrite = (body) => body;
for (const type of ["error", "unhandledrejection", "securitypolicyviolation"])
  addEventListener(type, (event) => faults.push(String(event.message ?? event.reason ?? event.blockedURI)));
const send = window.fetch;
window.fetch = async (url, options) => {
  const response = await send(url, options);
  if (!options.body || !response.ok) return response;
  const body = JSON.stringify(rewrite(await response.json()));
  calls.push({sent: options.body, received: body});
  return new Response(body, response);
};
"""


@pytest.fixture
def visit(page):
    """Opens a server's page afresh. Afterwards, checks that it raised nothing and fetched from nowhere else."""

    def visit(server, **options):
        page.open(f"{server.url}/playground/icon.svg")
        page.run("sessionStorage.clear()")
        page.open(server.url, **options)
        page.run(WATCH)
        page.wait(lambda: page.text("#status") != "Connecting…")
        return page

    yield visit
    assert page.run("return window.faults ?? []") == []
    assert page.run("return performance.getEntriesByType('resource').every(e => e.name.startsWith(location.origin))")
    page.open("about:blank")


@pytest.fixture(scope="module")
def demo():
    with ServerProcess("--model", "demo") as server:
        yield server.ready()


def ask(page):
    before = page.run("return calls.length")
    page.control(Keys.ENTER)
    page.wait(lambda: page.run("return calls.length") > before and not page.texts("#working"))
    return json.loads(page.run("return calls.at(-1).received"))


def open_tab(page, name):
    page.click("#tabs button", page.texts("#tabs button").index(name))


def unlock(page):
    page.fill("#key", KEY)
    page.click("#unlock button")
    page.expect("#status", "on the")


def copied(page, language, folder, **env):
    """Run what the button copies."""
    page.click(f"[data-copy={language}]")
    page.wait(lambda: ("TypeSafeClient" in page.text("#snippet pre")[:200]) == (language == "Python"))
    page.wait(lambda: page.texts("#snippet pre"))
    code = page.run("return document.querySelector('#snippet pre').textContent")
    if page.name == "chromium":
        page.driver.set_permissions("clipboard-read", "granted")
        assert page.driver.execute_async_script("navigator.clipboard.readText().then(arguments[0])") == code
    assert KEY not in code
    (folder / "code").write_text(code, encoding="utf-8")
    command = [{"curl": "sh", "Python": sys.executable}[language], folder / "code"]
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True)


def test_presets_show_the_servers_answers_and_the_cache(visit, server):
    page = visit(server)
    for preset, questions in (("Review", 2), ("Tool call", 2), ("Support ticket", 3)):
        open_tab(page, preset)
        team = ask(page)["answers"].get("team")
        assert len(page.all(".answer")) == questions
    assert page.texts(".verdict")[0] == team["choice"]
    shown = [float(text.removesuffix("%")) / 100 for text in page.texts(".answer:first-child .value")]
    assert shown == pytest.approx(list(team["probabilities"].values()), abs=5.1e-4)
    assert float(page.texts(".confidence")[0].split()[-1]) == pytest.approx(team["confidence"], abs=5.1e-3)

    page.fill("#model", "qwen3-lora")
    page.fill("#state", f"{page.name} sends a state that nobody has sent before, long enough to be kept. " * 3)
    ask(page)
    assert page.text("#answered-by") == "from qwen3-lora"
    assert "cache not used" in page.text("#facts")
    ask(page)
    assert "cache used" in page.text("#facts")


def test_a_form_survives_reload_back_and_presets(visit, server):
    page = visit(server)
    page.click(".remove")
    page.click("[data-add=choice]")
    page.type("Mine?")
    page.fill("[name=options]", "a\nb", -1)
    page.fill("#state", "My own text")
    page.fill("#model", "qwen3-lora")
    written = page.values("#request [name], #model")

    page.driver.refresh()
    page.wait(lambda: page.values("#request [name], #model") == written)
    page.driver.get(f"{server.url}/healthz")
    page.driver.back()
    page.wait(lambda: page.values("#request [name], #model") == written)
    open_tab(page, "Review")
    assert page.values("[name=id]") == ["rating", "defect"]
    open_tab(page, "Support ticket")
    assert page.values("#request [name], #model") == written


def test_questions_are_removed_one_at_a_time_reordered_and_brought_back(visit, server):
    page = visit(server)
    page.click('[data-move="1"]')
    assert page.values("[name=id]") == ["urgent", "team", "mood"]
    ActionChains(page.driver, duration=0).double_click(page.one(".remove")).perform()
    assert page.values("[name=id]") == ["team", "mood"]
    assert list(ask(page)["answers"]) == ["team", "mood"]
    page.click("#reset")
    assert page.values("[name=id]") == PRESET_IDS
    page.click("#undo")
    assert page.values("[name=id]") == ["team", "mood"]
    for expected in (["urgent", "team", "mood"], PRESET_IDS):
        page.control("z")
        assert page.values("[name=id]") == expected
    page.click("#redo")
    assert page.values("[name=id]") == ["urgent", "team", "mood"]


def test_a_slow_answer_shows_work_and_looks_old_if_the_form_has_changed(visit, rigged):
    page = visit(rigged)
    (rigged.rig / "hold").touch()
    page.control(Keys.ENTER)
    page.expect("#working", "Asking…")
    page.fill("#state", "Something else")
    (rigged.rig / "hold").unlink()
    page.expect("#old", "the form has changed")
    assert not page.texts("#working")
    page.click("#undo")
    assert not page.texts("#old")


def test_answers_keep_the_name_of_their_model_when_another_is_chosen(visit, server):
    page = visit(server)
    first = page.values("#model")[0]
    ask(page)
    page.fill("#model", "qwen3-lora")
    assert page.text("#answered-by") == f"from {first}"
    assert f"from {first}, not qwen3-lora" in page.text("#old")


def test_a_stopped_server_shows_and_the_toys_answers_stay_the_toys(visit, start, smallest):
    with ServerProcess("--model", "demo") as server:
        page = visit(server.ready())
        assert "not Kev" in page.text("#demo")
        ask(page)
    page.expect("#status.down", "cannot be reached")
    start(*smallest, "--port", str(server.port)).ready()
    page.expect("#old", "they are from demo")
    assert (page.text("#answered-by"), page.texts("#demo")) == ("from demo", [])
    assert "not Kev" in page.text("#toy")
    assert page.all("#status.ready")


def test_the_order_check_counts_distinct_orders_and_is_green_only_when_steady(visit, demo):
    page = visit(demo)
    page.fill("#state", "Hi there. I would like to send the printer back. Next week is fine.")
    page.fill("[name=instructions]", "Best channel?")
    page.fill("[name=options]", "email\nphone\nchat")
    ask(page)
    page.click(".order button")
    page.expect(".order .warn", "The answer depends on the order. Of all 6 orders")
    runs = json.loads(page.run("return calls.at(-1).received"))["runs"]
    assert len({tuple(run["order"]) for run in runs}) == 6
    said = {name: int(count) for name, count in re.findall(r"“(\w+)” in (\d)", page.text(".order .warn"))}
    assert said == {run["choice"]: sum(other["choice"] == run["choice"] for other in runs) for run in runs}
    assert len(page.texts(".range")) == 3

    one_answer = "rewrite = (b) => ({runs: b.runs.map((r) => ({...r, choice: 'chat'})), spread: {chat: arguments[0]}})"
    for spread, colour, words in ((0.53, "warn", "probabilities depend on the order"), (0.02, "good", "Steady")):
        page.run(one_answer, spread)
        page.click(".order button")
        page.expect(f".order .{colour}", words)


def test_a_score_is_given_in_its_own_levels_and_confidence_is_explained(visit, server):
    page = visit(server)
    page.fill("[name=options]", "1\n2\n3\n4\n5", 2)
    score = ask(page)["answers"]["mood"]["score"]
    assert float(re.match(r"Mean (\d\.\d\d)", page.text(".mean"))[1]) == pytest.approx(score + 1, abs=5.1e-3)
    assert "not the chance of being right" in page.text("#glossary")


def test_mistakes_are_named_by_their_field(visit, server):
    page = visit(server)
    for options, words in {
        ": invoices\nshipping": "no name before its colon",
        "billing: a\nbilling  : b": "“billing” is there twice",
        "late fee\nLate  fee": "is there twice",
        "billing, shipping": "each on a line of its own",
        "\n".join(map(str, range(256))): "256 options, and Kev takes 255 at most",
    }.items():
        page.fill("[name=options]", options)
        page.click("#ask")
        assert words in page.text(".question:first-child .problem")
        assert page.focused("[name=options][aria-invalid=true]")
    page.click("#reset")
    page.click("#is-json")
    page.click("#ask")
    assert "not valid JSON" in page.text("#state-problem")
    assert page.focused("#state")
    assert page.run("return calls.length") == 0
    page.fill("#state", "[" * 33 + "]" * 33)
    page.click("#ask")
    page.expect("#state-problem", "Nested deeper than the limit of 32 levels")


def test_key_and_a_new_question_by_keyboard_alone(visit, keyed):
    page = visit(keyed)

    def tab_to(selector, index=0):
        for _ in range(50):
            page.type(Keys.TAB)
            if page.focused(selector, index):
                return
        pytest.fail("Tab never reaches it")

    assert page.focused("#key")
    page.type(f"wrong{Keys.ENTER}")
    page.expect("#wrong-key", "That key was not accepted.")
    page.type(KEY)
    assert list(ask(page)["answers"]) == PRESET_IDS  # with the key that is in the field
    assert page.focused("#state")
    tab_to("[data-add=score]")
    page.type(f"{Keys.ENTER}How late?")
    tab_to("[name=options]", -1)
    page.type(f"a little{Keys.ENTER}very")
    page.run("document.querySelector('#state').focus()")  # past the end, a browser's own toolbar takes the focus
    tab_to(".remove")
    page.type(Keys.ENTER)
    assert list(ask(page)["answers"]) == ["urgent", "mood", "q4"]
    assert page.texts(".answer:last-child .label") == ["a little", "very"]


@pytest.mark.parametrize("as_json", [False, True])
def test_text_stays_text_on_the_page_and_in_copied_code(visit, keyed, as_json, tmp_path):
    page = visit(keyed)
    unlock(page)
    state = f'{{"b": 1.0, "2": {json.dumps(MARKUP + chr(34) * 3)}}}' if as_json else f"{MARKUP}\nREQUEST\n"
    page.fill("#state", state)
    if as_json:
        page.click("#is-json")
    page.fill("[name=instructions]", MARKUP)
    page.fill("[name=id]", "__proto__")
    page.fill("[name=options]", f"{MARKUP}\n2: two: or so\n1\n__proto__")
    expected = ask(page)["answers"]["__proto__"]["probabilities"]
    assert not as_json or state in page.run("return calls.at(-1).sent")
    assert page.texts(".answer h3")[0] == MARKUP
    assert page.texts(".answer:first-child .label") == [MARKUP, "2", "1", "__proto__"]
    assert not page.all("main img")

    for language in ("curl", "Python"):
        found = json.loads(copied(page, language, tmp_path, KEV_API_KEY=KEY).stdout)["answers"]["__proto__"]
        assert list(found["probabilities"]) == [MARKUP, "2", "1", "__proto__"]
        assert found["probabilities"] == pytest.approx(expected, abs=1.0001e-4)
        assert "Set KEV_API_KEY" in page.text("#snippet figcaption") and "Set KEV_API_KEY" in page.text("#snippet pre")


def test_copied_code_works_for_a_null_and_a_very_long_state(visit, demo, tmp_path):
    page = visit(demo)
    page.click("#is-json")
    for state, language in (("null", "Python"), ("1.0", "Python"), (f'{{"a":{" " * 200_000}"late"}}', "curl")):
        page.fill("#state", state)
        expected = ask(page)["answers"]["urgent"]["noul"]
        assert json.loads(copied(page, language, tmp_path).stdout)["answers"]["urgent"]["noul"] == expected


def test_a_narrow_window_breaks_no_word_that_fits(visit, server):
    page = visit(server, narrow=True)
    page.fill("[name=options]", "telecommunications\n" + "unbroken" * 20)
    page.click("[data-copy=curl]")
    ask(page)
    in_view = "const {top, bottom} = arguments[0].getBoundingClientRect(); return top >= 0 && bottom <= innerHeight"
    assert page.run(in_view, page.one(".verdict"))
    assert not page.scrolls_sideways()
    lines = "const range = new Range(); range.selectNodeContents(arguments[0]); return range.getClientRects().length"
    assert page.run(lines, page.one(".label")) == 1
    assert page.run("return arguments[0].scrollWidth <= arguments[0].clientWidth", page.one("#ask"))


@pytest.mark.parametrize("page", ["chromium"], indirect=True)  # WebKit's driver cannot set the scheme
def test_the_page_follows_the_colour_scheme(visit, server):
    page = visit(server)
    for scheme in ("dark", "light"):
        page.prefer(scheme)
        red = page.run("return parseInt(getComputedStyle(document.body).backgroundColor.slice(4))")
        assert (red < 64) == (scheme == "dark")


def test_demo_says_that_it_is_not_kev(demo):
    with client_of(demo) as client:
        assert all(
            card["demo"] and "not Kev" in card["description"] for card in client.get("/v1/models").json()["models"]
        )
    assert "not Kev" in next(line for line in demo.log.splitlines() if "Ready" in line)
