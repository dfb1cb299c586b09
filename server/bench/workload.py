"""What the benchmark sends, and the figures that it takes from the replies."""

import random
import re
import statistics
from itertools import pairwise
from typing import Any, NamedTuple

from paceline.server.bench.client import Drafting, Reply

MAX_STREAMS = 4096
_SPEC = re.compile(r"(?=[^:])(?:([1-9]\d*)[x×])?(?:([1-9]\d*)(k)?)?(?::([1-9]\d*))?", re.IGNORECASE)

Figures = dict[str, float]


class Workload(NamedTuple):
    name: str
    streams: int
    requests: int
    prompt_tokens: int
    output_tokens: int

    @classmethod
    def parse(cls, spec: str) -> "Workload":
        match = _SPEC.fullmatch(spec)
        if not match:
            raise ValueError(f"{spec!r} is not a workload such as 2k, 500:64, 8x or 16x4k:512")
        streams, length, kilo, output = match.groups()
        prompt = int(length) * (1024 if kilo else 1) if length else 1024
        if not streams:
            return cls(spec, 1, 1, prompt, int(output or 128))
        if int(streams) > MAX_STREAMS:
            raise ValueError(f"{spec} has more than {MAX_STREAMS} streams")
        return cls(spec, int(streams), 2 * int(streams), prompt, int(output or 256))

    @property
    def usual_repeats(self) -> int:
        """Only a brief run needs others beside it to be steady."""
        return 3 if self.requests == 1 and self.prompt_tokens <= 8192 else 1

    def bodies(self, vocab_size: int, fields: dict[str, Any]) -> list[dict[str, Any]]:
        """Unseeded, so that no prompt is in the prefix cache, even from an earlier benchmark."""
        ordinary_ids = range(min(1000, vocab_size // 4), vocab_size)  # special tokens come first
        common = {
            "max_tokens": self.output_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "return_token_ids": True,
            "stream": True,
            "stream_options": {"include_usage": True},
            **fields,
        }
        return [common | {"prompt": random.choices(ordinary_ids, k=self.prompt_tokens)} for _ in range(self.requests)]


def figures(workload: Workload, replies: list[Reply], drafting: Drafting | None) -> Figures:
    """`drafting` is what the server's counters gained during these replies."""
    found = {"ttft_ms": 1e3 * statistics.median(reply.times[0] - reply.sent for reply in replies)}
    gaps = [later - earlier for reply in replies for earlier, later in pairwise(reply.times)]
    if gaps:
        found["longest_gap_ms"] = 1e3 * max(gaps)
        found["median_gap_ms"] = 1e3 * statistics.median(gaps)
        found["tokens_per_round"] = _tokens_per_round(replies, drafting)
    if workload.requests > 1:
        found["wall_s"] = max(reply.times[-1] for reply in replies) - min(reply.sent for reply in replies)
        found["output_tok_s"] = sum(reply.tokens for reply in replies) / found["wall_s"]
        return found

    (reply,) = replies
    found["prefill_tok_s"] = workload.prompt_tokens / (reply.times[0] - reply.sent)
    if sum(gaps):
        found["decode_tok_s"] = (reply.tokens - reply.first_tokens) / sum(gaps)
        found["round_ms"] = 1e3 * found["tokens_per_round"] / found["decode_tok_s"]
    return found


def medians(runs: list[Figures]) -> Figures:
    keys = dict.fromkeys(key for run in runs for key in run)
    combined = {key: [run[key] for run in runs if key in run] for key in keys}
    return {
        key: max(values) if key == "longest_gap_ms" else statistics.median(values) for key, values in combined.items()
    }


def _tokens_per_round(replies: list[Reply], drafting: Drafting | None) -> float:
    """A server may put several rounds in a chunk, or each token in its own, so chunks alone are the last resort."""
    decoded = sum(reply.tokens - 1 for reply in replies)  # prefill gives the first token
    chunks = sum(len(reply.times) - 1 for reply in replies)
    if drafting is None or drafting.rounds > decoded:  # the second: other clients moved the counters
        return sum(reply.tokens - reply.first_tokens for reply in replies) / chunks
    # Each is a lower bound. Rounds without a draft are not counted, and max_tokens may cut off accepted tokens.
    return decoded / max(1, drafting.rounds, decoded - drafting.accepted, chunks if chunks < decoded else 0)
