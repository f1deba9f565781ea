"""What a trace knows beside allocations: graphs, holders, the driver's view and OOMs."""

import pytest
import virtual_gpu
from harness import MIB, ask, call, device, problems, run, whyoom


def test_a_graph_counts_nodes_and_each_saved_storage_once(write, trace):
    done = run(
        write("""
            weight = torch.nn.Parameter(torch.ones(1000))
            hidden = (weight * 2).exp()
            (hidden * hidden).sum().backward(retain_graph=True)
            print(int(hasattr(torch._C._autograd.SavedTensor, "data")))
        """),
        trace=trace,
    )
    autograd = done.report()["autograd"]
    by_node = {part["node"]: part for part in autograd["largest_graph"]}
    assert {name: part["nodes"] for name, part in by_node.items()} == {
        "MulBackward0": 2,
        "ExpBackward0": 1,
        "SumBackward0": 1,
    }
    assert (autograd["nodes_made"], autograd["retain_graph"], autograd["create_graph"]) == (
        4,
        True,
        False,
    )
    # The product saves `hidden` twice more, which adds nothing to what exp saved.
    assert by_node["ExpBackward0"]["saved_bytes"] == (4000 if done.printed() else None)
    assert (by_node["MulBackward0"]["saved_bytes"] or 0) < 100


HOLDERS = {
    "box.items[*]": "class Box:\n    __slots__ = ('items',)\nbox = Box(); box.items = []; keep = box.items.append",
    "both.items[*]": "class Base:\n    __slots__ = ('items',)\nclass Both(Base): pass\nboth = Both(); both.name = 'x'; both.items = []; keep = both.items.append",
    "Registry.seen[*]": "class Registry:\n    seen = []\ndef keep(x): Registry.seen.append(x)",
    "keep closure: store[*]": "def make():\n    store = []\n    def keep(x): store.append(x)\n    return keep\nkeep = make()",
    "keep(): memo[*]": "def keep(x, memo=[]): memo.append(x)",
    "größen[*]": "größen = []\ndef keep(x): größen.append(x)",
}


@pytest.mark.parametrize("path", HOLDERS)
def test_a_holder_is_named_by_its_path(path, write, trace):
    script = write(
        HOLDERS[path] + "\nfor _ in range(20):\n    keep(torch.ones(1 << 17) * 2)\n",
        "übung/träin.py",
    )
    (finding,) = problems(run(script, trace=trace).report())
    assert finding["holder"] == path
    assert finding["locations"][0]["file"].endswith("übung/träin.py")


def test_the_search_runs_none_of_the_programs_code(write, trace):
    script = write("""
        calls = []
        class Meta(type):
            def __getattribute__(cls, name): calls.append(name); return super().__getattribute__(name)
            def __hash__(cls): calls.append("hash"); return 1
        class Nosy(metaclass=Meta):
            def __getattribute__(self, name): calls.append(name); raise AttributeError(name)
        class Listy(list):
            def __iter__(self): calls.append("iter"); return super().__iter__()
            def __len__(self): calls.append("len"); return 0
        class Watched(torch.Tensor):
            @classmethod
            def __torch_function__(cls, *arguments, **keywords): calls.append("function"); return NotImplemented
        nosy, kept, watched = Nosy(), Listy(), torch.ones(3).as_subclass(Watched)
        calls.clear()
        for _ in range(100):
            kept.append(torch.ones(1 << 16) + 1)
        print(len(calls))
    """)
    done = run(script, trace=trace)
    assert done.printed() == 0
    assert problems(done.report())[0]["holder"] == "kept[*]"


def test_modules_shapes_roles_marks_and_host_memory_are_recorded(write, trace):
    script = write("""
        import whyoom
        net = torch.nn.Sequential(torch.nn.Linear(100, 3000), torch.nn.Tanh(), torch.nn.Linear(3000, 1))
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9)
        for batch in torch.utils.data.DataLoader(torch.randn(1000, 100), batch_size=200):
            net(batch).sum().backward()
            optimizer.step()
        whyoom.mark("done")
    """)
    report = run(script, trace=trace).report()
    cpu, weights = device(report, "cpu"), 4 * (100 * 3000 + 3000 + 3000 + 1)
    breakdown = cpu["peak_breakdown"]
    assert breakdown["parameters"] == breakdown["optimizer_state"] == weights
    assert (breakdown["inputs"], breakdown["set_up_data"]) == (200 * 100 * 4, 1000 * 100 * 4)
    saved = next(site for site in cpu["peak_sites"] if site["module"] == "net.1")
    assert (saved["op"], saved["shape"], saved["line"]) == ("aten::tanh", "float32[200, 3000]", 7)
    assert (report["batch_size"], report["marks"]) == (200, ["done"])
    assert report["peak_resident"] > cpu["peak_allocated"]


def test_a_cpu_oom_is_recorded_even_if_caught(write, trace):
    script = write("""
        try:
            torch.empty(1 << 50, dtype=torch.uint8)
        except RuntimeError:
            pass
    """)
    oom = device(run(script, trace=trace).report(), "cpu")["oom"]
    assert (oom["requested"], oom["line"], oom["fatal"]) == (1 << 50, 4, False)


@pytest.mark.cuda
def test_tensors_from_before_the_recording_count(write, tmp_path):
    script = write(f"""
        import whyoom
        on_host, on_gpu = torch.ones(1 << 20), torch.ones(1 << 21, device="cuda")
        with whyoom.record({str(tmp_path / "late.whyoom")!r}) as recording:
            del on_gpu
        print(recording.text("json").replace("\\n", ""))
    """)
    report = run(script, cuda={}).printed()
    assert device(report, "cpu")["allocated_at_end"] == 4 * MIB
    assert (
        device(report, "cuda:0")["peak_allocated"],
        device(report, "cuda:0")["allocated_at_end"],
    ) == (8 * MIB, 0)


