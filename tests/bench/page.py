"""The page in headless Chromium: opening, zooming and the slider."""

import re
import time
from pathlib import Path
from statistics import median

import browsers
from harness import run, whyoom

from bench import FOLDER, HERE, long_run, row

# Milliseconds of the page's own work for each of 60 frames, and between them.
ZOOM_AND_PAN = """async canvas => {
    const box = canvas.getBoundingClientRect(), work = [], gaps = [];
    let last = await new Promise(requestAnimationFrame);
    for (let frame = 0; frame < 120; frame++) {
        const start = performance.now();
        canvas.dispatchEvent(frame < 80
            ? new WheelEvent("wheel", { deltaY: -15, ctrlKey: true, clientX: box.x + box.width / 2 })
            : new KeyboardEvent("keydown", { key: "ArrowLeft" }));
        await new Promise(done => new MutationObserver(done).observe(canvas, { attributeFilter: ["data-drawn"] }));
        work.push(performance.now() - start);
        const now = await new Promise(requestAnimationFrame);
        gaps.push(now - last);
        last = now;
    }
    return [work, gaps];
}"""
SLIDE = """async slider => {
    const times = [], answer = document.getElementById("projection");
    for (let size = 33; size < 54; size++) {
        const start = performance.now();
        slider.value = size;
        slider.dispatchEvent(new Event("input", { bubbles: true }));
        await new Promise(done => new MutationObserver(done).observe(answer, { subtree: true, childList: true, characterData: true }));
        times.push(performance.now() - start);
    }
    return times;
}"""


def megabytes(browser):
    """The most that the largest tab has had resident, its worker and the browser's code included."""
    processes = browser.new_browser_cdp_session().send("SystemInfo.getProcessInfo")["processInfo"]
    statuses = [
        Path(f"/proc/{one['id']}/status").read_text()
        for one in processes
        if one["type"] == "renderer"
    ]
    return max(int(re.search(r"VmHWM:\s*(\d+)", status)[1]) for status in statuses) * 1024 // 10**6


def blank(browser):
    page = browser.new_page()
    page.set_default_timeout(120_000)
    page.goto((FOLDER / "site/index.html").as_uri())
    page.get_by_text("Record a trace").wait_for()
    return page


def drawings(page, trace):
    """Seconds until anything is drawn, until the whole trace's verdict is, and until all is exact."""
    drawn = page.evaluate_handle("""() => ({ after: new Promise(done => {
        let start, first, whole;
        addEventListener("change", () => start = performance.now(), true);
        new MutationObserver(([{ target }]) => {
            const now = (performance.now() - start) / 1000;
            first ??= now;
            if (target.id != "timeline") return;
            whole ??= now;
            if (!target.hasAttribute("data-rough")) done([first, whole, now]);
        }).observe(document.body, { subtree: true, attributeFilter: ["data-drawn", "data-outlined"] });
    }) })""")
    page.get_by_label("Choose a file").set_input_files(trace)
    return [float(seconds) for seconds in drawn.evaluate("drawn => drawn.after")]


def opening():
    whyoom("share", long_run(1), "-o", FOLDER / "shared.html")
    row("hosted page, bytes", (FOLDER / "site/index.html").stat().st_size)
    row("shared page of a million events, bytes", (FOLDER / "shared.html").stat().st_size)
    row(
        "million events",
        "start, s",
        "first drawing, s",
        "whole verdict, s",
        "exact timeline, s",
        "tab, MB",
        "empty tab, MB",
        "work per frame, ms",
        "frame, ms",
        "95th percentile",
        "findings",
    )
    for trace, millions in [(long_run(millions), millions) for millions in (1, 10, 100)]:
        with browsers.chromium() as browser:
            page = blank(browser)
            started = page.evaluate("performance.now()") / 1000
            empty, seconds = megabytes(browser), drawings(page, trace)
            opened = megabytes(browser)
            work, gaps = page.locator("#timeline").evaluate(ZOOM_AND_PAN)
            kinds = [
                tag.split(" · ")[1] for tag in page.locator(".finding .tag").all_text_contents()
            ]
            row(
                millions,
                started,
                *seconds,
                opened,
                empty,
                float(median(work)),
                float(median(gaps)),
                float(sorted(gaps)[113]),
                ", ".join(kinds),
            )


def slider():
    start = time.perf_counter()
    run(HERE / "deep_step.py", cuda={})
    rerun = time.perf_counter() - start
    trace = run(HERE / "deep_step.py", trace=FOLDER / "deep.whyoom", cuda={}).trace
    with browsers.chromium() as browser:
        page = blank(browser)
        drawings(page, trace)
        page.get_by_role("button", name="What if").click()
        page.locator("button.fit").first.wait_for()  # The map is the last answer to arrive.
        times = page.get_by_label("Batch size slider").evaluate(SLIDE)
    row(
        "slider, 10,000 allocations a step, ms",
        float(median(times)),
        "a rerun on the virtual GPU, ms",
        round(1000 * rerun),
    )


def main():
    whyoom("site", FOLDER / "site")
    opening()
    slider()
