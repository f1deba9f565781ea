"""The forum's stories, end to end on the virtual GPU, each with its fixed twin."""

import textwrap

import agreement
import pytest
import stories
from harness import MIB, ask, device, problems, run, whyoom
from projections import ROOMY

pytestmark = pytest.mark.cuda


def told(finding):
    return " ".join([finding["summary"], *finding["evidence"]])


def source(finding):
    return finding["locations"][0]["source"]


@pytest.mark.parametrize("name", stories.SETTINGS)
def test_the_fixed_twin_finishes_with_nothing_to_report(name, trace):
    done = stories.run(name, "--fixed", *(["--epochs", 6] if name == "vae" else []), trace=trace)
    assert (done.error, done.report()["findings"]) == (None, [])


def test_the_pipeline_is_told_of_the_models_that_it_is_done_with(story):
    first = problems(ask("report", story("diffusion")))[0]
    assert (first["kind"], first["holder"]) == ("idle-model", "denoiser")


def test_a_rare_large_image_is_compared_with_the_usual_step(trace):
    done = stories.run("segmentation", trace=trace)
    (spike,) = problems(done.report())
    assert (done.error, spike["kind"]) == ("OutOfMemoryError", "spike")
    for words in (
        "Step 37",
        "[8, 3, 512, 512]`, against the usual `float32[8, 3, 256, 256]",
        "allocated memory that jumps",
        "not being copied",
    ):
        assert words in told(spike)
    assert ask("whatif", trace)["lower_bound"]


def test_masks_of_varying_size_fragment_the_cache(trace):
    done = stories.run("segmentation", "--masks", trace=trace, mb=2300)
    (finding,) = problems(done.report())
    assert (done.error, finding["kind"]) == ("OutOfMemoryError", "fragmentation")
    fixed = stories.run("segmentation", "--masks", "--fixed", trace=trace, mb=2300)
    assert (fixed.error, problems(fixed.report())) == (None, [])


def test_the_unet_dies_in_its_first_forward_pass_on_12_gb(trace):
    report = stories.run("unet3d", trace=trace, mb=12288).report()
    (finding,) = problems(report)
    assert "forward pass of step 1" in report["happened"]
    assert finding["kind"] == "does-not-fit"
    for words in ("No leak was found", "`net.down.0`"):
        assert words in told(finding)
    answer = ask("whatif", trace)
    assert (answer["lower_bound"], answer["fits"]) == (True, False)
    assert "checkpoint" in [one["lever"] for one in answer["levers"]]


def test_the_unet_dies_in_its_second_step_on_16_gb(trace):
    report = stories.run("unet3d", trace=trace).report()
    first, *advice = report["findings"]
    assert first["kind"] == "does-not-fit" and "step 2" in report["happened"]
    for words in ("of optimizer state", "the previous `output`"):
        assert words in told(first)
    assert [one["kind"] for one in advice] == ["wasteful"] * 2
    for one, words in zip(advice, ("double()", "requires_grad"), strict=True):
        assert words in source(one)


def test_on_a_larger_card_the_unet_is_told_of_its_empty_cache_call(trace):
    found = stories.run("unet3d", trace=trace, mb=40000).report()["findings"]
    assert "torch.cuda.empty_cache()" in map(source, found)


def test_the_taggers_accumulator_is_named(trace):
    report = stories.run("tagger", trace=trace).report()
    (finding,) = problems(report)
    assert 400 < device(report, "cuda:0")["oom"]["step"] < 600
    assert (finding["kind"], finding["holder"]) == ("graph-retained", "train(): total_entropy")
    assert finding["edit"]["after"] == "total_entropy += entropy(scores).detach()"


def test_the_regulariser_is_large_and_does_not_leak(trace):
    done = stories.run("tagger", "--regularise", trace=trace)
    assert done.report()["verdict"] == "healthy"
    (finding,) = problems(done.report("--capacity", "512MiB"))
    assert finding["kind"] == "does-not-fit"
    assert "No leak was found" in finding["summary"] and "normalize(weight)" in source(finding)


