import re

import browsers
import pytest
from harness import run, whyoom
from playwright.sync_api import expect

expect.set_options(timeout=30_000)

JOB = """
import os, torch
model, outputs = torch.nn.Linear(64, 1024), []
for _ in range(20):
    output = model(torch.randn(256, 64))
    output.sum().backward()
    if os.environ["RANK"] == "1":
        outputs.append(output.detach())
"""


@pytest.fixture(scope="module")
def browser():
    with browsers.chromium() as browser:
        yield browser


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """A host's root folder, with the site under a sub-path."""
    root = tmp_path_factory.mktemp("host")
    whyoom("site", root / "tools/whyoom")
    return root


@pytest.fixture(scope="session")
def address(site):
    with browsers.serve(site) as host:
        yield f"{host}/tools/whyoom/"


@pytest.fixture
def errors():
    """What the console has complained of. A test that expects any clears it."""
    return []


@pytest.fixture
def page(browser, errors):
    permissions = ["clipboard-read", "clipboard-write"]
    with browser.new_context(
        viewport={"width": 1280, "height": 900}, permissions=permissions
    ) as context:
        page = context.new_page()
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("dialog", lambda dialog: errors.append("a dialog opened") or dialog.dismiss())
        yield page
    assert errors == []


@pytest.fixture
def show(page, address):
    """Chooses traces on the hosted page, opens a view, and waits until the address says so."""

    def show(*traces, view=None):
        page.goto(address)
        page.get_by_label("Choose a file").set_input_files(traces)
        expect(page.locator("#timeline[data-drawn]")).to_be_visible()
        expect(page.get_by_label("Progress")).to_be_hidden()
        expect(page).to_have_url(re.compile("#file="))
        if view:
            page.locator("nav").get_by_role("button", name=view).click()
            expect(page).to_have_url(re.compile("view=" + view.lower().replace(" ", "")))
        return page.locator("#view")

    return show


@pytest.fixture
def sample(page, address):
    def sample(name, view="findings"):
        page.goto(f"{address}#sample={name}&view={view}")
        expect(page.locator("#timeline[data-drawn]")).to_be_visible()
        return page.locator("#view")

    return sample


@pytest.fixture(scope="session")
def job(tmp_path_factory):
    """The traces of three ranks on the CPU, of which rank 1 leaks."""
    folder = tmp_path_factory.mktemp("job")
    script = folder / "train.py"
    script.write_text(JOB)
    launched = {"WORLD_SIZE": "3", "MASTER_PORT": "1"}
    return [
        run(
            script, trace=folder / f"train.rank{rank}.whyoom", env=launched | {"RANK": str(rank)}
        ).trace
        for rank in range(3)
    ]
