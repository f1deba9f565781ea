"""Zooming, panning and pointing."""

import re

import pytest
from harness import run
from playwright.sync_api import expect


def in_view(page):
    return tuple(map(int, page.locator("#timeline").get_attribute("data-drawn").split("..")))


def after(page, action):
    before = page.locator("#timeline").get_attribute("data-drawn")
    action()
    expect(page.locator("#timeline")).not_to_have_attribute("data-drawn", before)
    return in_view(page)


def point(page, canvas, share):
    page.locator(canvas).scroll_into_view_if_needed()
    box = page.locator(canvas).bounding_box()
    return box["x"] + share * box["width"], box["y"] + box["height"] / 2


def test_buttons_and_keys_zoom_and_pan(page, show, leaky):
    show(leaky)
    whole = in_view(page)
    start, end = after(page, page.get_by_label("Zoom in").click)
    assert end - start == pytest.approx(whole[1] / 2, abs=1)
    assert after(page, page.get_by_label("Zoom out").click)[1] >= whole[1] - 1
    timeline = page.locator("#timeline")
    start, end = after(page, lambda: timeline.press("+"))
    left = after(page, lambda: timeline.press("ArrowLeft"))
    assert left[0] < start and left[1] - left[0] == end - start
    assert after(page, lambda: timeline.press("ArrowRight"))[0] > left[0]
    assert after(page, page.get_by_role("button", name="Whole run").click) == whole


def test_the_wheel_zooms_and_dragging_or_the_strip_pans(page, show, leaky):
    show(leaky)
    whole = in_view(page)
    page.mouse.move(*point(page, "#timeline", 0.5))
    expect(page.locator(".readout")).to_contain_text(re.compile(r"Step \d+, .* allocated"))
    page.keyboard.down("Control")
    start, end = after(page, lambda: page.mouse.wheel(0, -200))
    page.keyboard.up("Control")
    assert 0 < start < end < whole[1]
    page.mouse.down()
    assert after(page, lambda: page.mouse.move(*point(page, "#timeline", 0.4)))[0] > start
    page.mouse.up()
    assert after(page, lambda: page.mouse.click(*point(page, "#overview", 0.1)))[0] == 0


def test_a_click_chooses_an_instant_and_the_address_keeps_the_spot(page, site, address, leaky):
    (site / "spot.whyoom").write_bytes(leaky.read_bytes())
    page.goto(f"{address}#trace=/spot.whyoom")
    expect(page.locator("#timeline[data-drawn]")).to_be_visible()
    zoomed = after(page, page.get_by_label("Zoom in").click)
    page.get_by_label("Stack by").select_option("module")
    page.get_by_label("Axis").select_option("time")
    page.mouse.click(*point(page, "#timeline", 0.5))
    expect(page.locator("#instant")).to_contain_text("At the chosen instant")
    expect(page).to_have_url(re.compile(r"view=moment&from=\d+&to=\d+&at=\d+&by=module&axis=time"))
    heading = page.locator("#instant").inner_text()
    page.reload()
    expect(page.locator("#instant")).to_have_text(heading)
    expect(page.locator(".legend").first).to_contain_text("model.2")
    assert in_view(page) == zoomed
    page.get_by_role("button", name="Back to the peak").click()
    expect(page.locator("#instant")).to_contain_text("At the peak")


def test_zooming_ends_at_single_allocations_with_their_stacks(page, show, leaky):
    show(leaky)
    for _ in range(5):
        after(page, page.get_by_label("Zoom in").click)
    row = page.locator("#allocations tr", has_text="model.0 linear").first
    expect(row).to_contain_text(re.compile(r"1.00 MiB.*float32\[256, 1024\].*\d+ events"))
    row.get_by_role("button").click()
    expect(page.locator("#stack li").first).to_contain_text("logits = model(features)")


def test_a_long_run_gets_a_first_look_and_then_shows_a_spike_of_one_event(
    page, address, write, trace
):
    script = write("""
        ones, kept = [torch.ones(256) for _ in range(1000)], []
        for step in range(4500):
            torch._foreach_neg(ones)
            kept.append(torch.empty(1 << 10))
            torch.empty(1 << 26 if step == 3000 else 1)
    """)
    run(script, trace=trace)
    page.goto(address)
    looked = page.evaluate_handle("""() => ({ at: new Promise(done => new MutationObserver(() =>
        done(document.querySelector("#first-look:has(canvas[data-drawn])")?.innerText)
    ).observe(document.body, { subtree: true, attributeFilter: ["data-drawn"] })) })""")
    page.get_by_label("Choose a file").set_input_files(trace)
    first_look = looked.evaluate("looked => looked.at")
    assert "kept[*]" in first_look and "may change it" in first_look
    expect(page.locator("#timeline[data-drawn]:not([data-rough])")).to_be_visible()
    expect(page.locator("#first-look")).to_have_count(0)
    # The columns of pixels that are coloured just under the top, where only the spike reaches.
    coloured = """canvas => {
        const row = canvas.getContext("2d").getImageData(0, 60, canvas.width, 1).data;
        const isColour = x => Math.abs(row[4 * x] - row[4 * x + 2]) > 20;
        return [...Array(canvas.width).keys()].filter(isColour).map(x => (x - 62) / (canvas.width - 70));
    }"""
    columns = page.locator("#timeline").evaluate(coloured)
    assert columns and columns == pytest.approx([2 / 3] * len(columns), abs=0.01)
