"""Every way in which a trace gets into the page."""

import base64
import re
import shutil

import browsers
import pytest
import stories
from harness import whyoom
from playwright.sync_api import expect

LEAK = "confidences.append(confidence)"


def shows_the_leak(page):
    expect(page.locator("#verdict")).to_contain_text(LEAK)
    expect(page.locator("#timeline[data-drawn]")).to_be_visible()


def test_a_viewed_trace_opens_from_a_file_and_can_make_no_request(
    page, leaky, address, errors, tmp_path
):
    whyoom("view", leaky, "-o", tmp_path / "page.html", env={"DISPLAY": "", "BROWSER": ""})
    requests = []
    page.on("request", lambda request: requests.append(request.url.split(":")[0]))
    page.goto((tmp_path / "page.html").as_uri())
    shows_the_leak(page)
    assert (set(requests) - {"blob"}, errors) == ({"file"}, [])
    assert (
        page.evaluate(
            "url => fetch(url, {mode: 'no-cors'}).then(() => 'sent', () => 'refused')", address
        )
        == "refused"
    )
    errors.clear()


def test_a_dropped_trace_opens_and_can_be_closed(page, address, leaky):
    page.goto(address)
    drop = """text => {
        const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File([Uint8Array.from(atob(text), c => c.charCodeAt(0))], "x"));
        document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
    }"""
    expect(page.get_by_text("Record a trace")).to_be_visible()
    page.evaluate(drop, base64.b64encode(leaky.read_bytes()).decode())
    shows_the_leak(page)
    page.get_by_role("button", name="Close").click()
    expect(page.get_by_text("Record a trace")).to_be_visible()


def test_a_bad_file_is_explained_and_the_open_trace_stays(page, show, leaky):
    show(leaky)
    page.get_by_label("Open").set_input_files(
        {"name": "notes.txt", "mimeType": "text/plain", "buffer": b"hello"}
    )
    expect(page.get_by_role("alert")).to_contain_text("notes.txt: this is not a whyoom trace")
    shows_the_leak(page)


def test_a_pasted_post_gives_its_findings_and_a_timeline(page, address, leaky, tmp_path):
    whyoom("share", leaky, "-o", tmp_path / "post.md")
    page.goto(address)
    page.evaluate("text => navigator.clipboard.writeText(text)", (tmp_path / "post.md").read_text())
    page.get_by_text("Why is that memory still there?").click()
    page.keyboard.press("Control+V")
    shows_the_leak(page)


@pytest.mark.cuda
def test_each_story_is_a_sample(page, address):
    page.goto(address)
    kinds = {
        "diffusion": "idle-model",
        "finetune": "does-not-fit",
        "segmentation": "spike",
        "unet3d": "does-not-fit",
        "tagger": "graph-retained",
        "vae": "graph-retained",
        "gan": "carry-over",
    }
    assert kinds.keys() == stories.SETTINGS.keys()
    cards = whyoom("gpus").stdout
    for index, (name, kind) in enumerate(kinds.items()):
        page.locator(".samples button").nth(index).click()
        expect(page.locator("#verdict .tag")).to_contain_text(kind)
        expect(page).to_have_url(re.compile(f"#sample={name}"))
        glance = page.locator("#verdict aside").inner_text()
        capacity, model = re.search(r"Capacity\s+(.*)\s+Device\s+(.*)", glance).groups()
        assert capacity in re.search(rf"(?m)^.*{stories.SETTINGS[name]['gpu']} .*$", cards)[0]
        assert stories.SETTINGS[name]["gpu"].replace("-", " ") in model
        page.get_by_role("button", name="Close").click()


def test_a_hosted_trace_loads_or_says_why_not(page, address, leaky, errors, tmp_path):
    for name in ("public.whyoom", "private.whyoom"):
        shutil.copy(leaky, tmp_path / name)
    with browsers.serve(tmp_path) as other:
        for name, words in [("private.whyoom", "CORS"), ("public-absent.whyoom", "answered 404")]:
            page.goto(f"{address}#trace={other}/{name}")
            expect(page.get_by_role("alert")).to_contain_text(words)
        errors.clear()
        page.goto(f"{address}#trace={other}/public.whyoom")
        shows_the_leak(page)


def test_loading_shows_progress_and_can_be_cancelled(page, address, leaky):
    page.route("**/slow.whyoom", lambda route: None)
    page.goto(f"{address}#trace=slow.whyoom")
    expect(page.get_by_label("Progress")).to_be_visible()
    page.get_by_role("button", name="Cancel").click()
    expect(page.get_by_label("Progress")).to_be_hidden()
    page.get_by_label("Choose a file").set_input_files(leaky)
    shows_the_leak(page)


def test_after_one_visit_the_site_works_offline(page, site, leaky):
    with browsers.serve(site) as host:
        requests = []
        page.context.on("request", lambda request: requests.append(request.url))
        page.goto(f"{host}/tools/whyoom/")
        page.evaluate("navigator.serviceWorker.ready.then(() => true)")
    assert all(url.removeprefix("blob:").startswith(f"{host}/") for url in requests)
    page.reload()
    page.get_by_label("Choose a file").set_input_files(leaky)
    shows_the_leak(page)


def test_a_notebook_cell_shows_the_report_and_the_page(page, tmp_path):
    import nbclient
    import nbformat

    leak = "%%whyoom\nkept = []\nfor _ in range(20):\n    kept.append(torch.ones(1 << 18))"
    cells = [
        nbformat.v4.new_code_cell(source) for source in ("import torch, whyoom", leak, "len(kept)")
    ]
    notebook = nbformat.v4.new_notebook(cells=cells)
    nbclient.execute(notebook, cwd=tmp_path)
    report, inline = notebook.cells[1].outputs
    assert "`kept.append(torch.ones(1 << 18))`" in report.text
    assert notebook.cells[2].outputs[0].data["text/plain"] == "20"
    (tmp_path / "notebook.html").write_text(inline.data["text/html"])
    page.goto((tmp_path / "notebook.html").as_uri())
    expect(page.frame_locator("iframe").locator("#verdict")).to_contain_text("kept[*]")
    expect(page.frame_locator("iframe").locator("#timeline[data-drawn]")).to_be_visible()
