"""Programs that are hard on hooks."""

import pytest
from harness import CPU, MIB, ask, device, problems, run, whyoom


@pytest.mark.cuda
def test_many_threads_allocate_while_another_polls(write, trace):
    script = write("""
        import json, sys, threading
        sys.setswitchinterval(1e-5)
        torch.cuda.init()
        def work(size):
            weight = torch.ones(size, device="cuda", requires_grad=True)
            for step in range(300):
                (weight * torch.ones(1 + step % 7, size, device="cuda")).sum().backward()
                torch.empty(size)
        def poll():
            while any(thread.is_alive() for thread in threads):
                torch.cuda.memory_stats(), torch.cuda.memory_snapshot(), torch.cuda.empty_cache()
        threads = [threading.Thread(target=work, args=(1000 * n,)) for n in range(1, 9)]
        for thread in threads:
            thread.start()
        poll()
        print(json.dumps([torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()]))
    """)
    done = run(script, trace=trace, cuda={})
    gpu = device(done.report(), "cuda:0")
    assert [gpu["peak_allocated"], gpu["peak_reserved"]] == done.printed()


@pytest.mark.parametrize("fallback", ["", "1"])
def test_no_look_reads_what_a_running_backward_may_free(write, trace, fallback):
    script = write("""
        from whyoom._native import backward_is_running
        weight = torch.ones(3, requires_grad=True)
        weight.register_hook(lambda _: print(backward_is_running()))
        weight.exp().sum().backward()
        print(backward_is_running())
    """)
    done = whyoom("run", "-o", trace, script, env=CPU | {"WHYOOM_FALLBACK": fallback})
    assert done.stdout.split() == ["True", "False"]


def test_a_leak_in_a_thread_is_found(write, trace):
    script = write("""
        import threading
        def train():
            weight, losses = torch.ones(1 << 16, requires_grad=True), []
            for _ in range(30):
                losses.append(weight.exp().sum())
                weight.sum().backward()
        thread = threading.Thread(target=train)
        thread.start()
        thread.join()
    """)
    assert problems(run(script, trace=trace).report())[0]["holder"] == "train(): losses[*]"


def test_a_fork_in_the_middle_of_a_step_leaves_the_trace_alone(write, trace):
    script = write("""
        import os, sys
        weight = torch.ones(100, requires_grad=True)
        for _ in range(6):
            loss = weight.exp().sum()
            if (child := os.fork()) == 0:
                torch.empty(1 << 24)
                sys.exit(5)
            loss.backward()
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 5
    """)
    whyoom("run", "-o", trace, script, env=CPU)
    report = ask("report", trace)
    assert (report["complete"], report["steps"]) == (True, 6)
    assert device(report, "cpu")["peak_allocated"] < MIB


@pytest.mark.cuda
def test_recording_starts_and_stops_many_times(write, tmp_path):
    script = write("""
        import json, os, sys, whyoom
        def open_files_and_threads():
            return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))
        peaks, counts = [], []
        for size in range(1, 9):
            whyoom.start(f"{sys.argv[1]}/{size}.whyoom")
            torch.empty(size << 17, device="cuda")
            peaks.append(json.loads(whyoom.stop().text("json"))["devices"][0]["peak_requested"])
            counts.append(open_files_and_threads())
        print(json.dumps([peaks, len(set(counts))]))
    """)
    assert run(script, tmp_path, cuda={}).printed() == [[size << 19 for size in range(1, 9)], 1]


def test_deep_recursion_reaches_the_same_depth(write, trace):
    script = write("""
        import sys
        sys.setrecursionlimit(3000)
        def descend(depth):
            tensor = torch.ones(100)
            try:
                return descend(depth + 1)
            except RecursionError:
                return depth
        print(descend(0))
    """)
    done = run(script, trace=trace)
    assert done.printed() == run(script).printed() > 2900
    assert device(done.report(), "cpu")["peak_allocated"] >= 400 * done.printed()


def test_generated_code_is_told_apart_though_its_addresses_repeat(write, trace):
    script = write("""
        kept = []
        for number in range(1, 2001):
            source = "\\n" * number + f"kept.append(torch.empty({1 << 20 if number == 1777 else 1}))"
            exec(compile(source, "generated.py", "exec"))
    """)
    largest = device(run(script, trace=trace).report(), "cpu")["peak_sites"][0]
    assert (largest["file"], largest["line"]) == ("generated.py", 1778)


def test_odd_paths_and_tensors_that_outlive_the_interpreter(write, tmp_path):
    source = """
        import threading, time
        class Late:
            def __del__(self, ones=torch.ones):
                ones(5)
        def forever():
            kept = torch.ones(1 << 18)
            time.sleep(1000)
        late, kept = Late(), torch.ones(1 << 18, requires_grad=True).exp()
        threading.Thread(target=forever, daemon=True).start()
        time.sleep(0.1)
    """
    script, trace = write(source, "模型 \udcff/trainé.py"), tmp_path / "模型 \udcff/é.whyoom"
    whyoom("run", "-o", trace, script, env=CPU, errors="replace")
    report = ask("report", trace)
    assert (report["complete"], device(report, "cpu")["allocated_at_end"]) == (True, 3 * MIB)
