"""A rehearsal skips the middle of `generate`, and gets the peak of one that skips nothing."""

import pytest
from harness import PROGRAMS, ask, printed, problems, rehearse, run

pytestmark = pytest.mark.cuda


def test_skipped_tokens_change_no_peak_and_no_length(trace):
    script = PROGRAMS / "generating.py"
    whole = printed(rehearse(trace, "--steps", "all", script, 60))
    skipped = printed(rehearse(trace, script, 60))
    for name, truth in whole.items():
        assert skipped[name]["shape"] == truth["shape"], name
        assert skipped[name]["peak"] == pytest.approx(truth["peak"], rel=0.005), name
        assert truth["calls"] >= 50
    decoded_whole = {name for name, one in skipped.items() if one["calls"] > 10}
    assert decoded_whole == {"beams", "guided", "own_criterion", "scores"}


def test_a_long_answer_is_a_cache_and_no_leak(trace):
    done = rehearse(trace, PROGRAMS / "generating.py", 30_000, "greedy")
    assert printed(done)["greedy"]["shape"] == [4, 30_020]
    report = ask("report", trace)
    assert not problems(report) and report["rehearsal"]["reached"] == ["generation"]
    assert report["devices"][0]["kv_cache_per_token"] == pytest.approx(
        4 * 2 * 2 * 512 * 4, rel=0.01
    )


def test_a_full_sliding_window_does_not_grow(trace):
    short, long = (
        printed(rehearse(trace, PROGRAMS / "generating.py", tokens, "window"))["window"]["peak"]
        for tokens in (100, 20_000)
    )
    ids_and_masks = 6 * 4 * 20_000 * 8
    assert short <= long < short + ids_and_masks


def test_a_cache_that_outgrows_the_card_in_the_skipped_tokens_is_no_spike(trace):
    options = "--capacity", "2GiB", PROGRAMS / "generating.py", 50_000, "greedy"
    rehearse(trace, *options, status=1)
    report = ask("report", trace)
    assert [one["kind"] for one in problems(report)] == ["does-not-fit"]
    cache = report["devices"][0]["peak_breakdown"]["kv_cache"]
    assert cache == pytest.approx(50_020 * 4 * 2 * 2 * 512 * 4, rel=0.3)


def test_a_cache_that_the_model_returns_as_a_tuple_is_no_leak(write, trace):
    script = write("""
        class Decoder(torch.nn.Linear):
            def forward(self, token, past):
                keys, values = super().forward(token).chunk(2, -1)
                keys, values = torch.cat([past[0], keys], 1), torch.cat([past[1], values], 1)
                return token @ keys.mT @ values, (keys, values)

        model, token = Decoder(1024, 2048).cuda(), torch.ones(64, 1, 1024, device="cuda")
        past = token, token
        with torch.no_grad():
            for _ in range(40):
                token, past = model(token, past)
    """)
    report = run(script, trace=trace, cuda={}).report()
    assert report["verdict"] == "healthy" and report["decode_steps"] >= 38


def test_a_mask_on_made_up_scores_still_rules_choices_out(write, trace):
    script = write("""
        import numpy
        head, legal = torch.nn.Linear(512, 362).cuda(), (torch.arange(362) == 200).cuda()[None]
        for _ in range(3):
            scores = head(torch.randn(1, 512, device="cuda")).detach() * 2
            for masked in (scores.masked_fill(~legal, -1e9), scores + legal.float().log()):
                assert masked.log_softmax(-1).exp().multinomial(1).item() == 200
            numpy.random.choice(362, p=scores.softmax(-1)[0].cpu().numpy())
            assert torch.empty(1, 362, 512, device="cuda")[legal].shape == (1, 512)
    """)
    rehearse(trace, script)
