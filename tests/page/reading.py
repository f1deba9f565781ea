"""What the page's tests share: screens, and ways to get about the page and to read it."""

import re

LAPTOP, PHONE = {"width": 1366, "height": 650}, {"width": 390, "height": 720}
UNITS = {"B": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}


def go_to(page, view):
    page.locator("nav").get_by_role("button", name=view).click()


def middle(page, share=0.5):
    return {"x": share * page.locator("#timeline").bounding_box()["width"], "y": 100}


def amount(text):
    """The first size in a text, in bytes. 0 if there is none."""
    found = re.search(r"([\d.]+) ([KMG]iB|B)\b", text)
    return float(found[1]) * UNITS[found[2]] if found else 0
