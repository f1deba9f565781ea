"""A rehearsal cuts a DataLoader's epoch short, runs its largest batch, and reaches what follows."""

from dataclasses import dataclass

import pytest
import torch
from harness import ask, device, printed, problems, rehearse, run, unwrapped, whyoom
from whyoom._virtual.batches import Batches

pytestmark = pytest.mark.cuda

SET_UP = """
    import json, sys
    from torch.nn.utils.rnn import pad_sequence
    from torch.utils.data import DataLoader

    model = torch.nn.Sequential(torch.nn.Embedding(9000, 1024), torch.nn.Linear(1024, 9000)).cuda()
    optimizer = torch.optim.AdamW(model.parameters())

    def loader(lengths, **options):
        rows = [torch.ones(length, dtype=torch.long) for length in lengths]
        return DataLoader(rows, 4, collate_fn=lambda it: pad_sequence(it, True), **options)

    def loss(ids):
        return torch.nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.flatten())
"""


@pytest.mark.parametrize(("workers", "accumulated"), [(0, 1), (1, 4)])
def test_the_one_long_row_sets_the_peak_as_in_a_whole_epoch(workers, accumulated, write, trace):
    script = write(f"""{SET_UP}
    lengths = [2000 if row == 301 else 100 + row * 7 % 90 for row in range(400)]
    for step, ids in enumerate(loader(lengths, num_workers={workers}), 1):
        loss(ids.cuda()).backward()
        if step % {accumulated} == 0:
            optimizer.step()
            optimizer.zero_grad()
    print(json.dumps(torch.cuda.max_memory_allocated()))
    """)
    done = rehearse(trace, script)
    assert printed(done) == pytest.approx(run(script, cuda={}).printed(), rel=0.01)
    (loop,) = ask("report", trace)["rehearsal"]["short_loops"]
    assert (loop["rows_seen"], loop["largest"]) == (400, [4, 2000]) and loop["batches_run"] < 40
    assert "looked at all 400 rows" in unwrapped(done.stderr)


def test_validation_and_saving_are_reached_and_only_they_are_said_to_fit(write, trace):
    script = write(f"""{SET_UP}
    class Endless(torch.utils.data.Dataset):
        def __len__(self):
            return 10**6
        def __getitem__(self, row):
            return torch.ones(3000 if row == 10**6 - 1 else 50, dtype=torch.long)

    words = sum(ids.numel() for ids in loader([10] * 4000))
    for epoch in range(2):
        for ids in loader([100] * 4000):
            loss(ids.cuda()).backward()
            optimizer.step()
        with torch.no_grad():
            for ids in DataLoader(Endless(), 8, collate_fn=lambda it: pad_sequence(it, True)):
                loss(ids.cuda())
    torch.save(model.state_dict(), "model.pt")
    print(words)
    """)
    done = rehearse(trace, script, cwd=script.parent)
    report, said = ask("report", trace), unwrapped(done.stderr)
    assert printed(done) == 40_000, "a loop with no model runs whole"
    assert "it fits as far as it got, which was training, evaluation and saving" in said
    assert "of 1,000,000 rows" in said and "One of the others may be larger" in said
    assert device(report, "cuda:0")["peak_allocated"] > 2 * 8 * 3000 * 9000 * 4


def test_validation_that_keeps_its_results_is_not_cut_before_it_runs_out(write, trace):
    script = write(f"""{SET_UP}
    for ids in loader([100] * 400):
        loss(ids.cuda()).backward()
        optimizer.step()
    with torch.no_grad():
        logits = [model(ids.cuda()) for ids in loader([100] * 100_000)]
    """)
    assert "OutOfMemoryError" in rehearse(trace, "--capacity", "3GiB", script, status=1).stderr


def test_a_small_leak_is_found_among_batches_that_vary_more(write, trace):
    script = write(f"""{SET_UP}
    kept = []
    for ids in loader([100 + row * 37 % 400 for row in range(4000)]):
        loss(ids.cuda()).backward()
        optimizer.step()
        kept.append(torch.zeros(2 << 20, device="cuda"))
    """)
    rehearse(trace, script)
    assert [one["holder"] for one in problems(ask("report", trace))] == ["kept[*]"]


def test_a_failure_that_the_short_epoch_may_have_caused_is_not_the_programs(write, trace):
    script = write(f"""{SET_UP}
    steps = 0
    for ids in loader([100] * 400):
        loss(ids.cuda()).backward()
        optimizer.step()
        steps += 1
    if steps < 100:
        raise type("AcmeError", (Exception,), {{}})
    """)
    assert "then failed with `AcmeError`" in unwrapped(rehearse(trace, script).stderr)
    report = ask("report", trace)
    assert (report["verdict"], device(report, "cuda:0")["demand"]) == ("unknown", None)
    whyoom("share", trace, "--anonymize", "-o", trace.with_suffix(".md"))
    assert "Acme" not in trace.with_suffix(".md").read_text()


