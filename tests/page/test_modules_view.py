"""Memory by module, for a Llama, against torch's own count."""

import json
import re

import pytest
from harness import PROGRAMS, ask, device, run, whyoom
from playwright.sync_api import expect
from reading import LAPTOP, PHONE, amount, go_to, middle

pytestmark = pytest.mark.cuda
COLUMNS = ["size", "share", "parameters", "gradients", "optimizer_state", "activations", "other"]
ATTENTION = "model.model.layers.*.self_attn"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    trace = tmp_path_factory.mktemp("llama") / "llama.whyoom"
    return run(PROGRAMS / "llama.py", trace=trace, cuda={}, env={"USE_HUB_KERNELS": "0"})


def counted_by_torch(llama):
    return json.loads(re.search(r"(?m)^{.*}$", llama.output)[0])


def row(page, label):
    return page.locator("#modules tr", has=page.get_by_role("button", name=label, exact=True))


def figures(row):
    cells = row.locator("td").all_text_contents()[1:]
    return {name: amount(cell) for name, cell in zip(COLUMNS, cells, strict=True)}


def test_each_module_has_what_torch_counts_halfway_through_backward(page, show, llama):
    show(llama.trace, view="Modules")
    expect(row(page, "layers × 6")).to_be_visible()
    while (closed := page.locator("#modules [aria-expanded=false]")).count():
        closed.first.click()
    counted = counted_by_torch(llama)
    assert (
        0
        < counted[f"{ATTENTION}.q_proj"]["gradients"]
        < counted[f"{ATTENTION}.o_proj"]["gradients"]
    )
    for name in ("self_attn", "q_proj", "k_proj", "v_proj", "o_proj", "mlp", "up_proj", "lm_head"):
        shown = figures(row(page, name))
        (expected,) = (one for path, one in counted.items() if path.endswith(f".{name}"))
        assert {kind: shown[kind] for kind in expected} == pytest.approx(expected, rel=0.03), name
    total = figures(page.locator("#modules .total"))
    top = [figures(row(page, name).first) for name in ("model", "in no module")]
    for kind in total.keys() - {"share"}:
        assert sum(one[kind] for one in top) == pytest.approx(total[kind], rel=0.01), kind
    assert total["size"] == amount(page.locator("#instant").inner_text())
    expect(page.locator("#modules")).not_to_contain_text("_kernel_funcs")


def test_the_report_has_the_top_rows_and_a_post_keeps_them(page, show, llama, tmp_path):
    listed = device(ask("report", llama.trace), "cuda:0")["modules"]
    (head,) = (one for one in listed if one["path"] == "model.lm_head")
    assert head["breakdown"]["gradients"] == pytest.approx(
        counted_by_torch(llama)["model.lm_head"]["gradients"], rel=0.03
    )
    table = re.search(r"(?s)  Module .*?\n\n", whyoom("report", llama.trace).stdout)[0]
    assert "× 6" in table and "other modules" in table
    whyoom("share", llama.trace, "-o", tmp_path / "thin.whyoom", "--max-size", "8k")
    expect(show(tmp_path / "thin.whyoom", view="Modules")).to_contain_text("model.lm_head")


def test_the_view_follows_the_instant_and_drives_the_timeline_and_moment(page, show, llama):
    view, legend = show(llama.trace, view="Modules"), page.locator(".legend").first
    page.get_by_label("Stack by").select_option("module")
    expect(legend).to_contain_text("model.model.layers.*")
    at_the_oom = figures(row(page, "layers × 6"))
    page.locator("#timeline").click(position=middle(page, 0.3))
    expect(view.locator("#instant")).to_contain_text("At the chosen instant")
    assert figures(row(page, "layers × 6")) != at_the_oom
    page.get_by_role("button", name="Hide").click()
    view.locator(".icicle > div", has_text="layers × 6").click()
    expect(view.get_by_text("Each layer")).to_be_visible()
    row(page, "self_attn").get_by_role("button", name="self_attn", exact=True).press("Enter")
    expect(row(page, "self_attn")).to_have_attribute("aria-current", "true")
    expect(legend).to_contain_text(f"{ATTENTION}.q_proj × 6")
    size = row(page, "self_attn").locator("td").nth(1).inner_text()
    view.get_by_role("button", name="See its live blocks").click()
    expect(view.locator("#total")).to_contain_text(f"rows: {size} of {size}.")
    assert all("self_attn" in one for one in view.locator("tr.block").all_inner_texts())
    view.get_by_role("button", name="Show all").click()
    expect(view.locator("tr.block", has_text="lm_head").first).to_be_visible()


def test_no_list_is_cut_without_its_remainder(page, show, llama):
    view = show(llama.trace, view="Moment")
    expect(view.locator(".flames > div").first).to_be_visible()
    widths = view.locator(".flames > div").evaluate_all(
        """boxes => ["0px", "22px"].map(top => boxes.filter(box => box.style.top == top)
            .reduce((sum, box) => sum + parseFloat(box.style.width), 0))"""
    )
    assert widths[0] == pytest.approx(100, abs=0.1) and widths[1] > 98
    go_to(page, "Autograd")
    nodes = re.search(r"ran ([\d,]+) nodes", view.inner_text())[1]
    expect(view.get_by_role("row", name="other types")).to_be_visible()
    for table in ("Module", "Node"):
        counts = view.get_by_role("group", name=table).locator("td:nth-child(2)").all_inner_texts()
        assert f"{sum(int(one.replace(',', '')) for one in counts):,}" == nodes


@pytest.mark.parametrize("screen", [LAPTOP, PHONE])
def test_a_rows_stack_opens_in_view_and_long_names_leave_its_shape_in_view(
    screen, page, show, llama
):
    page.set_viewport_size(screen)
    view = show(llama.trace, view="Moment")
    chosen = view.locator("tr.block", has_text="post_attention_layernorm.weight exp_avg_sq")
    chosen.locator("td").first.click()
    expect(chosen).to_have_attribute("aria-current", "true")
    expect(view.locator("#stack")).to_contain_text("optimizer.step()")
    for part in (view.locator("#stack"), chosen.get_by_text("float32[256]")):
        expect(part).to_be_in_viewport(ratio=0.99)
