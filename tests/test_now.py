"""`whyoom.now()`: what is alive after the crash, with no recording. Each claim is tried."""

import os
import re

import agreement
import pytest
import virtual_gpu
from harness import MIB, ask, device, problems, run, whyoom

CELLS = """
import gc, torch
model = torch.nn.Sequential(*[m for _ in range(4) for m in (torch.nn.Linear(2048, 2048), torch.nn.GELU())]).cuda()
optimizer, predictions = torch.optim.AdamW(model.parameters()), []
model(torch.randn(8, 2048, device="cuda")).sum().backward(); optimizer.step()
---
for _ in range(6):
    last = model(torch.randn(2048, 2048, device="cuda"))
    predictions.append(last)
---
torch.empty(30 << 20, device="cuda")
---
def attempt():
    first = torch.empty(100 << 20, device="cuda")
    return first, torch.empty(1 << 30, device="cuda")
attempt()
---
class Node: pass
gc.disable(); node = Node(); node.me, node.data = node, torch.empty(20 << 20, device="cuda"); del node
import whyoom
before = torch.cuda.memory_stats()
---
%whyoom
---
print(torch.cuda.memory_stats() == before)
"""


@pytest.mark.cuda
def test_in_a_kernel_the_last_cell_frees_what_it_says(tmp_path):
    import nbclient
    import nbformat

    notebook = nbformat.v4.new_notebook()
    client = nbclient.NotebookClient(notebook, allow_errors=True, timeout=120)

    def execute(source):
        notebook.cells.append(cell := nbformat.v4.new_code_cell(source.strip()))
        client.execute_cell(cell, len(notebook.cells) - 1)
        return "".join(output.get("text", "") for output in cell.outputs)

    def allocated():
        return int(execute("print(torch.cuda.memory_allocated())"))

    with client.setup_kernel(cwd=tmp_path, env=os.environ | virtual_gpu.environment(mb=4096)):
        *_, text, unchanged = map(execute, CELLS.split("---"))
        report = ask("report", tmp_path / "now.whyoom")
        gpu = device(report, "cuda:0")
        assert (unchanged, gpu["allocated_at_end"]) == ("True\n", allocated())
        kept = {(one["holder"], one["what"]): one for one in gpu["kept"]}
        assert kept["model", "parameters"]["bytes"] == 4 * 4 * (2048 * 2048 + 2048)
        assert kept["last", "tensors and their graphs"]["to_free"] == "del last; del predictions"
        assert ("Out[3]", "a cell's result") in kept and len(kept) == 8
        assert "Cell In[2]:3" in text
        before, cell = allocated(), text[text.index("\nimport whyoom\n") :]
        execute(cell)
        [said] = agreement.sizes(re.search(r"This frees about \S+ \w+", text)[0])
        # The cell also frees what is too small to be a finding of its own.
        assert said * 0.99 <= before - allocated() <= 1.1 * said
        left = [one for one in kept.values() if one["holder"] in ("model", "optimizer", "last")]
        assert allocated() == pytest.approx(sum(one["bytes"] for one in left), abs=MIB)
        execute("del model, optimizer, last")
        assert allocated() < MIB
    assert [one["kind"] for one in problems(report)] == ["graph-retained", "carry-over"]
    whyoom("share", tmp_path / "now.whyoom", "-o", tmp_path / "post.md")
    assert device(ask("report", tmp_path / "post.md"), "cuda:0")["kept"] == gpu["kept"]


def test_beside_a_million_objects_it_finds_the_tensors_and_keeps_none(write, trace):
    script = write(f"""
        import weakref, whyoom
        class Row: pass
        rows = [[Row() for _ in range(1000)] for _ in range(1000)]
        table = torch.ones(1 << 22)
        watch = weakref.ref(table)
        whyoom.now({str(trace)!r}).report()
        del table
        print(int(watch() is None))
    """)
    done = run(script)
    assert done.printed() == 1
    assert re.search(r"`table` +tensors +16.0 MiB +`del table`", done.output)


def test_the_cell_deletes_only_what_keeps_the_graphs(write, trace):
    script = write(f"""
        import types, whyoom
        model = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.Tanh())
        review = types.SimpleNamespace(model=model, outputs=[model(torch.ones(4096, 512)) for _ in range(5)])
        trainer = types.SimpleNamespace(model=model, last=review.outputs[-1], head=torch.nn.Linear(8, 8))
        whyoom.now({str(trace)!r}).report()
    """)
    cell = run(script).output.split("import whyoom\n")[1]
    assert cell.split() == ["review.outputs.clear()", "whyoom.release()"]
