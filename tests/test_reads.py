"""When tensors are last read, checked against reruns that free them there."""

import pytest
from harness import MIB, TESTS, device, problems, run

LOOP = """
    model = torch.nn.Linear(64, 64)
    table = torch.ones(1 << 21)
    for _ in range(12):
        model(torch.randn(4096, 64)).sum().backward()
        {use}
"""


@pytest.mark.parametrize("name", ["checkpoint_kept", "needless_retain_graph"])
def test_the_needed_peak_is_that_of_the_fixed_script(name, trace):
    script = TESTS / "exam/scripts" / f"{name}.py"
    before = device(run(script, trace=trace).report(), "cpu")
    after = device(run(script, "--fixed", trace=trace).report(), "cpu")
    assert before["needed"] == pytest.approx(after["peak_allocated"], rel=0.05)
    assert before["needed"] < 0.75 * before["peak_allocated"]


@pytest.mark.parametrize(
    ("use", "is_dead"),
    [
        ("pass", True),
        ("table.view(-1, 2).t().detach(); table.shape", True),
        ("table.sum()", False),
        ("torch._foreach_mul_([table], 1.0)", False),
        ("torch.cat([table[:1], table[:1]])", False),
        ("table.numpy()", False),
    ],
)
def test_a_view_is_no_read_and_a_list_or_numpy_is(use, is_dead, write, trace):
    cpu = device(run(write(LOOP.format(use=use)), trace=trace).report(), "cpu")
    dead = {one["holder"]: one["bytes"] for one in cpu["dead"]}
    assert dead.get("table") == (8 * MIB if is_dead else None)


@pytest.mark.parametrize(("sampled", "count"), [(True, 0), (False, 1)])
def test_a_buffer_without_a_limit_leaks_only_if_nothing_reads_it(sampled, count, write, trace):
    script = write(f"""
        import random
        random.seed(0)
        model, memory = torch.nn.Linear(1 << 16, 1), []
        for _ in range(80):
            memory.append(torch.randn(1 << 16))
            rows = random.choices(memory, k=4) if {sampled} else memory[-1:]
            model(sum(rows)).sum().backward()
    """)
    assert len(problems(run(script, trace=trace).report())) == count


def test_an_operator_that_first_runs_late_has_its_name(write, trace):
    script = write("""
        weight = torch.ones(100, requires_grad=True)
        for _ in range(30000):
            (weight * 2).sum().backward()
        joined = torch.cat([torch.ones(1 << 22)] * 2)
    """)
    sites = device(run(script, trace=trace).report(), "cpu")["peak_sites"]
    assert [site["op"] for site in sites[:2]] == ["aten::cat", "aten::ones"]


def test_the_recorder_leaves_no_garbage_to_keep_a_tensor_alive(write, trace):
    script = write("""
        import gc, weakref
        gc.disable()
        model, alive = torch.nn.Linear(64, 64), 0
        for _ in range(40):
            batch = torch.randn(4096, 64)
            model(batch).sum().backward()
            watch = weakref.ref(batch)
            del batch
            alive += watch() is not None
        print(alive)
    """)
    assert run(script, trace=trace).printed() == 0