def test_a_failure_at_the_largest_batch_is_the_programs(write, trace):
    script = write(f"""{SET_UP}
    for ids in loader([100] * 399 + [600]):
        assert ids.shape[1] <= 512
        loss(ids.cuda()).backward()
        optimizer.step()
    """)
    assert "whether it fits is unknown" in unwrapped(rehearse(trace, script, status=1).stderr)


def test_zipped_loaders_and_later_epochs_give_their_largest_batches_too(write, trace):
    script = write(f"""{SET_UP}
    lengths, longest = [50] * 400, []
    for long_row in (300, 900):
        lengths[333], seen = long_row, []
        for step, (ids, more) in enumerate(zip(loader([50] * 400), loader(lengths)), 1):
            (loss(ids.cuda()) + loss(more.cuda())).backward()
            seen.append(more.shape[1])
            if step % 2 == 0:
                optimizer.step()
        longest.append(max(seen))
    print(longest)
    """)
    assert printed(rehearse(trace, script)) == [300, 900]


def test_an_epoch_from_an_endless_iterator_ends_like_any_other(write, trace):
    script = write(f"""{SET_UP}
    class Repeating(DataLoader):
        def __init__(self, rows):
            super().__init__(rows, batch_sampler=iter(lambda: [0, 1], None))
            self.endless = super().__iter__()
        def __iter__(self):
            for _ in range(1000):
                yield next(self.endless)

    batches, counts = Repeating([torch.ones(100, dtype=torch.long)] * 2), [0, 0]
    for epoch in range(2):
        for ids in batches:
            loss(ids.cuda()).backward()
            optimizer.step()
            counts[epoch] += 1
    print(counts)
    """)
    assert all(0 < count < 20 for count in printed(rehearse(trace, script)))


def test_trainers_that_count_steps_validate_after_a_short_epoch(write, trace):
    script = write("""
        import lightning, transformers
        from torch.utils.data import DataLoader
        rows, validated = [{"x": torch.ones(64), "labels": torch.ones(1)}] * 4000, set()

        class Net(lightning.LightningModule):
            def __init__(self, name):
                super().__init__()
                self.name, self.layer = name, torch.nn.Linear(64, 1)
            def forward(self, x, labels):
                validated.update([] if self.training else [self.name])
                return {"loss": (self.layer(x) - labels).mean()}
            def training_step(self, batch):
                return self(**batch)
            def validation_step(self, batch):
                self(**batch)
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters())

        arguments = transformers.TrainingArguments(eval_strategy="steps", eval_steps=400, num_train_epochs=1)
        transformers.Trainer(Net("Trainer"), arguments, train_dataset=rows, eval_dataset=rows[:8]).train()
        trainer = lightning.Trainer(max_epochs=1, num_sanity_val_steps=0, logger=False)
        trainer.fit(Net("Lightning"), DataLoader(rows, 8), DataLoader(rows[:8], 8))
        assert validated == {"Trainer", "Lightning"} and trainer.global_step < 50
        print("validated")
    """)
    assert rehearse(trace, script, cwd=script.parent).stdout.splitlines()[-1] == "validated"


def largest_of(*all_batches):
    batches = Batches()
    for batch in all_batches:
        batches.add(batch, is_run=True)
    return batches, [one.batch for one in batches.take_largest()]


def test_each_field_has_its_own_largest_batch():
    def batch(frames, labels):
        return {"audio": torch.empty(2, frames), "labels": torch.empty(2, labels)}

    _, largest = largest_of(batch(500, 9), batch(900, 5), batch(400, 80), batch(600, 7))
    assert [(one["audio"].shape[1], one["labels"].shape[1]) for one in largest] == [
        (900, 5),
        (400, 80),
    ]


def test_the_worst_batch_may_be_worst_only_in_its_square_or_under_its_padding():
    _, largest = largest_of(*(torch.empty(one) for one in [(600, 64), (32, 1024), (1, 1100)]))
    assert (32, 1024) in [one.shape for one in largest]

    @dataclass(slots=True)
    class Batch:
        mask: torch.Tensor

    _, largest = largest_of(*(Batch(torch.arange(99)[None] < length) for length in (5, 70, 6)))
    assert 70 in [one.mask.sum() for one in largest]


def test_images_count_as_padded_to_one_size():
    def batch(*sides):
        return [torch.empty(3, *one) for one in sides], [{"id": 1}] * len(sides)

    _, largest = largest_of(batch((60, 60), (60, 60)), batch((70, 10), (10, 70)))
    assert [image.shape[1:] for image in largest[0][0]] == [(70, 10), (10, 70)]


def test_a_short_last_batch_is_no_variation_and_a_changed_batch_is_kept_as_it_was():
    assert not largest_of(torch.empty(8, 5), torch.empty(8, 5), torch.empty(3, 5))[0].sizes_vary
    batches, first = Batches(), {"ids": torch.empty(1, 9), "text": ["long"]}
    batches.add(first, is_run=True)
    first.pop("ids").unsqueeze_(0)
    for _ in range(2):
        batches.add({"ids": torch.empty(1, 2), "text": ["a"]}, is_run=True)
    assert [one.batch["ids"].shape for one in batches.take_largest()] == [(1, 9)]