@pytest.mark.parametrize(("images", "epochs"), [(80, 5), (40, 10), (20, 19)])
def test_the_vaes_oom_is_predicted_from_two_epochs(images, epochs, trace):
    died = device(stories.run("vae", "--images", images, trace=trace).report(), "cuda:0")["oom"]
    found = problems(stories.run("vae", "--images", images, "--epochs", 2, trace=trace).report())
    assert abs(died["epoch"] - epochs) <= 1
    assert abs(found[0]["full_at"]["epoch"] - died["epoch"]) <= 1
    assert [(one["kind"], one["holder"]) for one in found[:2]] == [
        ("graph-retained", "val_losses[*]"),
        ("grad-in-eval", "val_losses[*]"),
    ]


def test_the_vaes_fix_saves_what_it_says_and_its_diff_no_less(tmp_path, trace):
    before = stories.run("vae", "--epochs", 3, trace=trace).report()
    finding, source = before["findings"][0], stories.script("vae").read_text()

    def saving(old, new):
        line = next(line for line in source.splitlines() if line.strip() == old)
        edited = tmp_path / "edited.py"
        edited.write_text(source.replace(line, textwrap.indent(new, line.removesuffix(old))))
        after = run(edited, "--epochs", 3, trace=trace, cuda=stories.SETTINGS["vae"]).report()
        return (
            device(before, "cuda:0")["peak_allocated"] - device(after, "cuda:0")["peak_allocated"]
        )

    named = finding["locations"][0]["source"]
    assert finding["saves"] == pytest.approx(
        saving(named, named.replace(")", ".detach())")), rel=0.1
    )
    assert finding["saves"] <= saving(finding["edit"]["before"], finding["edit"]["after"])


def test_the_gans_retained_graph_is_priced(tmp_path):
    before, after = tmp_path / "before.whyoom", tmp_path / "after.whyoom"
    report = stories.run("gan", trace=before).report()
    fixed = device(stories.run("gan", "--fixed", trace=after).report(), "cuda:0")
    (finding,), gpu = problems(report), device(report, "cuda:0")
    assert finding["kind"] == "carry-over"
    # With several backward calls, the source does not show that none needs the graph.
    assert "retain_graph=True" in finding["locations"][0]["source"] and finding["edit"] is None
    assert finding["saves"] == pytest.approx(
        gpu["peak_allocated"] - fixed["peak_allocated"], rel=0.05
    )
    assert (
        gpu["peak_breakdown"]["outside_pytorch"] == 350 * MIB
        and gpu["peak_breakdown"]["cached"] > 0
    )
    changed = max(
        ask("diff", before, after)["categories"], key=lambda one: one["before"] - one["after"]
    )
    assert changed["name"] == "saved activations"
    whyoom("report", before, "--fail-on", "problem", status=1)
    whyoom("report", after, "--fail-on", "problem", status=0)


def test_the_range_of_a_step_that_died_with_longer_inputs_holds_its_backward_pass(story, trace):
    finished = run(stories.script("finetune"), trace=trace, cuda=ROOMY)
    real = device(finished.report(), "cuda:0")["peak_allocated"]
    low, high = ask("whatif", story("finetune"))["peak_allocated_range"]
    assert low <= real <= high < 1.05 * real


def test_the_language_model_gets_a_plan_that_changes_no_result(story):
    report = ask("report", story("finetune"))
    assert [one["kind"] for one in problems(report)] == ["does-not-fit"]
    assert {one["changes_results"] for one in report["plan"]["changes"]} == {False}


@pytest.mark.parametrize("name", stories.SETTINGS)
def test_a_storys_figures_agree(name, story):
    agreement.check(story(name))


def test_the_gans_batch_is_not_the_width_of_its_noise(story):
    assert ask("report", story("gan"))["batch_size"] == 192
