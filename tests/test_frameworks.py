"""The ways in which people run PyTorch: its API, launchers, loaders, compilers and trainers."""

import socket

import pytest
from harness import CPU, PROGRAMS, ask, device, marked_lines, problems, run, whyoom


def test_the_python_api(write, tmp_path):
    script = write("""
        import json, os, sys, whyoom
        os.chdir(sys.argv[1])
        whyoom.mark("ignored")
        with whyoom.record("run.whyoom", capacity="1GiB") as recording:
            kept = []
            for _ in range(20):
                kept.append(torch.ones(1 << 18))
            whyoom.mark("validation")
        recording.report()
        whyoom.start()
        try:
            whyoom.start()
        except RuntimeError as error:
            print(error)
        print(json.dumps([whyoom.stop().path.name, recording.findings()[0]["full_at"]["step"]]))
    """)
    done = run(script, tmp_path)
    assert "`kept[*]`" in done.output and "already recording" in done.output
    assert done.printed() == ["run-2.whyoom", 1024]
    assert ask("report", tmp_path / "run.whyoom")["marks"] == ["validation"]


@pytest.mark.parametrize("launcher", ["torchrun", "spawn"])
def test_each_rank_has_a_trace_and_the_one_that_differs_is_named(launcher, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-port", port]
    env = CPU | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
    (tmp_path / "job.rank2.whyoom").write_text("of an earlier run")
    program = [*(torchrun if launcher == "torchrun" else []), PROGRAMS / "two_ranks.py"]
    done = whyoom("run", "-o", tmp_path / "job.whyoom", *program, env=env)
    assert "Rank 1 differs from the others" in done.stderr
    report = ask("report", *tmp_path.iterdir())
    assert {rank["rank"]: rank["verdict"] for rank in report["ranks"]} == {
        0: "healthy",
        1: "problem",
    }
    assert (report["differing_rank"], report["findings"][0]["holder"]) == (1, "train(): outputs[*]")


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_loader_workers_neither_hang_nor_write(method, write, tmp_path):
    script = write(f"""
        if __name__ == "__main__":
            model = torch.nn.Linear(64, 1)
            loader = torch.utils.data.DataLoader(
                torch.randn(320, 64), 16, num_workers=2, multiprocessing_context={method!r}, persistent_workers=True
            )
            for epoch in range(2):
                for batch in loader:
                    model(batch).sum().backward()
    """)
    whyoom("run", script, cwd=tmp_path, env=CPU)
    (trace,) = tmp_path.glob("*.whyoom")
    report = ask("report", trace)
    assert (report["complete"], report["steps"], report["batch_size"]) == (True, 40, 16)


@pytest.mark.parametrize(
    ("name", "holder"), [("with_lightning", "outputs[*]"), ("with_trainer", "seen[*]")]
)
def test_a_framework_shows_the_users_own_line(name, holder, trace, tmp_path):
    script = PROGRAMS / f"{name}.py"
    report = run(script, tmp_path, trace=trace).report()
    (finding,) = problems(report)
    assert finding["holder"].endswith(holder)
    assert finding["locations"][0]["line"] in marked_lines(script)
    assert {at["file"] for at in finding["locations"]} == {str(script)}
    assert (report["training_steps"], report["batch_size"]) == (24, 8)


def test_compile_makes_the_same_graphs(write, trace):
    script = write("""
        import json
        graphs = []
        def backend(graph, inputs):
            graphs.append(len(graph.graph.nodes))
            return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(64, 2048), torch.nn.GELU(), torch.nn.Linear(2048, 1))
        @torch.compile(backend=backend)
        def step(batch):
            loss = model(batch).square().mean()
            loss.backward()
            return loss.detach()
        for _ in range(12):
            last = step(torch.randn(256, 64)).item()
        print(json.dumps([graphs, last]))
    """)
    done = run(script, trace=trace)
    assert done.printed() == run(script).printed()
    assert (done.report()["steps"], problems(done.report())) == (12, [])


def test_the_programs_own_profiler_sees_the_same(write, trace):
    script = write("""
        import json
        model = torch.nn.Linear(64, 64)
        with torch.profiler.profile(profile_memory=True, record_shapes=True) as profiler:
            for _ in range(10):
                model(torch.randn(32, 64)).sum().backward()
        rows = profiler.key_averages()
        print(json.dumps({row.key: [row.count, row.self_cpu_memory_usage] for row in rows}))
    """)
    done = run(script, trace=trace)
    assert done.printed() == run(script).printed()
    assert done.printed()["aten::addmm"] == [10, 10 * 32 * 64 * 4]


@pytest.mark.cuda
def test_the_programs_own_memory_history_still_works(write, trace):
    script = write("""
        torch.cuda.memory._record_memory_history()
        torch.empty(1000, device="cuda")
        seen = [entry["action"] for entry in torch.cuda.memory._snapshot()["device_traces"][0]]
        torch.cuda.memory._record_memory_history(enabled=None)
        torch.empty(1 << 20, device="cuda")
        print(seen.count("alloc"))
    """)
    done = run(script, trace=trace, cuda={})
    assert (done.printed(), device(done.report(), "cuda:0")["peak_allocated"]) == (1, 4 << 20)
