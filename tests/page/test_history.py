"""Back and Forward, and settings that belong to one trace."""

import re
import shutil

import browsers
import pytest
from harness import whyoom
from playwright.sync_api import expect
from reading import go_to, middle

ERROR = "CUDA out of memory. Tried to allocate 2.00 GiB"


def test_back_from_a_file_or_an_error_is_the_welcome_screen_and_forward_returns(page, show, leaky):
    show(leaky)
    page.go_back()
    expect(page.get_by_text("Record a trace")).to_be_visible()
    page.go_forward()
    expect(page.locator("#verdict")).to_contain_text("confidences[*]")
    page.get_by_role("button", name="Close").click()
    page.locator("#pasted").fill(ERROR)
    page.get_by_role("button", name="Read it").click()
    expect(page).to_have_url(re.compile("#file="))
    page.go_back()
    expect(page.locator("#explanation")).to_have_count(0)
    page.go_forward()
    expect(page.locator("#explanation")).to_contain_text("2.00 GiB")


def test_back_gives_the_pop_up_the_earlier_instants_figures(page, show, leaky):
    show(leaky)
    figures, seen = page.locator("#glimpse strong"), [""]
    for share in (0.3, 0.8):
        address = page.url
        page.locator("#timeline").click(position=middle(page, share) | {"y": 30})
        expect(figures).not_to_have_text(seen[-1])
        expect(page).not_to_have_url(address)
        seen.append(figures.inner_text())
    page.go_back()
    expect(figures).to_have_text(seen[1])


def test_back_from_a_second_file_is_the_first_at_its_own_spot(page, show, leaky, job):
    show(leaky)
    page.locator("#timeline").click(position=middle(page, 0.8))
    expect(page.locator("#instant")).to_contain_text("At the chosen instant")
    spot = page.locator("#instant").inner_text()
    page.get_by_label("Open").set_input_files(job[0])
    expect(page.locator("#verdict")).to_contain_text("No memory problem found")
    expect(page).not_to_have_url(re.compile("at="))
    page.go_back()
    expect(page.locator("#verdict")).to_contain_text("confidences[*]")
    expect(page.locator("#instant")).to_have_text(spot)
    page.reload()
    expect(page.locator("#notice")).to_contain_text("Open it again")
    page.get_by_label("Choose a file").set_input_files(job[0])
    expect(page.locator("nav [aria-current=true]")).to_have_text("Findings")


def test_an_address_that_asks_for_what_the_trace_lacks_gets_a_notice(page, show, leaky):
    view, opened = show(leaky), page.url
    for field, words in [
        ("at=99999999", "an instant past the end"),
        ("from=5&to=99999999", "a stretch past the end"),
        ("run=4", "a trace that is not open"),
        ("device=3", "a device that this trace does not have"),
    ]:
        page.goto(f"{opened}&view=moment&{field}")
        expect(page.locator("#notice")).to_contain_text(words)
        expect(view.locator("#instant")).to_contain_text("At the peak")
    page.goto(f"{opened}&view=moment&module=absent")
    expect(view).to_contain_text("This trace has no module absent")
    view.get_by_role("button", name="Show all").click()
    expect(view.locator("#blocks")).to_be_visible()


@pytest.mark.cuda
def test_each_setting_belongs_to_its_trace(page, show, story, leaky):
    view = show(story("finetune"), leaky, view="What if")
    traces, tokens = (
        page.locator("header").get_by_label("Trace"),
        view.get_by_label("Tokens", exact=True),
    )
    search, recorded = view.get_by_label("Search the live blocks"), view.get_by_label("Recorded at")
    for field, value in [(tokens, "128"), (recorded, "7")]:
        field.fill(value)
        field.blur()
    go_to(page, "Moment")
    search.fill("blocks.3")
    traces.select_option(label="leaky.whyoom")
    expect(search).to_have_value("")
    go_to(page, "What if")
    expect(view.locator("#projection h3")).to_contain_text("Batch size 256 needs")
    traces.select_option(label="finetune.whyoom")
    expect(tokens).to_have_value("128")
    expect(recorded).to_have_value("7")
    go_to(page, "Moment")
    expect(search).to_have_value("blocks.3")
    page.get_by_label("Open").set_input_files(leaky)
    expect(traces).to_have_count(0)
    go_to(page, "Moment")
    expect(search).to_have_value("")
    expect(page).to_have_url(re.compile("view=moment"))
    page.goto(page.url.replace("view=moment", "view=whatif&length=128"))
    expect(view.locator("#projection h3")).to_contain_text("Batch size 256 needs")


def test_a_signed_url_is_fetched_as_it_is(page, address, leaky, tmp_path):
    shutil.copy(leaky, tmp_path / "public.whyoom")
    with browsers.serve(tmp_path) as host:
        url = (
            f"{host}/public.whyoom?Expires=1&Credential=a%2Fb&Signature=c%2Bd+e%3D&view=raw&from=me"
        )
        with page.expect_request(url):
            page.goto(f"{address}#trace={url}&view=leaks")
        expect(page.locator("nav [aria-current=true]")).to_have_text("Leaks")
        go_to(page, "Moment")
        expect(page).to_have_url(re.compile("view=moment"))
        with page.expect_request(url):
            page.reload()
        expect(page.locator("#instant")).to_be_visible()


def test_an_added_trace_is_a_step_in_the_history(page, show, leaky, job):
    view, traces = show(leaky, view="Compare"), page.locator("header").get_by_label("Trace")
    alone = page.url
    view.get_by_label("Add a trace").set_input_files(job[0])
    expect(page).not_to_have_url(alone)
    page.go_back()
    expect(traces).to_have_count(0)
    page.go_forward()
    expect(traces.locator("option")).to_have_count(2)


def test_the_page_follows_back_before_any_other_task_can_run(page, show, leaky):
    show(leaky)
    shows_the_trace = page.evaluate("""() => new Promise(resolve => {
        const { port1, port2 } = new MessageChannel();
        port1.onmessage = () =>
            location.hash ? port2.postMessage(0) : resolve(!!document.querySelector("#verdict"));
        port2.postMessage(0);
        history.back();
    })""")
    assert not shows_the_trace


def test_a_load_that_is_overtaken_leaves_the_shown_trace_to_be_shared(page, show, leaky, job):
    view = show(leaky)
    # The paste comes just as the worker has been asked to analyse the new files.
    page.evaluate("""() => {
        const post = Worker.prototype.postMessage;
        Worker.prototype.postMessage = function (message, ...more) {
            post.call(this, message, ...more);
            if (message.length != 1) return;
            Worker.prototype.postMessage = post;
            const clipboardData = new DataTransfer();
            clipboardData.setData("text", "hello");
            setTimeout(() => dispatchEvent(new ClipboardEvent("paste", { clipboardData })));
        };
    }""")
    page.get_by_label("Open").set_input_files(job)
    expect(page.get_by_role("alert")).to_contain_text("no out-of-memory error")
    go_to(page, "Share")
    assert page.locator("#verdict dd").nth(1).inner_text() in view.locator("#post").input_value()


def test_forward_to_a_saved_page_that_was_closed_is_the_welcome_screen(page, job, tmp_path):
    whyoom("share", *job, "-o", tmp_path / "job.html")
    page.goto((tmp_path / "job.html").as_uri())
    page.get_by_role("button", name="Close").click()
    expect(page).to_have_url(re.compile("#file=none"))
    page.go_back()
    expect(page.locator("#which")).to_contain_text("this is rank 1")
    page.go_forward()
    expect(page.get_by_text("Record a trace")).to_be_visible()
