"""The front door, the one thing to do, and figures that agree with the verdict."""

import re
import shlex

import pytest
from harness import ask, run, unwrapped, whyoom
from playwright.sync_api import expect
from reading import LAPTOP, amount, go_to
from trace_file import FACTS_DEFLATE, chunk, deflate, section

ERROR = (
    "CUDA out of memory. Tried to allocate 2.00 GiB (GPU 0; 16.00 GiB total capacity; 8.00 GiB "
    "already allocated; 1.00 GiB free; 14.00 GiB reserved in total by PyTorch)"
)
NO_CLIPBOARD = "Object.defineProperty(navigator, 'clipboard', { value: undefined })"


def read(page, address, text):
    page.goto(address)
    page.locator("#pasted").fill(text)
    page.get_by_role("button", name="Read it").click()


def test_a_pasted_error_gets_the_commands_explanation_a_picture_and_what_to_run(page, address):
    traceback = 'Traceback (most recent call last):\n  File "{}", line 9, in <module>\n    f()\n'
    error = f"{traceback.format('/data/paint.py')}torch.OutOfMemoryError: {ERROR}"
    read(page, address, error)
    told, start = ask("explain", error), page.locator("#start")
    for words in (told["summary"], told["next"], *told["remedies"], *told["notes"]):
        expect(page.locator("#explanation")).to_contain_text(words.replace("`", ""))
    expect(page.get_by_role("row", name="cached")).to_contain_text("6.00 GiB")
    card, request = (page.locator(f"#card {part}").bounding_box() for part in (".bar", ".request"))
    assert request["width"] / card["width"] == pytest.approx(2 / 16, rel=0.02)
    assert (request["x"] - card["x"]) / card["width"] == pytest.approx(15 / 16, rel=0.02)
    expect(start).to_contain_text("whyoom run paint.py")
    start.get_by_role("button", name="A notebook").click()
    expect(start).to_contain_text("%%whyoom")
    read(page, address, traceback.format(r"C:\art\paint.py") + f"torch.OutOfMemoryError: {ERROR}")
    expect(start).to_contain_text("python -m whyoom run paint.py")


def test_text_that_is_no_error_gets_an_answer_about_text(page, address):
    for text, words in [
        ("my training is slow", "no out-of-memory error in this text"),
        ('{"batch_size": 4}', "no out-of-memory error in this text"),
        (" ", "Paste the error first"),
    ]:
        read(page, address, text)
        expect(page.get_by_role("alert")).to_contain_text(words)
        expect(page.get_by_role("alert")).not_to_contain_text("file")
        expect(page.locator("#pasted")).to_have_value(text)
        page.goto("about:blank")


@pytest.mark.cuda
def test_the_verdict_has_one_command_in_view_and_copies_it(page, show, sample, story):
    page.set_viewport_size(LAPTOP)
    for open_it, command in [
        (lambda: sample("finetune"), "whyoom solve --gpu T4 finetune.py"),
        (lambda: show(story("finetune")), "whyoom solve finetune.whyoom"),
    ]:
        open_it()
        button = page.get_by_role("button", name="Copy the command")
        expect(button).to_be_in_viewport()
        button.click()
        expect(page.locator("#to-do").get_by_role("button")).to_have_text("Copied")
        assert page.evaluate("navigator.clipboard.readText()") == command


def test_the_verdicts_command_makes_the_edit_that_it_shows(page, show, write, trace):
    script = write("""
        model, total = torch.nn.Sequential(torch.nn.Linear(64, 1024), torch.nn.Tanh()), 0
        with_no_backward = torch.randn(512, 64)
        for _ in range(20):
            total += model(with_no_backward).sum()
        print(total.item())
    """)
    whyoom("run", "-o", trace, script)
    show(trace)
    edit = page.locator("#to-do ins").first.inner_text().removeprefix("+").strip()
    command = page.locator("#to-do pre").last.inner_text()
    whyoom(*shlex.split(command)[1:], cwd=trace.parent)
    assert edit in script.read_text()


def test_with_no_clipboard_the_link_or_a_command_is_selected(page, show, leaky, address):
    page.add_init_script(NO_CLIPBOARD)
    view = show(leaky, view="Moment")
    view.get_by_label("Search the live blocks").fill("private")
    go_to(page, "Share")
    view.get_by_role("button", name="Copy link").click()
    expect(view.locator("#uncopied")).to_be_focused()
    link = view.locator("#uncopied").evaluate(
        "it => it.value.slice(it.selectionStart, it.selectionEnd)"
    )
    assert link.startswith(f"{address}#whyoom1.") and link.endswith(".end&view=moment")
    page.get_by_role("button", name="Close").click()
    page.locator("#start").get_by_role("button", name="Copy").first.click()
    expect(page.locator("#start")).to_contain_text("Selected")
    assert page.evaluate("String(getSelection())").strip() == "pip install whyoom-*.whl"


