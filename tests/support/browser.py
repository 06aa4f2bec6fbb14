"""Real browsers, driven over WebDriver: Chromium, and WebKitGTK, which has Safari's engine."""

import os
import subprocess
from contextlib import ExitStack, contextmanager

from selenium import webdriver
from selenium.common.exceptions import StaleElementReferenceException, TimeoutException
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By
from selenium.webdriver.support.ui import WebDriverWait

from tests.server.harness import program

NARROWEST = {"chromium": 360, "webkit": 450}  # the window of WebKit is never narrower than its toolbar
QUIET_CHROMIUM = (
    "--headless --disable-gpu --no-first-run --disable-background-networking --disable-component-update --disable-sync"
)


@contextmanager
def open_browser(name):
    with ExitStack() as stack:
        driver = _chromium() if name == "chromium" else _webkit(stack)
        stack.callback(driver.quit)
        yield Page(name, driver)


def _chromium():
    options = webdriver.ChromeOptions()
    options.binary_location = program("chromium")
    for argument in QUIET_CHROMIUM.split() + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(argument)
    return webdriver.Chrome(options, webdriver.ChromeService(program("chromedriver")))


def _webkit(stack):
    """It has no headless mode, so it gets a virtual screen."""
    driver, screen = program("WebKitWebDriver"), [program("Xvfb"), "-displayfd", "1", "-screen", "0", "1400x1200x24"]
    xvfb = stack.enter_context(subprocess.Popen(screen, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True))
    stack.callback(xvfb.terminate)
    display = {"DISPLAY": f":{xvfb.stdout.readline().strip()}"}
    return webdriver.WebKitGTK(
        webdriver.WebKitGTKOptions(), webdriver.WebKitGTKService(driver, env=os.environ | display)
    )


class Page:
    def __init__(self, name, driver):
        self.name, self.driver, self.run = name, driver, driver.execute_script

    def open(self, url, narrow=False):
        self.driver.set_window_size(NARROWEST[self.name] if narrow else 1280, 1100)
        self.driver.get(url)

    def prefer(self, scheme):
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})

    def scrolls_sideways(self):
        return self.run("const {scrollWidth, clientWidth} = document.documentElement; return scrollWidth > clientWidth")

    def all(self, selector):
        return self.driver.find_elements(By.CSS_SELECTOR, selector)

    def one(self, selector):
        return self.wait(lambda: self.all(selector))[0]

    def texts(self, selector):
        """Of the elements that can be seen."""
        script = "return [...document.querySelectorAll(arguments[0])].filter(e => e.getClientRects().length)"
        return self.run(script + ".map(e => e.textContent.trim())", selector)

    def text(self, selector):
        return " ".join(" ".join(self.texts(selector)).split())

    def values(self, selector):
        return self.run("return [...document.querySelectorAll(arguments[0])].map(e => e.value)", selector)

    def wait(self, condition):
        return WebDriverWait(self.driver, 60, 0.03, [StaleElementReferenceException]).until(lambda _: condition())

    def expect(self, selector, words):
        try:
            self.wait(lambda: words in self.text(selector))
        except TimeoutException:
            raise AssertionError(f"{selector} says {self.text(selector)!r}, not {words!r}") from None

    def click(self, selector, index=0):
        self.run("arguments[0].scrollIntoView({block: 'center'})", target := self.all(selector)[index])
        target.click()

    def fill(self, selector, value, index=0):
        """As pasting does."""
        script = """const [field, value] = arguments;
            field.focus();
            field.value = value;
            for (const type of ["input", "change"]) field.dispatchEvent(new Event(type, {bubbles: true}));"""
        self.run(script, self.all(selector)[index], value)

    def type(self, text):
        ActionChains(self.driver, duration=0).send_keys(text).perform()

    def control(self, key):
        ActionChains(self.driver, duration=0).key_down(Keys.CONTROL).send_keys(key).key_up(Keys.CONTROL).perform()

    def focused(self, selector, index=0):
        return self.driver.switch_to.active_element == self.all(selector)[index]
