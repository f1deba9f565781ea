"""Released traces keep opening, later additions are skipped, and limits hold."""

import gzip
import json
import os
import resource

import pytest
import trace_file
from harness import TESTS, ask, whyoom
from trace_file import FACTS_DEFLATE, HEADER, SPAN_START_DEFLATE, chunk, deflate, section, varint

FIXTURES = TESTS / "fixtures"
MIB = 1 << 20
each_fixture = pytest.mark.parametrize(
    "path", sorted(FIXTURES.glob("v*/*.*")), ids=lambda path: f"{path.parent.name}-{path.stem}"
)

TOTALS = [
    "peak_allocated",
    "peak_requested",
    "peak_reserved",
    "allocated_at_end",
    "reserved_at_end",
]


def lost(old, new, path=""):
    """The keys of `old` that `new` lacks, or has with another type."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old:
            yield from lost(old[key], new[key], f"{path}.{key}") if key in new else [key]
    elif isinstance(old, list) and isinstance(new, list):
        for pair in zip(old, new, strict=False):
            yield from lost(*pair, path)
    elif None not in (old, new) and type(old) is not type(new):
        yield path


def totals(report):
    return report["events"], {
        one["name"]: [one[key] for key in TOTALS] for one in report["devices"]
    }


@each_fixture
def test_a_released_trace_keeps_its_totals_its_verdict_and_every_key(path):
    released = json.loads((path.parent / f"released/{path.stem}.json").read_text())
    now = {command: ask(command, path) for command in released}
    assert list(lost(released, now)) == []
    assert totals(now["report"]) == totals(released["report"])
    assert now["report"]["verdict"] == released["report"]["verdict"]


@each_fixture
def test_a_fixtures_report_changes_only_on_purpose(path):
    expected = FIXTURES / f"reports/{path.parent.name}-{path.stem}.txt"
    if os.environ.get("UPDATE_EXPECT"):
        expected.write_text(whyoom("report", path).stdout)
    assert whyoom("report", path).stdout == expected.read_text()


def test_unknown_chunks_and_sections_are_skipped(leaky, trace):
    newer = chunk(99, b"from the future") + chunk(
        FACTS_DEFLATE, deflate(section(varint(500) + b"?"))
    )
    known = b"".join(chunk(*one) for one in trace_file.chunks(leaky.read_bytes()))
    trace.write_bytes(HEADER + newer + known)
    assert ask("report", trace) == ask("report", leaky)


def tables(texts=b"\0", stacks=b"\0"):
    body = b"\0" + texts + b"\0" + stacks + b"\0\0"
    return HEADER + chunk(FACTS_DEFLATE, deflate(section(body)))


def nested(content, depth):
    return nested(gzip.compress(content), depth - 1) if depth else content


PAST_A_LIMIT = {
    "unpacked names": lambda: HEADER + chunk(FACTS_DEFLATE, deflate(bytes(16 * MIB))) * 500,
    "an unpacked span": lambda: (
        HEADER + chunk(SPAN_START_DEFLATE, b"\0\1" + deflate(bytes(300 * MIB)))
    ),
    "an unpacked file": lambda: gzip.compress(bytes(16 * MIB)) * 500,
    "a name": lambda: tables(texts=b"\1" + section(b"x" * MIB)),
    "a section of facts": lambda: tables(texts=varint(100 * MIB) + bytes(100 * MIB)),
    "entries in a table": lambda: tables(texts=varint(15 * MIB) + bytes(15 * MIB)),
    "frames in a stack": lambda: tables(
        stacks=varint(999) + b"".join(varint(n) + b"\0" for n in range(999))
    ),
    "events": lambda: HEADER + chunk(SPAN_START_DEFLATE, b"\0" + varint(1 << 60)),
    "archives inside": lambda: nested(b"{}", 20),
    "objects in a pickle": lambda: gzip.compress(b"\x80\x02]" + b"]a" * (50 * MIB), 1),
    "values in a pickle": lambda: gzip.compress(b"\x80\x02" + b"]" * (100 * MIB), 1),
}


@pytest.mark.parametrize("limit", PAST_A_LIMIT)
def test_input_past_a_limit_is_refused_under_a_memory_cap(limit, trace):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (1536 * MIB, 1536 * MIB))

    trace.write_bytes(PAST_A_LIMIT[limit]())
    error = whyoom("report", trace, status=2, preexec_fn=cap).stderr
    assert "past the limit" in error and limit in error


def test_a_huge_file_is_refused_unread(trace):
    with trace.open("wb") as file:
        file.truncate(1 << 36)
    assert "past the limit of 1.00 GiB" in whyoom("report", trace, status=2).stderr


def test_a_huge_trace_opens_as_far_as_the_limit(leaky, trace):
    trace.write_bytes(leaky.read_bytes())
    with trace.open("ab") as file:
        file.truncate(1 << 36)
    assert "past the limit of 1.00 GiB, so only its start" in whyoom("report", trace).stdout


def test_a_trace_with_too_many_facts_opens_without_the_later_ones(leaky, trace):
    call_of_many_inputs = varint(17) + b"\0" + varint(1_000_000) + bytes(3_000_000)
    trace.write_bytes(
        leaky.read_bytes() + chunk(FACTS_DEFLATE, deflate(section(call_of_many_inputs) * 5))
    )
    assert "past the limit of 4,000,000 facts" in whyoom("report", trace).stdout
