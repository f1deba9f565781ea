"""The route that MPS, XPU and ROCm take, forced on the CPU and on the virtual GPU."""

import json
import platform
import shutil
import sys
from pathlib import Path

import pytest
import torch
from harness import (
    MIB,
    PORTABLE,
    PROGRAMS,
    TESTS,
    ask,
    call,
    device,
    problems,
    run,
    unwrapped,
    whyoom,
)

EXAM = {case["name"]: case for case in json.loads((TESTS / "exam/cases.json").read_text())}


@pytest.mark.parametrize(
    "name",
    ["running_loss_sum", "cls_view_pins_storage", "broadcast_square_loss", "ok_bounded_replay"],
)
def test_findings_equal_the_allocators(name, trace):
    script = TESTS / f"exam/scripts/{name}.py"
    exact, followed = (run(script, trace=trace, env=env).report() for env in ({}, PORTABLE))

    def answer(report):
        return [(it["kind"], it["holder"], it["locations"][0]["line"]) for it in problems(report)]

    assert answer(followed) == answer(exact) and bool(answer(exact)) == bool(EXAM[name]["kinds"])
    peak = device(exact, "cpu")["peak_allocated"]
    assert 0.9 * peak <= device(followed, "cpu")["peak_allocated"] <= peak


def test_results_and_compiled_graphs_are_as_without_it(write, trace):
    script = write("""
        torch.manual_seed(0)
        graphs = []
        def count(graph, _):
            graphs.append(graph)
            return graph.forward
        @torch.compile(backend=count, fullgraph=True)
        def loss(x):
            return torch.cond(x.sum() > 0, lambda x: x.cos(), lambda x: x.sin(), (x,)).cumprod(1).prod(0).sum()
        x = torch.randn(3, 50, requires_grad=True)
        loss(x).backward()
        print(len(graphs), x.grad.numpy().tobytes().hex())
    """)
    assert run(script, trace=trace, env=PORTABLE).output == run(script).output


def test_storages_are_followed_through_threads_resizes_and_weak_pointers(write, trace):
    script = write("""
        import numpy, threading
        from torch.multiprocessing.reductions import StorageWeakRef
        lent = torch.from_numpy(numpy.ones(1 << 20)).abs_()
        kept = []
        thread = threading.Thread(target=lambda: kept.append(torch.empty(1000, dtype=torch.uint8)))
        thread.start(), thread.join()
        grown = torch.empty(10, dtype=torch.uint8).resize_(20000)
        gone = torch.empty(300000, dtype=torch.uint8)
        weak = StorageWeakRef(gone.untyped_storage())
        del gone
        print(int(weak.expired()))
    """)
    done = run(script, trace=trace, env=PORTABLE)
    cpu = device(done.report(), "cpu")
    assert (done.printed(), cpu["peak_allocated"], cpu["allocated_at_end"]) == (1, 321000, 21000)


def test_a_storage_that_is_emptied_as_by_fsdp_counts_no_longer(write, trace):
    script = write("""
        layers = []
        for _ in range(20):
            layers.append(torch.ones(1 << 20))
            layers[-1].untyped_storage().resize_(0)
    """)
    report = run(script, trace=trace, env=PORTABLE).report()
    cpu = device(report, "cpu")
    assert (cpu["peak_allocated"], cpu["allocated_at_end"], problems(report)) == (4 * MIB, 0, [])


def test_weights_that_fsdp_gathers_again_and_again_do_not_pile_up(trace):
    pytest.importorskip("transformers")
    report = run(TESTS / "exam/scripts/fsdp_deferred_sync.py", trace=trace, env=PORTABLE).report()
    assert [one["kind"] for one in report["findings"]] == ["unsharded-gradients"]


