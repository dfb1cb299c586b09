"""The benchmark's arithmetic, on streams whose true timing is known."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline.server.bench.client import BenchError, Drafting, Recording, Reply, read_reply
from paceline.server.bench.workload import Workload, figures, medians

PREFILL, ROUND = 0.25, 0.01


def event(**fields):
    return f"data: {json.dumps(fields)}\n\n".encode()


def chunk(tokens, finish_reason=None):
    return event(choices=[{"text": "", "token_ids": [7] * tokens, "finish_reason": finish_reason}])


def stream(rounds, rounds_per_chunk=1):
    """One token from prefill, then rounds that yield these numbers of tokens."""
    reads = [(0.1, b": keep-alive\n\n"), (PREFILL, chunk(1))]
    for start in range(0, len(rounds), rounds_per_chunk):
        group = rounds[start : start + rounds_per_chunk]
        reads.append((PREFILL + ROUND * (start + len(group)), chunk(sum(group))))
    return Recording(0.0, [*reads, (99.0, chunk(0, "length") + b"data: [DONE]\n\n")])


def single(recording, drafting):
    return figures(Workload.parse("2k"), [read_reply(recording)], drafting)


@pytest.mark.parametrize(
    ("spec", "shape"),
    [
        ("2k", (1, 1, 2048, 128)),
        ("32K", (1, 1, 32768, 128)),
        ("500:1", (1, 1, 500, 1)),
        ("64x", (64, 128, 1024, 256)),
        ("8x4k:32", (8, 16, 4096, 32)),
        ("1x", (1, 2, 1024, 256)),
    ],
)
def test_workloads(spec, shape):
    assert Workload.parse(spec)[1:] == shape


@pytest.mark.parametrize("spec", ["", "x", "0x", "k", "2k:0", ":5", "8x8x", "-1", "99999x"])
def test_bad_workloads(spec):
    with pytest.raises(ValueError):
        Workload.parse(spec)


def test_prompts_are_fresh_and_in_the_vocabulary():
    prompts = [body["prompt"] for _ in range(2) for body in Workload.parse("2x64").bodies(300, {})]
    assert len({tuple(prompt) for prompt in prompts}) == 8
    assert all(len(prompt) == 64 and max(prompt) < 300 for prompt in prompts)


@given(st.lists(st.integers(1, 8), min_size=2, max_size=60), st.integers(1, 5), st.booleans())
def test_round_time_is_true_however_rounds_share_chunks(rounds, rounds_per_chunk, always_drafts):
    drafted = len(rounds) if always_drafts else sum(tokens > 1 for tokens in rounds)
    found = single(stream(rounds, rounds_per_chunk), Drafting(drafted, sum(rounds) - len(rounds)))
    assert found["round_ms"] == pytest.approx(1e3 * ROUND)
    assert found["tokens_per_round"] == pytest.approx(sum(rounds) / len(rounds))
    assert found["decode_tok_s"] == pytest.approx(sum(rounds) / (ROUND * len(rounds)))
    assert found["prefill_tok_s"] == pytest.approx(2048 / PREFILL)


def test_accepted_tokens_that_max_tokens_cut_off_do_not_shorten_the_count():
    assert single(stream([1, 4, 4, 1]), Drafting(rounds=3, accepted=9))["round_ms"] == pytest.approx(10)


def test_a_chunk_for_each_token_is_not_a_round_for_each():
    reads = [(PREFILL, chunk(1))] + [(PREFILL + ROUND * (1 + i // 3), chunk(1)) for i in range(30)]
    found = single(Recording(0.0, [*reads, (9.0, chunk(0, "length"))]), Drafting(rounds=10, accepted=20))
    assert found["round_ms"] == pytest.approx(10)


@pytest.mark.parametrize("drafting", [None, Drafting(rounds=5000, accepted=9000)])
def test_chunks_stand_in_for_counters_that_are_missing_or_shared(drafting):
    assert single(stream([3] * 10), drafting)["tokens_per_round"] == 3


def test_prefill_alone_has_no_decode_figures():
    assert set(single(stream([]), None)) == {"ttft_ms", "prefill_tok_s"}


def test_streams():
    replies = [Reply(0.0, [1.0, 1.5, 2.0], 3, 1), Reply(0.0, [2.0, 2.5, 4.0], 3, 1), Reply(2.0, [2.5, 3.0, 3.5], 3, 1)]
    found = figures(Workload.parse("2x"), replies, None)
    assert (found["output_tok_s"], found["ttft_ms"], found["longest_gap_ms"]) == (9 / 4, 1000, 1500)


def test_repeats_keep_the_median_but_the_longest_gap():
    runs = [{"ttft_ms": value, "longest_gap_ms": value} for value in (1, 2, 9)]
    assert medians(runs) == {"ttft_ms": 2, "longest_gap_ms": 9}


@given(st.integers(1, 40), st.sampled_from([b"\n", b"\r\n"]))
def test_events_may_be_split_anywhere(size, newline):
    whole = stream([2, 1, 3])
    pieces = [(at, data.replace(b"\n", newline)) for at, data in whole.reads]
    reads = [(at, data[i : i + size]) for at, data in pieces for i in range(0, len(data), size)]
    assert read_reply(Recording(0.0, reads)) == read_reply(whole)


def test_a_server_without_token_ids_is_counted_by_its_usage():
    reads = [(at, event(choices=[{"text": "ab"}])) for at in (1.0, 2.0, 3.0)]
    reads.append((4.0, event(choices=[{"text": "", "finish_reason": "length"}], usage={"completion_tokens": 9})))
    assert single(Recording(0.0, reads), None)["decode_tok_s"] == 4


@pytest.mark.parametrize("ending", [b"", chunk(0, "error"), chunk(0, "abort"), event(error={"message": "NaN"})])
def test_a_broken_stream_gives_no_figures(ending):
    with pytest.raises(BenchError):
        read_reply(Recording(0.0, [(1.0, chunk(1)), (2.0, chunk(1)), (3.0, ending)]))
