"""A helper's jobs: finding a place again, reading a moment, and passing a trace on."""

import contextlib
import re
import shutil
import zipfile

import browsers
import pytest
from harness import PROGRAMS, TESTS, ask, run, whyoom
from playwright.sync_api import expect
from reading import LAPTOP, PHONE, go_to, middle


@pytest.mark.cuda
@pytest.mark.parametrize("screen", [LAPTOP, PHONE])
def test_a_verdict_or_an_error_appears_in_view(screen, page, address):
    page.set_viewport_size(screen)
    page.goto(address)
    page.locator("#pasted").fill("nothing of use")
    page.get_by_role("button", name="Read it").click()
    expect(page.get_by_role("alert")).to_be_in_viewport()
    page.locator(".samples button").last.click()
    expect(page.locator("#verdict h2")).to_be_in_viewport()
    page.get_by_label("Open").set_input_files({"name": "x", "mimeType": "", "buffer": b"hello"})
    expect(page.get_by_role("alert")).to_be_in_viewport()
    page.get_by_role("button", name="Close").click()
    expect(page.get_by_role("alert")).to_have_count(0)


@pytest.mark.cuda
def test_the_verdict_and_the_plan_say_what_happened_and_what_fits(page, sample):
    sample("finetune")
    tag = page.locator("#verdict .tag")
    expect(tag).to_contain_text(re.compile("ran out of memory · measured · virtual GPU"))
    expect(page.locator("#plan")).to_contain_text("whyoom rehearse")


@pytest.mark.cuda
def test_back_returns_to_the_previous_spot(page, sample):
    sample("gan")
    whole = page.locator("#timeline").get_attribute("data-drawn")
    page.get_by_label("Zoom in").click()
    expect(page).to_have_url(re.compile("from="))
    page.go_back()
    expect(page.locator("#timeline")).to_have_attribute("data-drawn", whole)


def test_a_file_chosen_again_after_a_reload_opens_at_the_same_spot(page, show, leaky):
    show(leaky, view="Leaks")
    page.get_by_label("Zoom in").click()
    expect(page).to_have_url(re.compile("from="))
    zoomed = "..".join(re.search(r"from=(\d+)&to=(\d+)", page.url).groups())
    page.reload()
    page.get_by_label("Choose a file").set_input_files(leaky)
    expect(page.locator("#timeline")).to_have_attribute("data-drawn", zoomed)
    expect(page.locator("nav [aria-current=true]")).to_have_text("Leaks")


@pytest.mark.cuda
def test_a_moment_lists_everything_and_its_search_outlasts_an_instant(page, sample):
    view = sample("unet3d", "moment")
    expect(view.locator("#total")).to_have_text(re.compile(r"rows: (.*) of \1\.$"))
    rows = view.locator("#blocks tbody tr")
    view.get_by_role("button", name="What").click()
    first = rows.first.inner_text()
    view.get_by_role("button", name="What").click()
    expect(rows.first).not_to_have_text(first, use_inner_text=True)
    rows.first.get_by_role("button").click()
    outermost = re.search(r"unet3d.py:\d+", view.locator("#stack > ul li").last.inner_text())[0]
    view.get_by_label("Search the live blocks").fill(outermost)
    expect(rows.first).to_be_visible()
    page.locator("#timeline").click(position=middle(page))
    expect(view.locator("#instant")).to_contain_text("At the chosen instant")
    expect(view.get_by_label("Search the live blocks")).to_have_value(outermost)


def test_dead_memory_is_drawn_and_listed(page, show, leaky):
    view = show(leaky, view="Moment")
    expect(page.locator(".legend").first).to_contain_text("dead, above the needed")
    expect(view.locator("#blocks tbody tr").first).to_contain_text("no: dead")
    expect(view.get_by_role("row", name="model.0.weight").first).to_contain_text("needed")


@pytest.mark.cuda
def test_a_leak_says_when_the_device_filled_and_what_its_graphs_retain(page, sample):
    expect(sample("tagger", "leaks")).to_contain_text(re.compile(r"The device filled .*step \d+"))
    go_to(page, "Autograd")
    expect(page.locator("#retained")).to_contain_text(re.compile(r"retains graphs of 3\.\d+ GiB"))


@pytest.mark.cuda
def test_hover_and_click_agree_and_the_result_is_in_view(page, sample):
    page.set_viewport_size(LAPTOP)
    sample("tagger")
    for share in (0.3, 0.55, 0.8):
        page.locator("#timeline").hover(position=middle(page, share))
        readout = page.locator(".readout").inner_text()
        step, phase, size = re.match(r"Step (\d+), (.*?): (.*?) allocated", readout).groups()
        page.locator("#timeline").click(position=middle(page, share))
        result = page.locator("#glimpse strong").first
        expect(result).to_have_text(re.compile(rf"{size}, (?=.*step {step}\b)(?=.*{phase})"))
        expect(result).to_be_in_viewport()
        page.get_by_role("button", name="Hide").click()
    expect(page.locator("body")).not_to_contain_text("thinned")


