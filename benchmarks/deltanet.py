"""Times Gated DeltaNet's kernels at Qwen3.8-27B's sizes: 48 layers in one CUDA graph, in microseconds a layer.

    python -m benchmarks.deltanet [LOADS]

LOADS are separated by commas: `8x4` is 8 rounds of 4 nodes, and `2048` is a prompt chunk. Half of a round is accepted.
"""

import statistics
import sys
from collections.abc import Callable

import torch

from paceline.kernels import runtime
from paceline.kernels.attention.cache import StateCache
from paceline.kernels.batch import Spans, Tree
from paceline.kernels.deltanet.chunks import scan
from paceline.kernels.deltanet.commit import commit
from paceline.kernels.deltanet.convolve import Convolution, convolve
from paceline.kernels.deltanet.output import norm_and_gate
from paceline.kernels.deltanet.rounds import advance, verify
from paceline.kernels.deltanet.state import Layout, Memory, Tokens, Trail
from paceline.kernels.limits import PAGE_TOKENS

LAYOUT, LAYERS = Layout(16, 48, 128), 48
CHANNELS, VALUES = LAYOUT.heads * LAYOUT.dim, LAYOUT.value_heads * LAYOUT.dim


def make_spans(load: str, device: torch.device) -> Spans:
    rounds, _, length = load.rpartition("x")
    count, rows = int(rounds or 1), int(length)
    table = torch.tensor([[1 + span, span * rows, rows, PAGE_TOKENS] for span in range(count)], dtype=torch.int32)
    return Spans(table, 0, count * rows, rows, Tree.chain(count, rows, 0, device).ancestors if rounds else None)


def make_memories(spans: Spans) -> list[Memory]:
    """One page serves all of a slot's places."""
    slots, places = len(spans.table) + 1, spans.longest // PAGE_TOKENS + 2
    table = (torch.arange(slots, dtype=torch.int32) * LAYERS * LAYOUT.state_rows)[:, None].repeat(1, places)
    rows = torch.randn(slots * LAYERS * LAYOUT.state_rows, LAYOUT.dim)
    return [Memory(StateCache(rows[layer * LAYOUT.state_rows :], table), LAYOUT) for layer in range(LAYERS)]


def stages(spans: Spans) -> dict[str, Callable[[int], object]]:
    """What each layer launches, in order."""
    product = torch.randn(1, spans.rows, CHANNELS + VALUES + 2 * LAYOUT.value_heads, dtype=torch.bfloat16)
    z, gates = product[..., CHANNELS : CHANNELS + VALUES], product[..., CHANNELS + VALUES :]
    taps = torch.randn(4, LAYOUT.heads, LAYOUT.dim, dtype=torch.bfloat16)
    weights = Convolution(taps, torch.rand(LAYOUT.value_heads), torch.randn(LAYOUT.value_heads))
    memories, tokens = make_memories(spans), Tokens.empty(LAYOUT, product[0])
    is_tree = spans.ancestors is not None and spans.longest > 1
    trail = Trail.empty(LAYOUT, LAYERS, spans.rows, taps) if is_tree else None

    launches = {
        "convolve": lambda at: convolve(product, gates, weights, memories[at], spans, tokens, trail and trail.layer(at))
    }
    if is_tree:
        launches["verify"] = lambda at: verify(tokens, memories[at], spans, trail.layer(at))
    else:
        recur = scan if spans.ancestors is None else advance
        launches[recur.__name__] = lambda at: recur(tokens, memories[at], spans)
    launches["norm"] = lambda at: norm_and_gate(tokens.out, z, taps[0, 0], 1e-6)
    if is_tree:
        depths = torch.arange(spans.longest, dtype=torch.int32).repeat(len(spans.table), 1)
        paths = depths.where(2 * depths < spans.longest, -1)
        launches["commit"] = lambda at: at == LAYERS - 1 and commit(memories[0], spans, trail, paths)
    return launches


def microseconds(*launches: Callable[[int], object]) -> float:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for layer in range(LAYERS):
            for launch in launches:
                launch(layer)
    events = [torch.cuda.Event(enable_timing=True) for _ in range(8)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:])) * 1000 / LAYERS


def main(loads: str = "1x1,32x1,1x8,8x8,1x32,2048") -> None:
    device = torch.device("cuda", 0)
    runtime.use(runtime.Gpu.of(device))
    with device:
        work = {load: stages(make_spans(load, device)) for load in loads.split(",")}
    with runtime.compiling():
        for launches in work.values():
            for launch in launches.values():
                launch(LAYERS - 1)
    for load, launches in work.items():
        whole = microseconds(*launches.values())
        each = ", ".join(f"{name} {microseconds(launch):.1f}" for name, launch in launches.items())
        print(f"{load:>6}: {whole:6.1f} µs a layer; alone, {each}")


if __name__ == "__main__":
    main(*sys.argv[1:])
