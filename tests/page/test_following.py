"""`whyoom view --follow`."""

import contextlib
import re
import urllib.error

import pytest
from harness import WHYOOM, ask
from jobs import get, on_virtual_gpu, started, train
from playwright.sync_api import expect
from test_timeline import after, in_view, point


@contextlib.contextmanager
def following(*traces):
    no_browser = {"DISPLAY": "", "WAYLAND_DISPLAY": "", "BROWSER": ""}
    with started(*WHYOOM, "view", "--follow", *traces, env=no_browser) as server:
        yield next(found[0] for line in server.stderr if (found := re.search(r"http://\S+/", line)))


@pytest.mark.cuda
def test_the_page_keeps_up_and_keeps_the_zoom_and_the_instant(page, show, trace):
    live = page.locator("#live")
    with on_virtual_gpu("leaking.py", "run", "-o", trace) as job, following(trace) as address:
        page.goto(address)
        train(job, 60)
        expect(live).to_contain_text(re.compile("Running, 60 steps.*cuda:0 is full in about"))
        expect(page.locator("#verdict")).to_contain_text("outputs[*]")
        page.wait_for_timeout(1000)
        whole = in_view(page)
        assert after(page, lambda: train(job, 10))[1] > whole[1]
        expect(live).to_contain_text("70 steps")
        page.get_by_label("Zoom in").click()
        expect(page).to_have_url(re.compile("from="))
        page.mouse.click(*point(page, "#timeline", 0.5))
        expect(page.locator("#instant")).to_contain_text("At the chosen instant")
        zoomed, instant = in_view(page), page.locator("#instant").inner_text()
        page.locator("#timeline").focus()
        train(job, 10)
        expect(live).to_contain_text("80 steps")
        expect(page.locator("#timeline")).to_be_focused()
        assert (in_view(page), page.locator("#instant").inner_text()) == (zoomed, instant)
        page.get_by_role("button", name="Pause").click()
        page.wait_for_timeout(500)
        job.communicate("1000\n")
        expect(live).to_contain_text("80 steps")
        page.get_by_role("button", name="Resume").click()
        expect(live).to_contain_text(f"Ran out of memory, {ask('report', trace)['steps']} steps")
        assert (in_view(page), page.locator("#instant").inner_text()) == (zoomed, instant)
        page.locator("nav").get_by_role("button", name="Findings").click()
        followed = [page.locator(part).inner_text() for part in ("#verdict", "#view")]
        show(trace)
    assert [page.locator(part).inner_text() for part in ("#verdict", "#view")] == followed
    expect(live).to_have_count(0)


def test_the_server_gives_out_nothing_but_the_trace(leaky, trace, tmp_path):
    trace.write_bytes(leaky.read_bytes())
    (tmp_path / "secret.txt").write_text("a secret")
    with following(trace) as address, following(trace) as other:
        root, token = re.fullmatch(r"(http://127.0.0.1:\d+)/([0-9a-f]{32})/", address).groups()
        assert token not in other
        assert get(f"{address}trace/0/10") == leaky.read_bytes()[10:]

        def is_refused(path):
            with pytest.raises(urllib.error.HTTPError) as refusal:
                get(root + path)
            return refusal.value.code == 404

        outside = ["/", "/trace/0/0", f"/{token[:-1]}/", f"/{other[-33:]}trace/0/0"]
        inside = ["secret.txt", "../secret.txt", "trace/1/0", "trace/-1/0", "trace/0/0/../1"]
        assert all(map(is_refused, outside + [f"/{token}/{path}" for path in inside]))
        trace.unlink()
        trace.symlink_to(tmp_path / "secret.txt")
        assert is_refused(f"/{token}/trace/0/0")
