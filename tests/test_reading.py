"""Steps, roles and axes of programs that are not a plain loop, against the programs' own counts."""

import pytest
from harness import ask, device, problems, run, whyoom


def test_a_closures_calls_are_one_step_and_its_forward_pass_saves_activations(write, trace):
    script = write("""
        model = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))
        optimizer, data = torch.optim.LBFGS(model.parameters(), max_iter=4), torch.randn(5000, 8)
        def closure():
            optimizer.zero_grad()
            loss = (model(data) - data[:, :1].sin()).square().mean()
            loss.backward()
            return loss
        for _ in range(6):
            optimizer.step(closure)
    """)
    report = run(script, trace=trace).report()
    assert (report["steps"], report["optimizer_steps"], problems(report)) == (6, 6, [])
    assert device(report, "cpu")["peak_breakdown"]["saved_activations"] >= 5000 * 64 * 4


def test_a_time_first_models_batch_is_its_second_dimension(write, trace):
    script = write("""
        model = torch.nn.LSTM(16, 32)
        for step in range(8):
            model(torch.randn(50 + step, 6, 16))[0].sum().backward()
    """)
    report = run(script, trace=trace).report()
    assert report["batch_size"] == 6
    assert report["axes"] == {
        "input": [57, 6, 16],
        "batch": 1,
        "length": [0],
        "length_varies": True,
    }


def test_generate_has_a_prefill_decode_steps_and_a_cache(write, trace):
    script = write("""
        from transformers import LlamaConfig, LlamaForCausalLM
        config = LlamaConfig(
            vocab_size=64, hidden_size=64, intermediate_size=32, num_hidden_layers=12, num_attention_heads=4
        )
        prompt = torch.randint(3, 64, (2, 100))
        LlamaForCausalLM(config).eval().generate(prompt, min_new_tokens=9, max_new_tokens=9)
    """)
    report = run(script, trace=trace).report()
    assert (report["prefill_steps"], report["decode_steps"], problems(report)) == (1, 8, [])
    cache = 2 * 12 * 2 * 100 * 64 * 4
    assert device(report, "cpu")["peak_breakdown"]["kv_cache"] == pytest.approx(cache, rel=0.1)


def test_frozen_parameters_and_state_from_before_the_recording_have_their_roles(write, trace):
    script = write(f"""
        import whyoom
        model = torch.nn.Sequential(torch.nn.Linear(500, 500, bias=False), torch.nn.Linear(500, 100, bias=False))
        model[0].requires_grad_(False)
        optimizer = torch.optim.Adam(model[1].parameters())
        def train():
            for _ in range(6):
                model(torch.randn(4, 500)).sum().backward()
                optimizer.step()
        train()
        with whyoom.record({str(trace)!r}):
            train()
    """)
    run(script)
    cpu = device(ask("report", trace), "cpu")
    assert (cpu["peak_parameters"]["frozen"], cpu["peak_parameters"]["trainable"]) == (
        10**6,
        200000,
    )
    assert cpu["peak_breakdown"]["optimizer_state"] == pytest.approx(400000, abs=8)


def test_weights_that_are_mapped_from_a_file_are_said_to_be_missing(write, trace):
    script = write(f"""
        model = torch.nn.Linear(512, 512, bias=False)
        torch.save(model.state_dict(), "{trace}.pt")
        model.load_state_dict(torch.load("{trace}.pt", mmap=True), assign=True)
        for _ in range(6):
            model(torch.randn(4, 512)).sum().backward()
    """)
    assert (
        "1.00 MiB of weights is in no figure"
        in whyoom("report", run(script, trace=trace).trace).stdout
    )


@pytest.mark.cuda
def test_a_healthy_snapshot_is_healthy_at_every_length(write, tmp_path):
    script = write(f"""
        layers = torch.nn.ModuleList(torch.nn.Linear(512, 512) for _ in range(12)).cuda()
        class Net(torch.nn.Module):
            def forward(self, x):
                for layer in layers:
                    x = x + layer(x).relu()
                return x
        model, optimizer = Net(), torch.optim.AdamW(layers.parameters())
        torch.cuda.memory._record_memory_history(stacks="python")
        for step in range(1, 11):
            model(torch.randn(4800, 512, device="cuda")).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            torch.cuda.memory._dump_snapshot(f"{tmp_path}/{{step}}.pickle")
    """)
    run(script, cuda={})
    for steps in (1, 2, 3, 10):
        report = ask("report", tmp_path / f"{steps}.pickle")
        assert (report["verdict"], report["training_steps"]) == ("healthy", steps)
