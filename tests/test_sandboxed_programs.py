"""A rehearsal's weights replace no checkpoint, and pass for none."""

import pytest
from harness import CPU, ask, whyoom

pytestmark = pytest.mark.cuda

BY_HAND = """
    import os, pickle, shutil, tempfile, safetensors.torch as safetensors
    model = torch.nn.Linear(8, 8).cuda()
    torch.save(model.state_dict(), "out/start.bin")
    with open("out/best.pt", "wb") as file:
        torch.save(model.state_dict(), file)
    model(torch.ones(8).cuda()).sum().backward()
    state = model.state_dict()
    torch.save(state, "out/tmp")
    os.replace("out/last.pt", "out/older.pt")
    os.rename("out/tmp", "out/last.pt")
    os.unlink("out/best.pt")
    os.link("out/last.pt", "out/best.pt")
    shutil.copy2("out/last.pt", "out/copy")
    shutil.rmtree("out/checkpoint-1")
    os.makedirs("out/partial")
    safetensors.save_file(state, "out/partial/model.safetensors")
    os.rename("out/partial", "out/checkpoint-9")
    with tempfile.NamedTemporaryFile(dir="out", delete=False) as file:
        pickle.dump(1, file)
    shutil.move(file.name, "out/config.json")
    torch.export.save(torch.export.export(torch.nn.ReLU(), (torch.ones(8),)), "out/start.bin")
    assert torch.load("out/copy").keys() == state.keys() and open("out/older.pt").read() == "real"
    assert safetensors.load_file("out/checkpoint-9/model.safetensors").keys() == state.keys()
"""
TRAINER = """
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
    model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=64, n_head=2, vocab_size=2000))
    data = [dict.fromkeys(["input_ids", "labels"], torch.arange(16))] * 24
    options = TrainingArguments(
        "out", num_train_epochs=1, save_steps=1, save_total_limit=1, eval_strategy="steps",
        eval_steps=1, load_best_model_at_end=True,
    )
    metrics = lambda it: {"rows": len(it.label_ids)}
    trainer = Trainer(model, options, train_dataset=data, eval_dataset=data, compute_metrics=metrics)
    trainer.train()
    assert trainer.evaluate()["eval_rows"] == 24
    trainer.save_model()
"""
LIGHTNING = """
    import lightning
    from lightning.pytorch import callbacks, loggers

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(512, 512)

        def training_step(self, batch):
            self.log("loss", loss := self.layer(batch).sum())
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    saver = callbacks.ModelCheckpoint("out", "last", save_last=True, enable_version_counter=False)
    trainer = lightning.Trainer(
        max_epochs=2, callbacks=[saver], logger=loggers.CSVLogger("out"), log_every_n_steps=1, devices=2
    )
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(8, 512), batch_size=2))
    Model.load_from_checkpoint(saver.best_model_path)
"""
EARLIER = [
    *("start.bin", "best.pt", "last.pt", "last.ckpt", "model.safetensors", "config.json"),
    *("checkpoint-1/model.safetensors", "checkpoint-3/trainer_state.json"),
]


@pytest.mark.parametrize(
    ("source", "gpus"),
    [(BY_HAND, 1), (TRAINER, 1), (LIGHTNING, 2)],
    ids=["torch", "trainer", "lightning"],
)
def test_the_output_folder_is_as_it_was(source, gpus, write, tmp_path):
    out = tmp_path / "out"
    for name in EARLIER:
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (out / name).write_text("real")
    options = "--gpu", "T4", "--gpus", gpus, "--steps", "all"
    done = whyoom("rehearse", *options, write(source), cwd=tmp_path, env=CPU)
    files = {str(path.relative_to(out)): path for path in out.rglob("*") if path.is_file()}
    assert {name: path.read_text() for name, path in files.items()} == dict.fromkeys(
        EARLIER, "real"
    )
    assert {path.name for path in out.glob("checkpoint-*")} == {"checkpoint-1", "checkpoint-3"}
    assert "but only in the sandbox" in " ".join(done.stderr.split())
    assert ask("report", *tmp_path.glob("train.virtual*.whyoom"))["rehearsal"]["diverted"]


def test_saving_a_large_model_fills_neither_memory_nor_disk(write, tmp_path):
    script = write("""
        import os, resource, safetensors.torch
        sizes = [(1024, 2048)] * 64 + [(8192, 8192)] * 2
        model = torch.nn.ModuleList(torch.nn.Linear(*size) for size in sizes).cuda()
        peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
        before = peak()
        torch.save(model.state_dict(), "model.pt")
        safetensors.torch.save_file(model.state_dict(), "model.safetensors")
        open("config.json", "w")
        files = [os.stat(name) for name in ("model.pt", "model.safetensors")]
        print(min(one.st_size >> 20 for one in files), max(one.st_blocks >> 11 for one in files), peak() - before)
    """)
    done = whyoom("rehearse", "--gpu", "T4", script, cwd=tmp_path, env=CPU)
    size, on_disk, in_memory = map(int, done.stdout.split())
    assert size >= 1024 and on_disk < size / 20 and in_memory < size / 10
