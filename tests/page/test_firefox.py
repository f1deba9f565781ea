"""A tour of the page in Firefox, by pointer, keyboard and touch. Playwright cannot drive its releases."""

import os
import shutil

import pytest
from harness import whyoom
from selenium import webdriver
from selenium.webdriver.common.actions.action_builder import ActionBuilder
from selenium.webdriver.common.actions.pointer_input import PointerInput
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.wait import WebDriverWait

pytestmark = pytest.mark.skipif(
    not shutil.which("geckodriver"), reason="needs Firefox and geckodriver"
)
PATIENCE = 60


class Tour:
    def __init__(self, firefox):
        self.firefox = firefox

    def find(self, selector, text=""):
        """Waits for an element that has the text."""
        script = "return [...document.querySelectorAll(arguments[0])].find(it => it.textContent.includes(arguments[1]))"
        wait = WebDriverWait(self.firefox, PATIENCE, 0.05)
        return wait.until(lambda it: it.execute_script(script, selector, text), (selector, text))

    def press(self, kind, element, x=0):
        """`kind` is `mouse` or `touch`."""
        self.firefox.execute_script("arguments[0].scrollIntoView({ block: 'center' })", element)
        actions = ActionBuilder(self.firefox, mouse=PointerInput(kind, kind), duration=0)
        actions.pointer_action.move_to(element, x, 0).pointer_down().pointer_up()
        actions.perform()


@pytest.fixture
def tour(address):
    options = webdriver.FirefoxOptions()
    options.add_argument("--headless")
    options.set_preference("dom.w3c_touch_events.enabled", 1)
    options.binary_location = os.path.realpath(shutil.which("firefox"))
    with webdriver.Firefox(
        options, webdriver.FirefoxService(shutil.which("geckodriver"))
    ) as firefox:
        firefox.get(address)
        yield Tour(firefox)


def test_a_tour(tour, leaky):
    firefox, find, press = tour.firefox, tour.find, tour.press
    find("#pasted").send_keys("CUDA out of memory. Tried to allocate 2.00 GiB", Keys.TAB)
    firefox.switch_to.active_element.send_keys(Keys.ENTER)
    find("#explanation", "2.00 GiB")
    firefox.back()
    find(".drop input").send_keys(str(leaky))
    find("#timeline[data-drawn]")
    firefox.back()
    find(".drop")
    firefox.forward()
    press("mouse", find("#timeline[data-drawn]"), -200)
    earlier = find("#glimpse strong").text
    press("touch", find("#timeline"), 200)
    WebDriverWait(firefox, PATIENCE).until(lambda _: find("#glimpse strong").text != earlier)
    firefox.back()
    find("#glimpse strong", earlier)
    find("nav button", "Modules").send_keys(Keys.ENTER)
    press("touch", find(".icicle > div", "model"))
    find(".chosen-module", "model")
    press("mouse", find("#view button", "See its live blocks"))
    press("touch", find("tr.block td"))
    find("tr[aria-current=true] + .detail", "demo.py")
    find("nav button", "What if").send_keys(Keys.ENTER)
    find("input.short").send_keys("16", Keys.ENTER)
    find("#projection h3", "fits in 16.0 GiB")
    press("touch", find("#map button.yes"))
    find("#projection h3", "Batch size 16 needs")
    find("figure:has(.tick)", "Peak by batch size").find_element("class name", "plot").send_keys(
        Keys.HOME
    )
    find(".reading", "Batch size 1: peak")


def test_a_shared_page_draws_from_a_file(tour, leaky, tmp_path):
    whyoom("share", leaky, "-o", tmp_path / "page.html")
    tour.firefox.get((tmp_path / "page.html").as_uri())
    assert tour.find("#timeline[data-drawn]").is_displayed()
    assert "confidences[*]" in tour.find("#verdict").text
