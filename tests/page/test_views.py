"""Each view, against the command's own figures."""

import re

import pytest
from axe_playwright_python.sync_playwright import Axe
from harness import PROGRAMS, ask, run, whyoom
from playwright.sync_api import expect

VIEWS = [
    "Findings",
    "Leaks",
    "Modules",
    "Moment",
    "Autograd",
    "Allocator",
    "What if",
    "Compare",
    "Share",
]


def each_view(page):
    for name in VIEWS:
        page.locator("nav").get_by_role("button", name=name).click()
        expect(page.locator("nav [aria-current=true]")).to_have_text(name)
        expect(page.locator("#view")).not_to_contain_text("Working…")
        yield name


def printed(*arguments):
    return " ".join(whyoom(*arguments).stdout.replace("`", "").split())


@pytest.mark.cuda
def test_the_pages_words_and_numbers_are_the_reports(page, show, story):
    view, report = show(story("unet3d")), printed("report", story("unet3d"))
    texts = page.locator(
        "#verdict > div > dl dd, #verdict > div > p, #view :is(p, dd, li)"
    ).all_inner_texts()
    assert len(texts) > 20 and [text for text in texts if text not in report] == []
    view.get_by_role("button", name="See what is alive then").first.click()
    rows = view.get_by_role("group", name="Breakdown").locator("tbody tr")
    expect(rows.first).to_be_visible()
    large = [row.split("\t")[:3] for row in rows.all_inner_texts() if "\t0%" not in row]
    assert len(large) > 3 and all(" ".join(cells) in report for cells in large)


def test_leaks_and_autograd(page, show, leaky):
    view = show(leaky, view="Leaks")
    expect(view.get_by_role("heading").first).to_have_text("train(): confidences[*]")
    expect(view).to_contain_text("confidences.append(confidence)")
    expect(view.get_by_role("row", name="softmax").first).to_contain_text("float32[256, 500]")
    page.get_by_role("button", name="Autograd").click()
    expect(view.get_by_role("row", name="ReluBackward0")).to_contain_text("1.00 MiB")
    page.get_by_role("button", name="Allocator").click()
    expect(view).to_contain_text("The CPU has no caching allocator")


def test_a_moment_can_be_searched_and_sorted(page, show, leaky):
    view = show(leaky, view="Moment")
    rows = view.locator("#blocks tbody tr")
    expect(rows.first).to_contain_text("leaked")
    expect(view.locator(".flames > div", has_text="leaked")).to_be_visible()
    view.get_by_role("button", name="What").click()
    expect(rows.first).to_contain_text("parameters")
    view.get_by_label("Search the live blocks").fill("model.0.weight exp_avg_sq")
    expect(rows).to_have_count(1)
    rows.get_by_role("button").click()
    expect(view.locator("#stack li").first).to_contain_text("optimizer.step()")
    expect(view.locator("#stack").get_by_text("adam.py").first).to_be_hidden()
    view.locator("summary").click()
    expect(view.locator("#stack").get_by_text("adam.py").first).to_be_visible()


@pytest.mark.cuda
def test_the_allocator_says_why_a_request_failed_and_devices_switch(page, show, story):
    view = show(story("segmentation"), view="Allocator")
    expect(view).to_contain_text(
        re.compile(r"A request for .* failed here. The largest free block had")
    )
    expect(view.get_by_role("group", name="Segments").locator(".placed").first).to_be_visible()
    page.get_by_label("Device").select_option("cpu")
    expect(view).to_contain_text("The CPU has no caching allocator")


@pytest.mark.cuda
def test_what_if_agrees_with_the_command(show, trace):
    run(PROGRAMS / "levers.py", "cnn", trace=trace, cuda={})
    view = show(trace, view="What if")

    def agrees(*options):
        lines = whyoom("whatif", trace, *options).stdout.splitlines()
        expect(view.locator("#projection h3")).to_have_text(lines[0])
        largest = next(line for line in lines if "Largest batch" in line).split()[-1]
        expect(view.locator("#projection dd", has_text=re.compile(f"^{largest}$"))).to_be_visible()

    agrees()
    view.get_by_label("Batch size slider").fill("60")
    agrees("--batch-size", 60)
    view.get_by_label("GPU", exact=True).select_option("A100-40GB")
    agrees("--batch-size", 60, "--gpu", "A100-40GB")
    view.get_by_label("mixed precision").click()
    view.get_by_label("or capacity").fill("20g")
    view.get_by_label("Batch size", exact=True).fill("70")
    view.get_by_label("Recorded at batch size").focus()
    agrees("--batch-size", 70, "--capacity", "20g", "--mixed-precision")
    view.get_by_label("Recorded at batch size").fill("1")
    view.get_by_label("Recorded at batch size").blur()
    expect(view).to_contain_text("The recorded batch size is 1.")