@pytest.mark.cuda
def test_another_device_keeps_the_runs_ending(page, sample):
    sample("segmentation")
    page.get_by_label("Device").select_option("cpu")
    expect(page.locator("#verdict aside")).to_contain_text("cpu")
    expect(page.locator("#verdict .tag")).to_contain_text("ran out of memory")


@pytest.mark.cuda
def test_under_a_memory_fraction_each_view_gives_the_verdicts_limit_and_phase(
    page, show, write, trace
):
    script = write("""
        torch.cuda.set_per_process_memory_fraction(0.25)
        weight = torch.ones(300 << 20, device="cuda", requires_grad=True)
        torch.autograd.backward(weight.sum(), torch.ones((), device="cuda"))
    """)
    view = show(run(script, trace=trace, cuda={"mb": 8192}).trace, view="Allocator")
    limit = "set_per_process_memory_fraction allows 2.00 GiB"
    for part in (page.locator("#verdict"), view):
        expect(part).to_contain_text(limit)
    expect(view).not_to_contain_text("the driver had")
    happened = ask("report", trace)["happened"]
    for name in ("Allocator", "Moment"):
        go_to(page, name)
        expect(view.locator("#instant")).to_contain_text("At the OOM")
        assert view.locator("#instant").inner_text().split(", ")[1] in happened


@pytest.mark.cuda
def test_see_what_is_alive_marks_the_findings_rows_in_view(page, sample):
    page.set_viewport_size(LAPTOP)
    view = sample("tagger")
    view.get_by_role("button", name="See what is alive then").first.click()
    marked = view.locator("tr[aria-current=true]")
    expect(marked.first).to_be_in_viewport(ratio=0.99)
    assert all("total_entropy" in text for text in marked.all_inner_texts())


@pytest.mark.cuda
def test_autograd_starts_from_the_step_that_saved_most(page, sample):
    view = sample("segmentation", "moment")
    saved = view.get_by_role("group", name="Breakdown").get_by_role("row", name="saved activations")
    saved = saved.locator("td").nth(1).inner_text()
    go_to(page, "Autograd")
    expect(view.locator("#graph h3").first).to_have_text(f"The most that was saved: {saved}")
    expect(view).not_to_contain_text("largest graph")
    rows = view.get_by_role("group", name="Module").locator("td:last-child").all_inner_texts()
    assert sum(map(amount, rows)) == pytest.approx(amount(saved), rel=0.01)
    chart = view.locator("figure", has_text="Saved bytes")
    chart.locator(".plot").press("End")
    expect(chart.locator(".reading")).to_contain_text(saved)


@pytest.mark.cuda
def test_what_if_plans_for_the_chosen_gpu_and_maps_what_fits(page, show, story):
    trace = story("finetune", "--fixed")
    view = show(trace, view="What if")
    expect(view.locator("#projection .tag")).to_have_text("Rehearsed")
    view.get_by_label("GPU", exact=True).select_option("RTX-2060")
    expect(view.locator("#projection .tag")).to_have_text("Estimate")
    expect(view.locator("#plan")).to_contain_text("whyoom rehearse --gpu RTX-2060 finetune.py")
    expect(view.locator("[aria-busy=true]")).to_have_count(0)
    printed = unwrapped(whyoom("whatif", trace, "--gpu", "RTX-2060").stdout.replace("`", ""))
    assert all(one in printed for one in view.locator("#plan :is(h3, p, li)").all_inner_texts())
    for verdict in ("yes", "no"):
        cell = view.locator(f"#map button.{verdict}").last
        batch, tokens = re.findall(r"[\d,]+(?=,|\stokens)", cell.get_attribute("aria-label"))[:2]
        sizes = "--batch-size", batch.strip(","), "--seq-len", tokens.replace(",", "")
        answer = whyoom("whatif", trace, "--gpu", "RTX-2060", *sizes).stdout.splitlines()[0]
        assert cell.inner_text() in answer and ("and fits" in answer) == (verdict == "yes")
        cell.click()
        expect(view.locator("#projection h3")).to_have_text(answer)
    view.get_by_role("button", name="Fill in this plan").click()
    expect(view.locator("#projection h3")).to_contain_text("and fits in 5.60 GiB")


