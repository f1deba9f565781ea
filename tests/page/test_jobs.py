"""Several ranks: their names, a damaged one among them, and sharing them all."""

import re
import zipfile

from harness import ask, whyoom
from playwright.sync_api import expect


def test_headings_and_names_stay_true_for_another_rank_and_a_second_job(page, show, job):
    view, traces = show(*job, view="Compare"), page.locator("header").get_by_label("Trace")
    expect(page.locator("#which")).to_have_text("Of 3 traces, this is rank 1.")
    traces.select_option(label="rank 2")
    expect(page.locator("#which")).to_contain_text("this is rank 2.")
    expect(page.locator("main")).not_to_contain_text("report of rank 1")
    page.get_by_role("button", name="The problem is in rank 1").click()
    expect(page.locator("#verdict")).to_contain_text("outputs[*]")
    view.get_by_label("Add a trace").set_input_files(job)
    names = [f"rank {rank} of job {number}" for number in (1, 2) for rank in range(3)]
    expect(traces.locator("option")).to_have_text(names)
    expect(page.locator("#job")).to_contain_text("rank 1 of job 1, rank 1 of job 2")


def test_a_zips_other_ranks_open_and_those_that_were_cut_off_are_named(page, show, job, tmp_path):
    archive = tmp_path / "job.zip"
    with zipfile.ZipFile(archive, "w") as members:
        for trace in (job[0], job[2]):
            members.write(trace, trace.name)
        members.writestr("train.rank1.whyoom", job[1].read_bytes()[:30])
        members.writestr("train.rank3.whyoom", b"")
        members.writestr("train.log", b"")
    show(archive)
    expect(page.locator("header").get_by_label("Trace").locator("option")).to_have_count(2)
    named = [re.compile("train.rank1.whyoom: the file is damaged"), re.compile("rank3.*is empty")]
    expect(page.get_by_role("alert").locator("p")).to_have_text(named)
    gated = whyoom("report", archive, "--fail-on", "problem", status=1)
    assert "train.rank1.whyoom" in gated.stderr and "The ranks agree" in gated.stdout


def test_from_a_healthy_rank_the_page_shares_the_job_as_the_command_does(page, show, job, tmp_path):
    view = show(*job, view="Share")
    page.locator("header").get_by_label("Trace").select_option(label="rank 0")
    expect(view.locator("#contents")).to_contain_text(re.compile("of rank 1.*hold only rank 0"))
    for ending in ("md", "html"):
        with page.expect_download() as download:
            view.get_by_role("button", name=f"Save .{ending}").click()
        download.value.save_as(saved := tmp_path / f"saved.{ending}")
        whyoom("share", *job, "-o", written := tmp_path / f"written.{ending}")
        assert whyoom("report", saved).stdout == whyoom("report", written).stdout
        assert ask("report", saved)["verdict"] == "problem"
    for page_file in (saved, written):
        assert 'id="sample-' not in re.sub(r"(?s)<script>.*", "", page_file.read_text())
        assert page_file.stat().st_size < 2_000_000
    assert "Rank 1 differs" in (tmp_path / "saved.md").read_text()