@pytest.mark.cuda
def test_two_steps_and_two_traces_compare(page, show, story):
    view = show(story("gan"), view="Compare")
    view.get_by_label("at step").fill("1")
    view.get_by_label("at step").blur()
    expect(view.get_by_role("row", name="saved activations")).to_contain_text("+")
    view.get_by_label("Add a trace").set_input_files(story("gan", "--fixed"))
    expect(view).to_contain_text("No memory problem found")
    row = " ".join(view.get_by_role("row", name="saved activations").inner_text().split())
    assert row in printed("diff", story("gan"), story("gan", "--fixed"))
    page.locator("header").get_by_label("Trace").select_option(index=1)
    expect(page.locator("#verdict")).to_contain_text("Healthy")


def test_the_page_shares_what_the_command_does(page, show, leaky, tmp_path):
    view = show(leaky, view="Share")

    def save(ending):
        with page.expect_download() as download:
            view.get_by_role("button", name=f"Save .{ending}").click()
        download.value.save_as(tmp_path / f"saved.{ending}")
        return tmp_path / f"saved.{ending}"

    def copy(name):
        view.get_by_role("button", name=name).click()
        expect(view.get_by_role("status")).to_have_text("Copied.")
        return page.evaluate("navigator.clipboard.readText()")

    link = copy("Copy link")
    assert save("png").read_bytes().startswith(b"\x89PNG")
    assert copy("Copy forum post") == view.locator("#post").input_value()
    for label, flag in [
        ("Leave out source lines", "--no-source"),
        ("Replace my names", "--anonymize"),
    ]:
        view.get_by_label(label).check()
        whyoom("share", leaky, "-o", tmp_path / "post.md", flag)
        assert ask("report", save("md")) == ask("report", tmp_path / "post.md")
    html = save("html")
    view.get_by_label("At most").fill("4k")
    assert save("whyoom").stat().st_size <= 4096
    for url, holder in [(html.as_uri(), r"name\d+\[\*\]"), (link, r"confidences\[\*\]")]:
        page.goto(url)
        expect(page.locator("#verdict")).to_contain_text(re.compile(holder))


def test_names_that_hold_html_are_shown_as_text(page, show, hostile):
    show(hostile)
    expect(page.locator("#verdict")).to_contain_text("<img src=x onerror=alert(1)>")
    page.get_by_label("Stack by").select_option("module")
    for _ in each_view(page):
        assert page.locator("img, main a, main script").count() == 0


@pytest.mark.cuda
@pytest.mark.parametrize(("theme", "width"), [("light", 1280), ("dark", 375)])
def test_every_view_is_accessible_and_fits_the_screen(theme, width, page, address, show, story):
    def check(name):
        found = Axe().run(page).response["violations"]
        serious = [
            (one["id"], one["nodes"][0]["html"])
            for one in found
            if one["impact"] in ("serious", "critical")
        ]
        assert serious == [], name
        assert page.evaluate("document.documentElement.scrollWidth") <= width, name

    page.emulate_media(color_scheme=theme)
    page.set_viewport_size({"width": width, "height": 800})
    page.goto(address)
    expect(page.get_by_text("Record a trace")).to_be_visible()
    check("welcome")
    show(story("vae"))
    for name in each_view(page):
        check(name)


def test_the_theme_button_repaints_the_timeline(page, show, leaky):
    show(leaky)
    corner = "canvas => new Promise(requestAnimationFrame).then(() => canvas.getContext('2d').getImageData(0, 0, 1, 1).data[0])"
    assert page.locator("#timeline").evaluate(corner) > 200
    page.get_by_role("button", name="Theme").click()
    assert page.locator("#timeline").evaluate(corner) < 50