@pytest.mark.cuda
@pytest.mark.parametrize("container", [False, True])
def test_the_drivers_view_explains_nvidia_smi(container, write, trace):
    settings = {"mb": 2048, "context_mb": 300, "others_mb": 1200} | (
        {"container": 1} if container else {}
    )
    script = write('big = torch.empty(1 << 30, dtype=torch.uint8, device="cuda")')
    report = run(script, trace=trace, cuda=settings).report()
    gpu = device(report, "cuda:0")
    assert (gpu["gpu"], gpu["capacity"], gpu["outside"]) == (
        "NVIDIA H100 80GB HBM3",
        2048 * MIB,
        1500 * MIB,
    )
    assert gpu["other_processes"] == (None if container else 1200 * MIB)
    assert [finding["kind"] for finding in problems(report)] == ["outside-pytorch"]


STUB_FUNCTIONS = """
    cuCtxPopCurrent_v2 cuCtxPushCurrent_v2 cuDeviceGet cuDeviceGetAttribute cuDeviceGetName
    cuDeviceGetUuid cuDevicePrimaryCtxGetState cuDevicePrimaryCtxRelease_v2 cuDevicePrimaryCtxRetain
    cuMemGetInfo_v2 cuThreadExchangeStreamCaptureMode
"""


@pytest.mark.cuda
@pytest.mark.parametrize("has_stub", [False, True])
def test_the_toolkits_stub_library_is_never_called(has_stub, write, trace, tmp_path):
    """As on a real machine, only `libcuda.so.1` is loaded, and `libcuda.so` is searched for."""
    if has_stub:
        source = "".join(f"int {name}() {{ __builtin_trap(); }}" for name in STUB_FUNCTIONS.split())
        compiler = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-x", "c", "-"]
        call(*compiler, "-o", tmp_path / "libcuda.so", input=source, check=True)
    only_driver = {"LD_PRELOAD": str(virtual_gpu.FOLDER / "libcuda.so.1")}
    env = virtual_gpu.environment(mb=2048) | only_driver | {"LD_LIBRARY_PATH": str(tmp_path)}
    done = whyoom("run", "-o", trace, write('torch.empty(1 << 18, device="cuda")'), env=env)
    gpu = device(ask("report", trace), "cuda:0")
    assert (gpu["peak_allocated"], gpu["capacity"]) == (MIB, 2048 * MIB)
    assert "recording stopped" not in done.stderr


@pytest.mark.cuda
def test_a_context_alone_is_not_blamed(write, trace):
    script = write('big = torch.empty(1 << 31, dtype=torch.uint8, device="cuda")')
    report = run(script, trace=trace, cuda={"mb": 2048, "context_mb": 600}).report()
    assert [finding["kind"] for finding in problems(report)] == ["does-not-fit"]


@pytest.mark.cuda
@pytest.mark.parametrize(("workspace", "kinds"), [(1000, ["workspace"]), (8, [])])
def test_a_workspace_that_sets_the_peak_is_named(workspace, kinds, write, trace):
    script = write("""
        convolution = torch.nn.Conv2d(3, 8, 3).cuda()
        for _ in range(6):
            convolution(torch.randn(8, 3, 256, 256, device="cuda")).sum().backward()
    """)
    card = {"mb": 1500, "gpu": "A100-40GB", "workspace_mb": workspace}
    report = run(script, trace=trace, cuda=card).report()
    assert [finding["kind"] for finding in problems(report)] == kinds
    assert device(report, "cuda:0")["peak_breakdown"]["workspaces"] // MIB == workspace


TWO_DEVICES = """
    import json, sys, whyoom
    tensors = [torch.empty(1 << 20, device=f"cuda:{index}").repeat(index + 1) for index in map(int, sys.argv[1:])]
    whyoom.stop()  # The recorder asks the driver about each GPU as it stops, if not before.
    has_context = torch._C._cuda_hasPrimaryContext
    peaks = {f"cuda:{index}": torch.cuda.max_memory_allocated(int(index)) for index in sys.argv[1:]}
    print(json.dumps({"contexts": [has_context(0), has_context(1)], "peaks": peaks}))
"""


@pytest.mark.cuda
@pytest.mark.parametrize(("used", "contexts"), [([0, 1], [1, 1]), ([0], [1, 0])])
def test_each_gpu_has_its_own_ledger_and_an_unused_one_gets_no_context(
    used, contexts, write, trace
):
    done = run(write(TWO_DEVICES), *used, trace=trace, cuda={"devices": 2})
    gpus = [one for one in done.report()["devices"] if one["name"] != "cpu"]
    assert {one["name"]: one["peak_allocated"] for one in gpus} == done.printed()["peaks"]
    assert done.printed()["contexts"] == contexts
    assert all(one["capacity"] == 8192 * MIB for one in gpus)


@pytest.mark.cuda
def test_one_huge_request_before_the_steps_is_not_blamed_on_the_weights(write, trace):
    script = write("""
        import contextlib

        model = torch.nn.Linear(256, 256).cuda()
        with contextlib.suppress(torch.OutOfMemoryError):
            torch.empty(2000 << 18, device="cuda")
        for _ in range(8):
            model(torch.randn(1024, 256, device="cuda")).sum().backward()
    """)
    report = run(script, trace=trace, cuda={"mb": 1024}).report()
    finding = next(it for it in report["findings"] if it["kind"] == "does-not-fit")
    assert "the one request that failed (1.95 GiB)" in finding["summary"]
    assert "arameters" not in finding["summary"]
    assert "Check its shape" in finding["fix"]
