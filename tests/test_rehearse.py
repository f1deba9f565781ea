"""`whyoom rehearse` and `whyoom fit`, from the installed wheel, with nothing preloaded."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import virtual_gpu
from harness import (
    CPU,
    MIB,
    PROGRAMS,
    ask,
    call,
    device,
    marked_lines,
    printed,
    problems,
    rehearse,
    run,
    unwrapped,
    whyoom,
)

pytestmark = pytest.mark.cuda

LOOP = """
    import sys
    batch, width = map(int, sys.argv[1:])
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(4))).cuda()
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(10**6):
        model(torch.randn(batch, 64, width, device="cuda")).sum().backward()
        if step % 5 == 4:
            optimizer.step()
            optimizer.zero_grad()
"""


def test_everyday_code_runs_with_the_right_shapes_and_values(trace):
    assert printed(rehearse(trace, "--steps", "all", PROGRAMS / "everyday.py")) == {}
    said = ask("report", trace)["rehearsal"]
    assert said["refused"] == [] and said["compiled"]
    assert "the workspaces of cuSOLVER" in said["not_counted"]


def test_every_function_that_torch_imports_is_modelled_or_refused():
    def symbols(*arguments):
        listing = subprocess.check_output(["nm", "-D", *arguments], text=True)
        return {line.split()[-1].split("@")[0] for line in listing.splitlines() if line.strip()}

    imported = symbols("-u", *Path(torch.__file__).with_name("lib").glob("lib*.so"))
    needs_a_gpu = re.compile(r"(__cuda|cuda|cu|cublas|cudnn|cufft|cusolver|cusparse|nccl)[A-Z]")
    is_answered_by_the_real_one = re.compile(r"Version|Error(String)?$|GetProperty")
    ours = symbols("--defined-only", virtual_gpu.FOLDER / "libcuda.so.1")
    wanted = {name for name in imported if needs_a_gpu.match(name)}
    assert len(wanted) > 400
    assert {name for name in wanted - ours if not is_answered_by_the_real_one.search(name)} == set()


@pytest.mark.parametrize(("model", "batch"), [("gpt", 8), ("unet3d", 1)])
def test_values_change_no_allocation(model, batch, trace):
    bare = run(PROGRAMS / "models.py", model, batch, cuda={"mb": 80_000}).printed()
    done = rehearse(trace, "--steps", "all", PROGRAMS / "models.py", model, batch)
    assert printed(done) == bare
    assert device(ask("report", trace), "cuda:0")["peak_allocated"] == bare["max_memory_allocated"]


def test_torch_chooses_kernels_as_on_that_card(write, trace):
    script = write("""
        from torch.backends import cuda
        query = torch.empty(1, 8, 512, 64, device="cuda", dtype=torch.half)
        flash = cuda.can_use_flash_attention(cuda.SDPAParams(query, query, query, None, 0.0, False, False))
        gpu = torch.cuda.get_device_properties(0)
        print(gpu.name, gpu.major, gpu.minor, gpu.multi_processor_count, gpu.total_memory >> 20, flash)
    """)
    assert rehearse(trace, script, gpu="T4").stdout == "Tesla T4 7 5 40 14913 False\n"
    done = rehearse(trace, script, gpu="a100")
    assert done.stdout == "NVIDIA A100-SXM4-40GB 8 0 108 40339 True\n"
    assert "taking a100 for the A100-40GB" in done.stderr


def test_a_librarys_operator_runs_its_cuda_kernel_and_not_its_composite_one(write, trace):
    script = write("""
        library, ran = torch.library.Library("later", "DEF"), []
        library.define("head(Tensor x) -> Tensor")
        for key in ("CompositeExplicitAutograd", "CUDA"):
            library.impl("head", lambda x, key=key: ran.append(key) or x[: int(x[0])].clone(), key)
        assert torch.ops.later.head(torch.arange(2, 9, device="cuda")).tolist() == [2, 3]
        assert ran == ["CUDA"], ran
    """)
    rehearse(trace, script)


def test_it_stops_past_the_second_update_and_says_what_it_did_not_reach(write, trace, tmp_path):
    said = " ".join(rehearse(trace, write(LOOP), 8, 512).stderr.split())
    report = ask("report", trace)
    assert (report["verdict"], report["optimizer_steps"]) == ("healthy", 2)
    assert report["rehearsal"]["stopped"] == "settled" and device(report, "cuda:0")["virtual"]
    assert "such as validation" in said and "it fits" in said
    whyoom("share", trace, "-o", tmp_path / "post.md")
    assert "Rehearsed on a virtual" in (tmp_path / "post.md").read_text()


def test_each_line_that_a_made_up_value_steered_is_named(write, trace):
    script = write("""
        x, lengths = torch.randn(512, 4096, device="cuda"), torch.arange(512).cuda()
        known = x[lengths < 100][: int(lengths.max())]
        kept = x[x.sum(1) > 0.5]  # shapes
        if x.max() > 3:  # branches
            pass
        x.mean().item()  # numbers
    """)
    rehearse(trace, script)
    report = ask("report", trace)
    for kind, places in report["rehearsal"]["made_up"].items():
        assert {at["line"] for at in places} == marked_lines(script, kind)
    gpu = device(report, "cuda:0")
    assert gpu["real_peak_range"][1] > 1.5 * gpu["peak_allocated"]


def test_a_function_that_is_not_modelled_fails_by_name(write, trace):
    script = write("x = torch.eye(9).to_sparse_csr().cuda()\nx @ x\n")
    assert "does not model cusparseSpGEMM" in rehearse(trace, script, status=1).stderr
    assert ask("report", trace)["rehearsal"]["refused"][0].startswith("cusparseSpGEMM")


@pytest.mark.parametrize(("kind", "nodes"), [("ddp", 1), ("fsdp", 1), ("fsdp2", 64)])
def test_one_process_stands_for_every_rank(kind, nodes, trace):
    ranks, launcher = 8 * nodes, ["torchrun", "--nnodes", nodes, "--nproc-per-node", 8]
    done = rehearse(
        trace, "--gpus", ranks, "--steps", "all", *launcher, PROGRAMS / "sharded.py", kind
    )
    (only,) = trace.parent.glob("*.whyoom")
    report, truth = ask("report", only), printed(done)
    gpu = device(report, "cuda:0")
    share = truth["weights"] / (1 if kind == "ddp" else ranks)
    assert gpu["peak_allocated"] == truth["peak"] and not problems(report)
    assert gpu["peak_breakdown"]["parameters"] == pytest.approx(share, rel=0.1)
    assert gpu["peak_breakdown"]["optimizer_state"] == pytest.approx(2 * share, rel=0.1)
    assert gpu["outside"] == 3000 * MIB and f"for all {ranks} ranks" in " ".join(
        done.stderr.split()
    )


def test_weights_take_no_room_on_the_host_and_are_reported_as_if_they_did(write, trace):
    script = write("""
        import resource
        model = torch.nn.Sequential(*(torch.nn.Linear(16384, 16384) for _ in range(8)))
        model.half().cuda()
        model.cpu().cuda()
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10)
    """)
    assert printed(rehearse(trace, script)) < 2048 * MIB
    report = ask("report", trace)
    assert device(report, "cuda:0")["peak_allocated"] > 4096 * MIB
    assert 8192 * MIB < report["host"]["peak_used"] < 10_000 * MIB


@pytest.mark.parametrize("arguments", [("{batch}", 1024), (64, "{batch}")], ids=["batch", "width"])
def test_fit_ends_with_a_number_that_fits_and_is_near_the_limit(arguments, write):
    script = write(LOOP.replace("10**6", "11"))
    done = whyoom("fit", "--gpu", "T4", "--capacity", "4GiB", script, *arguments, env=CPU)
    best = int(done.stdout.split()[0])
    assert "margin of 5%" in done.stdout and 2 <= done.stderr.count("of at most 5") <= 5

    def error(number):
        words = [str(word).format(batch=number) for word in arguments]
        return run(script, *words, cuda={"mb": 4096, "context_mb": 240}).error

    assert (error(best), error(best * 5 // 4)) == (None, "OutOfMemoryError")


def test_a_torch_without_cuda_gets_one_clear_line(tmp_path, write):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").touch()
    (tmp_path / "torch/version.py").write_text("cuda = None\n")
    command = [sys.executable, "-m", "whyoom", "rehearse", "--gpu", "T4", write("")]
    done = call(*command, env={"PYTHONPATH": str(tmp_path)})
    assert done.returncode == 2 and done.stderr.count("\n") == 1
    assert "no build for CUDA 12 or 13" in done.stderr


@pytest.mark.parametrize("gpu", ["P100", "T4", "RTX-3090", "RTX-4090", "H100", "B200", "RTX-5090"])
def test_kernels_that_ask_what_they_were_compiled_for_run_on_each_architecture(gpu, write, trace):
    script = write("""
        table = torch.nn.Embedding(9000, 8).cuda()
        table(torch.arange(9000, device="cuda")).sum().backward()
        torch.rand(200_000, device="cuda").sort()[0].cumsum(0).topk(5000)
    """)
    rehearse(trace, script, gpu=gpu)
    has_kernels = gpu != "P100" or "sm_60" in torch._C._cuda_getArchFlags()
    assert ask("report", trace)["rehearsal"]["torch_has_kernels"] == has_kernels


def test_a_card_that_is_not_listed_works_with_its_capacity(write, trace):
    script = write("print(torch.cuda.get_device_name(), torch.cuda.mem_get_info()[1] >> 20)")
    assert "--capacity 4GiB" in rehearse(trace, script, gpu="GTX 980", status=2).stderr
    assert rehearse(trace, "--capacity", "4GiB", script, gpu="GTX 980").stdout == "GTX 980 4096\n"


def test_paged_optimizers_and_monitors_run(write, trace):
    script = write("""
        import bitsandbytes, pynvml
        from cuda.bindings import driver, runtime
        model = torch.nn.Linear(1024, 1024).cuda()
        optimizer = bitsandbytes.optim.PagedAdamW8bit(model.parameters())
        for _ in range(2):
            model(torch.ones(4, 1024, device="cuda")).sum().backward()
            optimizer.step()
        pynvml.nvmlInit()
        card = pynvml.nvmlDeviceGetHandleByIndex(0)
        free, total = torch.cuda.mem_get_info()
        assert driver.cuInit(0) == (0,) and runtime.cudaMemGetInfo() == (0, free, total)
        assert torch.cuda.device_memory_used() == total - free and torch.cuda.utilization() == 0
        assert pynvml.nvmlDeviceGetUUID(card) == f"GPU-{torch.cuda.get_device_properties(0).uuid}"
        assert pynvml.nvmlDeviceGetCudaComputeCapability(card) == (7, 5)
    """)
    assert "Not counted: managed memory such as that of paged" in unwrapped(
        rehearse(trace, script, gpu="T4").stderr
    )


def test_a_large_float32_convolution_raises_the_top_of_the_range_but_not_past_the_card(
    write, trace
):
    script = write("""
        with torch.no_grad():
            torch.nn.Conv2d(128, 128, 3, padding=1).cuda()(torch.empty(2, 128, 1024, 1024).cuda())
    """)

    def top(*options):
        result = rehearse(trace, *options, script, gpu="A100-40GB")
        assert ": it fits." in unwrapped(result.stderr)
        return device(ask("report", trace), "cuda:0")["real_peak_range"][1]

    assert top() == pytest.approx(4096 * MIB, rel=0.01)
    assert top("--capacity", "3GiB", "--context", "512MiB") == 2560 * MIB


def test_large_masks_keep_their_values(write, trace):
    script = write("""
        mask = (torch.arange(400_000) < 1000 * torch.arange(16)[:, None]).int().cuda()
        assert torch.isin(torch.arange(50_000).cuda(), torch.arange(90).cuda() * 7).sum() == 90
        sums = mask.sum(-1), mask.cumsum(-1)[:, -1], torch.ones_like(mask).sum(-1)
        print([one.tolist() for one in sums])
    """)
    assert printed(rehearse(trace, script)) == [*[list(range(0, 16_000, 1000))] * 2, [400_000] * 16]


def test_a_convolution_runs_without_a_workspace_that_does_not_fit(write, trace):
    script = write("""
        images = torch.empty(64, 64, 256, 256, dtype=torch.half, device="cuda")
        with torch.no_grad():
            result = torch.nn.Conv2d(64, 64, 3, padding=1).cuda().half()(images)
    """)
    rehearse(trace, "--capacity", "2GiB", script)
    assert device(ask("report", trace), "cuda:0")["workspaces_refused"] == 1