@pytest.mark.cuda
def test_answers_for_the_last_gpu_fade_until_the_new_ones_come(page, sample):
    view = sample("finetune", "whatif")
    expect(view.locator("#map")).to_be_visible()
    page.evaluate("""() => {
        const post = Worker.prototype.postMessage, held = [];
        Worker.prototype.postMessage = function (...all) { held.push(() => post.apply(this, all)) };
        window.release = () => { Worker.prototype.postMessage = post; held.forEach(it => it()) };
    }""")
    view.get_by_label("GPU", exact=True).select_option("RTX-2060")
    for part in ("#projection", "div:has(> #plan)", "div:has(> #map)", "#levers"):
        expect(view.locator(part)).to_have_css("opacity", "0.3")
    page.evaluate("release()")
    expect(view.locator("[aria-busy=true]")).to_have_count(0)
    expect(view.locator("#projection h3")).to_contain_text("5.60 GiB")


@pytest.mark.cuda
def test_a_chart_has_axes_and_reads_out_by_pointer_and_key(sample):
    chart = sample("gan", "whatif").locator("figure", has_text="Peak by batch size")
    expect(chart.locator(".mark").first).to_have_text("0 B")
    last = chart.locator(".tick").last
    last.scroll_into_view_if_needed()
    plot, tick = chart.locator(".plot").bounding_box(), last.bounding_box()
    chart.locator(".plot").hover(
        position={"x": tick["x"] + tick["width"] / 2 - plot["x"] - 1, "y": 50}
    )
    reading = chart.locator(".reading")
    batch = re.match(r"Batch size ([\d,]+): peak", reading.inner_text())[1]
    assert int(batch.replace(",", "")) == pytest.approx(
        int(last.inner_text().replace(",", "")), rel=0.1
    )
    chart.locator(".plot").press("Home")
    expect(reading).to_contain_text("Batch size 1: peak")


def test_a_bare_capacity_is_gib_or_gets_a_question(show, leaky):
    view = show(leaky, view="What if")
    for typed, words in [("16", "fits in 16.0 GiB"), ("16000", "Do you mean 16000MiB?")]:
        view.get_by_label("or capacity").fill(typed)
        view.get_by_label("or capacity").blur()
        expect(view).to_contain_text(words)


def attempt(remedy, outcome, is_this_run):
    """A fact as `whyoom solve` writes it, with a peak of 100 bytes."""
    remedies = bytes([1, len(remedy)]) + remedy.encode() if remedy else bytes([0])
    return section(bytes([48]) + remedies + bytes([0, 0, outcome, 1, 100, is_this_run]))


def test_a_solved_trace_gives_its_command_and_what_if_lists_what_was_tried(page, show, job, trace):
    too_large, fits = 3, 1
    tried = attempt("", too_large, False) + attempt("checkpoint", fits, True)
    trace.write_bytes(job[0].read_bytes() + chunk(FACTS_DEFLATE, deflate(tried)))
    view = show(trace, view="What if")
    expect(page.locator("#to-do pre")).to_have_text("whyoom run --with checkpoint YOUR-COMMAND")
    rows = view.locator("#attempts tbody tr")
    expect(rows).to_have_text(
        [re.compile("does not fit.*as it is"), re.compile("fits.*checkpoint")]
    )
    expect(view.locator("#projection .tag")).to_have_text("Measured")


@pytest.mark.cuda
def test_the_one_thing_to_do_is_the_terminals(page, show, story):
    show(story("diffusion"))
    printed = unwrapped(whyoom("report", story("diffusion")).stdout.replace("`", ""))
    first = page.locator("#to-do span").first.inner_text().split(". ")[0]
    assert f"What to do {first}" in printed
    expect(page.locator("#to-do pre")).to_have_text("whyoom solve diffusion.whyoom")


def test_the_picture_marks_where_a_programs_own_limit_is(page, address):
    read(
        page,
        address,
        ERROR.replace("1.00 GiB free; 14.00", "7.00 GiB free; 9.00 GiB allowed; 8.50"),
    )
    expect(page.locator("#card")).to_contain_text("limits itself to 9.00 GiB")
    limit, request = (
        page.locator(f"#card {part}").bounding_box() for part in (".limit", ".request")
    )
    assert request["x"] < limit["x"] + limit["width"] < request["x"] + request["width"]
