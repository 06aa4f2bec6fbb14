"""The playground in real Chromium."""

import json
import os
import subprocess
import sys

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.server.harness import ANSWER, KEY, client_of, program

MARKUP = '<img src=x onerror=alert(1)> it\'s $(echo "no") `x` \\ 日本 🙂'
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"))


@pytest.fixture
def visit(browser):
    """Opens a server's page. Afterwards, checks that it raised nothing and fetched from nowhere else."""
    pages, faults = [], []

    def visit(server, **options):
        page = browser.new_page(permissions=["clipboard-read", "clipboard-write"], **options)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
        page.on("request", lambda request: request.url.startswith(server.url) or faults.append(request.url))
        page.goto(server.url)
        pages.append(page)
        return page

    yield visit
    for page in pages:
        page.close()
    assert not faults


def ask(page):
    with page.expect_response(f"**{ANSWER}") as exchange:
        page.keyboard.press("Control+Enter")
    expect(page.locator("#results")).to_have_attribute("aria-busy", "false")
    return exchange.value


def test_presets_show_the_servers_answers_the_cache_and_the_order_check(visit, server):
    page = visit(server)
    for preset, questions in (("Review", 2), ("Tool call", 2), ("Support ticket", 3)):
        page.get_by_role("button", name=preset).click()
        response = ask(page)
        expect(page.locator(".answer")).to_have_count(questions)
    team, card = response.json()["answers"]["team"], page.locator(".answer").first
    expect(card.locator(".verdict")).to_have_text(team["choice"])
    shown = [float(text.removesuffix("%")) / 100 for text in card.locator(".value").all_inner_texts()]
    assert shown == pytest.approx(list(team["probabilities"].values()), abs=5.1e-4)
    assert float(card.locator(".confidence").inner_text().split()[-1]) == pytest.approx(team["confidence"], abs=5.1e-3)

    page.get_by_label("Model").select_option("qwen3-lora")
    page.get_by_label("State").fill("A state that nobody has sent before, long enough to be worth keeping. " * 3)
    assert ask(page).headers["x-kev-model"] == "qwen3-lora"
    expect(page.locator("#facts")).to_contain_text("cache not used")
    ask(page)
    expect(page.locator("#facts")).to_contain_text("cache used")

    page.get_by_role("button", name="Check option order").click()
    expect(card.locator(".order span")).to_contain_text("Probabilities moved by up to")
    expect(card.locator(".range:visible")).to_have_count(4)


def test_key_and_a_new_question_by_keyboard_alone(visit, keyed):
    page = visit(keyed)
    keys = page.keyboard

    def tab_to(locator):
        for _ in range(40):
            keys.press("Tab")
            if locator.evaluate("element => element === document.activeElement"):
                return
        pytest.fail("Tab never reaches it")

    expect(page.locator("#key")).to_be_focused()
    keys.type("wrong\n")
    expect(page.get_by_text("That key was not accepted.")).to_be_visible()
    keys.type(f"{KEY}\n")
    expect(page.get_by_label("State")).to_be_focused()
    tab_to(page.get_by_label("Add a score question"))
    keys.press("Enter")
    keys.type("How late?")
    tab_to(page.locator("[name=options]").last)
    keys.type("a little\nvery")
    tab_to(page.locator(".remove").first)
    keys.press("Enter")
    assert list(ask(page).json()["answers"]) == ["urgent", "mood", "q4"]
    expect(page.locator(".answer").last.locator(".label")).to_have_text(["a little", "very"])


@pytest.mark.parametrize("as_json", [False, True])
def test_text_stays_text_on_the_page_and_in_copied_code(visit, keyed, as_json):
    page = visit(keyed)
    page.locator("#key").fill(KEY)
    page.get_by_role("button", name="Connect").click()
    expect(page.get_by_label("Model")).to_be_visible()
    state = f'{{"b": 1.0, "2": {json.dumps(MARKUP + chr(34) * 3)}}}' if as_json else MARKUP
    page.get_by_label("State").fill(state)
    page.get_by_label("Read as JSON").set_checked(as_json)
    page.locator("[name=instructions]").first.fill(MARKUP)
    page.locator("[name=id]").first.fill("__proto__")
    page.locator("[name=options]").first.fill(f"{MARKUP}\n2: two: or so\n1\n__proto__")
    response = ask(page)
    assert not as_json or state in response.request.post_data
    card = page.locator(".answer").first
    expect(card.locator("h3")).to_have_text(MARKUP)
    expect(card.locator(".label")).to_have_text([MARKUP, "2", "1", "__proto__"])
    expect(page.locator("main img")).to_have_count(0)

    expected = response.json()["answers"]["__proto__"]["probabilities"]
    assert list(expected) == [MARKUP, "2", "1", "__proto__"]
    for language, interpreter in (("curl", "sh"), ("Python", sys.executable)):
        page.get_by_role("button", name=f"Copy as {language}").click()
        expect(page.get_by_text(f"Copied as {language}")).to_be_visible()
        code = page.evaluate("navigator.clipboard.readText()")
        assert KEY not in code
        output = subprocess.check_output([interpreter, "-c", code], env=os.environ | {"KEV_API_KEY": KEY})
        assert json.loads(output)["answers"]["__proto__"]["probabilities"] == pytest.approx(expected, abs=1.0001e-4)


def test_mistakes_are_named(visit, server):
    page = visit(server)
    error, button = page.locator("#error"), page.get_by_role("button", name="Ask")
    page.locator("[name=options]").first.fill("same\nsame")
    button.click()
    expect(error).to_contain_text("“same” twice")
    page.locator("[name=options]").first.fill("\n".join(map(str, range(256))))
    button.click()
    expect(error).to_contain_text("at most 255")
    page.get_by_label("Read as JSON").check()
    button.click()
    expect(error).to_contain_text("not valid JSON")
    expect(page.get_by_label("State")).to_be_focused()


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_narrow_window_in_either_scheme(visit, server, scheme):
    page = visit(server, viewport={"width": 320, "height": 640}, color_scheme=scheme)
    page.locator("[name=options]").first.fill("short\n" + "unbroken" * 20)
    page.get_by_role("button", name="Copy as curl").click()
    ask(page)
    expect(page.locator(".verdict").first).to_be_in_viewport()
    assert page.evaluate("document.documentElement.scrollWidth") <= 320
    red = page.evaluate("parseInt(getComputedStyle(document.body).backgroundColor.slice(4))")
    assert (red < 64) == (scheme == "dark")


def test_demo_says_that_it_is_not_kev(visit, start):
    server = start("--model", "demo").ready()
    expect(visit(server).locator("#demo")).to_contain_text("not Kev")
    with client_of(server) as client:
        assert all(
            card["demo"] and "not Kev" in card["description"] for card in client.get("/v1/models").json()["models"]
        )
    assert "not Kev" in next(line for line in server.log.splitlines() if "Ready" in line)