def test_a_zip_or_a_viewed_pair_opens_every_trace_by_name(page, show, leaky, hostile, tmp_path):
    files = [shutil.copy(leaky, tmp_path / "before.whyoom"), tmp_path / "after.whyoom"]
    shutil.copy(hostile, files[1])
    with zipfile.ZipFile(tmp_path / "both.zip", "w") as archive:
        for file in files:
            archive.write(file, file.name)
    whyoom("view", *files, "-o", tmp_path / "page.html", env={"DISPLAY": "", "BROWSER": ""})
    for load in (
        lambda: show(tmp_path / "both.zip"),
        lambda: page.goto((tmp_path / "page.html").as_uri()),
    ):
        load()
        for name in ("before.whyoom", "after.whyoom"):
            expect(page.locator("header").get_by_label("Trace")).to_contain_text(name)
            expect(page.locator("#job")).to_contain_text(name)


@pytest.mark.cuda
def test_levers_stay_put_and_save_what_the_command_says(show, trace):
    run(PROGRAMS / "levers.py", "cnn", trace=trace, cuda={})
    view = show(trace, view="What if")
    view.get_by_label("Batch size slider").fill("60")
    printed = whyoom("whatif", trace, "--batch-size", 60).stdout
    saves = re.search(r"[\d.]+ [KMG]iB", re.search(r"(?m)^.*mixed precision.*$", printed)[0])[0]
    expect(view.locator(".lever", has_text="mixed precision")).to_contain_text(saves)
    expect(view.get_by_text("Peak by batch size")).to_be_visible()
    order, before = view.locator(".lever label").all_inner_texts(), view.inner_text()
    view.locator(".lever input").nth(1).click()
    expect(view).not_to_have_text(before, use_inner_text=True)
    expect(view.locator(".lever > span").nth(1)).to_be_empty()
    assert view.locator(".lever label").all_inner_texts() == order


def test_on_a_phone_a_size_and_its_line_are_seen_together(browser, address, leaky):
    with browser.new_context(viewport=PHONE, has_touch=True, is_mobile=True) as context:
        page = context.new_page()
        page.goto(address)
        page.get_by_label("Choose a file").set_input_files(leaky)
        page.locator("#timeline[data-drawn]").tap()
        page.get_by_role("button", name="All live blocks").tap()
        row = page.locator("#blocks tbody tr").first
        row.locator("td").first.scroll_into_view_if_needed()
        expect(row.get_by_role("button")).to_be_in_viewport(ratio=0.99)
        page.locator(".flames > div").first.tap()
        expect(page.locator("#flame")).to_contain_text("iB")


@pytest.mark.parametrize("trouble", ["refuses", "hangs"])
def test_the_cached_page_stands_in_for_a_host_in_trouble(trouble, page, site):
    state = browsers.Trouble()
    with browsers.serve(site, state) as host, contextlib.closing(state):
        page.goto(f"{host}/tools/whyoom/")
        page.evaluate("navigator.serviceWorker.ready.then(() => true)")
        setattr(state, trouble, True)
        page.reload()
        expect(page.get_by_text("Record a trace")).to_be_visible()


def test_settings_outlast_other_views_and_a_link_keeps_them(page, show, leaky, address, tmp_path):
    view = show(leaky, view="Share")
    view.get_by_label("Replace my names").check()
    go_to(page, "What if")
    view.get_by_label("GPU", exact=True).select_option("T4")
    go_to(page, "Share")
    expect(view.get_by_label("Replace my names")).to_be_checked()
    expect(view.locator("#abilities")).to_contain_text("What if gives the same answers")
    assert "confidences" not in view.locator("#texts").input_value()
    (tmp_path / "post.md").write_text(view.locator("#post").input_value())
    assert ask("report", tmp_path / "post.md")["verdict"] == "problem"
    view.get_by_role("button", name="Copy link").click()
    expect(view.get_by_role("status")).to_have_text("Copied.")
    page.get_by_role("button", name="Theme").click()
    link = page.evaluate("navigator.clipboard.readText()")
    page.goto("about:blank")
    page.goto(link)
    expect(view.get_by_label("GPU", exact=True).locator(":checked")).to_have_text("T4")
    expect(page.locator("html")).to_have_attribute("data-theme", "dark")


def test_a_released_link_chooses_its_remedy_by_a_label_and_is_rewritten_with_the_id(page, address):
    capsule = (TESTS / "fixtures/v2/link.url").read_text().partition("#")[2].partition("&")[0]
    page.goto(f"{address}#{capsule}&view=whatif&with=fix%20graph-retained&with=plain%20SGD")
    for label in ("the fix of graph-retained", "the optimizer sgd"):
        expect(page.locator(".lever", has_text=label).get_by_role("checkbox")).to_be_checked()
    expect(page.locator("#projection h3")).to_contain_text("and fits in")
    expect(page).to_have_url(re.compile("with=fix%3Dgraph-retained&with=optimizer%3Dsgd$"))