def test_tensors_from_before_the_recording_count_until_they_are_freed(write, trace):
    script = write("""
        import sys, whyoom
        old, kept = torch.empty(5000, dtype=torch.uint8), torch.empty(70, dtype=torch.uint8)
        with whyoom.record(sys.argv[1]):
            del old
    """)
    run(script, trace, env=PORTABLE)
    cpu = device(ask("report", trace), "cpu")
    assert cpu["peak_allocated"] - cpu["allocated_at_end"] == 5000


@pytest.mark.cuda
def test_a_gpus_own_totals_stand_beside_what_was_seen(trace):
    done = run(PROGRAMS / "cuda_workload.py", trace=trace, cuda={}, env=PORTABLE)
    theirs, gpu = done.printed(), device(done.report(), "cuda:0")
    assert (gpu["route"], gpu["own_peak"]) == ("operators", theirs["peak_allocated"])
    assert gpu["reserved_at_end"] == theirs["reserved_at_end"]
    assert theirs["peak_allocated"] / 2 < gpu["peak_allocated"] <= theirs["peak_allocated"]
    assert "own count" in unwrapped(whyoom("report", trace).stdout)
    assert "allocator is not modelled" in unwrapped(whyoom("whatif", trace).stdout)


@pytest.mark.cuda
def test_an_oom_is_known_by_its_exception(write, trace):
    script = write("""
        kept = []
        while True:
            kept.append(torch.empty(24 << 20, dtype=torch.uint8, device="cuda"))
    """)
    report = run(script, trace=trace, cuda={"mb": 512}, env=PORTABLE).report()
    oom = device(report, "cuda:0")["oom"]
    assert (oom["requested"], oom["fatal"]) == (24 * MIB, True)
    assert problems(report)[0]["holder"] == "kept[*]"


@pytest.mark.skipif(sys.platform != "darwin", reason="only a Mac has MPS")
def test_a_leak_on_a_macs_gpu_is_named(write, trace):
    script = write("""
        kept = []
        for _ in range(20):
            kept.append(torch.ones(1 << 18, device="mps"))
    """)
    if call(sys.executable, script).returncode != 0:
        pytest.skip("MPS does not work here, as in most virtual machines")
    whyoom("run", "-o", trace, script)
    first = problems(ask("report", trace))[0]
    assert (first["device"], first["holder"]) == ("mps", "kept[*]")


@pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64") or not shutil.which("c++"),
    reason="the extension is compiled here",
)
def test_an_accelerator_that_is_not_cuda_has_holders_totals_and_no_advice_for_cuda(write, trace):
    library, headers = trace.with_name("other_device.so"), Path(torch.__file__).with_name("include")
    options = "-std=c++20", "-shared", "-fPIC", "-w", f"-I{headers}", "-o", library
    assert call("c++", *options, PROGRAMS / "other_device.cpp").returncode == 0
    script = write("""
        import ctypes, sys, types
        ctypes.CDLL(torch.__path__[0] + "/lib/libtorch_cpu.so", ctypes.RTLD_GLOBAL)
        torch.ops.load_library(sys.argv[1])
        npu, kept = types.ModuleType("npu"), []
        keys = "allocated_bytes.all.current", "reserved_bytes.all.current"
        npu.memory_stats = lambda _: dict.fromkeys(keys, 2 * sum(one.nbytes for one in kept))
        npu.get_device_properties = lambda _: types.SimpleNamespace(name="Other", total_memory=1 << 30)
        torch.utils.rename_privateuse1_backend("npu")
        torch._register_device_module("npu", npu)
        for _ in range(30):
            kept.append(torch.empty(1 << 18, device="npu"))
    """)
    report = run(script, library, trace=trace).report()
    other = device(report, "type:20")
    assert (other["peak_allocated"], other["own_peak"], other["capacity"]) == (
        30 * MIB,
        60 * MIB,
        1 << 30,
    )
    assert [(it["device"], it["holder"]) for it in problems(report)] == [("type:20", "kept[*]")]
    said = whyoom("report", trace, "--capacity", "20MiB").stdout
    assert "nvidia-smi" not in said and "whyoom rehearse" not in said
