import os
import shutil
from contextlib import contextmanager

from selenium import webdriver
from selenium.webdriver.common.by import By

from tests.cluster.helpers import until

_FLAGS = (
    "--headless=new", "--window-size=1400,1000", "--disable-dev-shm-usage", "--disable-gpu",
    # It can reach nothing but loopback.
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE *.localhost",
    "--no-proxy-server",
    "--disable-background-networking", "--disable-component-update", "--disable-sync",
)  # fmt: skip


class Browser(webdriver.Chrome):
    def all(self, selector):
        return self.find_elements(By.CSS_SELECTOR, selector)

    def one(self, selector):
        return until(lambda: self.all(selector), what=selector, pause=0.2)[0]

    def shows(self, *words):
        def text():
            return self.execute_script("return document.body.innerText")

        until(lambda: all(word in text() for word in words), what=f"{words}", pause=0.3)

    def holds(self, expression):
        return until(
            lambda: self.execute_script(f"return {expression}"), what=expression, pause=0.2
        )

    def log_in(self, url, token):
        self.get(url)
        self.one("input[type=password]").send_keys(token + "\n")


@contextmanager
def chromium():
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    options.unhandled_prompt_behavior = "dismiss and notify"  # so an alert fails the test
    for flag in (*_FLAGS, *["--no-sandbox"] * (os.geteuid() == 0)):  # root cannot have one
        options.add_argument(flag)
    with Browser(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:
        yield browser
