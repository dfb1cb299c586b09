"""Where a step's time goes, on random weights.

    python -m benchmarks.profile_step 1x1@2048,8x8@1024,2048@0 MODEL [flags of `paceline serve`]

Kernels overlap, so each is charged the time from the end of the one before it to its own end.
"""

import itertools
import json
import logging
import sys
import tempfile
from collections import defaultdict

import torch

from benchmarks.rig import Load, Rig, read_config


def profile(rig: Rig, graph: torch.cuda.CUDAGraph) -> dict[str, list[float]]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        rig.milliseconds(graph, repeats=2)
    with tempfile.NamedTemporaryFile(suffix=".json") as trace:
        profiler.export_chrome_trace(trace.name)
        with open(trace.name) as written:
            events = [event for event in json.load(written)["traceEvents"] if event.get("cat") == "kernel"]
    events.sort(key=lambda event: event["ts"] + event["dur"])
    events = events[len(events) // 2 :]
    times = defaultdict(list)
    for before, event in itertools.pairwise(events):
        name = f"{event['name'][:40]} {event['args']['grid']}"
        name += f" after {before['name'][:14]}" if "gemm" in name or "nvjet" in name else ""
        times[name].append(event["ts"] + event["dur"] - before["ts"] - before["dur"])
    return times


def main(loads: str, *flags: str) -> None:
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    rig = Rig(read_config(list(flags)))
    for text in loads.split(","):
        rig.prepare(Load.read(text))
        graph = rig.capture()
        print(f"\n{text}: {rig.milliseconds(graph):.3f} ms", flush=True)
        times = profile(rig, graph)
        total = sum(map(sum, times.values()))
        for name, spans in sorted(times.items(), key=lambda item: -sum(item[1])):
            if sum(spans) > total / 250:
                print(f"{sum(spans):9.0f} us = {len(spans):3} x {sum(spans) / len(spans):7.1f}  {name}")


if __name__ == "__main__":
    main(*sys.argv[1:])
