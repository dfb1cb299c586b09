"""How fast the API process alone is: the real server, in front of the tests' scripted engine.

python -m benchmarks.api_throughput
"""

import argparse
import asyncio
import json
import random
import re
import time
from itertools import pairwise

import psutil
import uvloop

from tests.server.scripted import ScriptedServer, scripted_server

TOOL = {"name": "write", "parameters": {"type": "object", "properties": {"text": {"type": "string"}}}}
SENTENCE = "The riders take turns at the front, and the rest save a third of their effort. "


async def stream(server: ScriptedServer, prompt: str, max_tokens: int) -> tuple[dict[str, int], list[float]]:
    """The usage, and when each read ended. On bare sockets: an HTTP library would cost more than the server does."""
    request = {
        "messages": [{"role": "user", "content": prompt}],
        "tools": [{"type": "function", "function": TOOL}],
        "max_tokens": max_tokens,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    body = json.dumps(request).encode()
    reader, writer = await asyncio.open_connection("127.0.0.1", server.http.base_url.port)
    head = b"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nConnection: close\r\nContent-Length: %d\r\n\r\n"
    writer.write(head % len(body) + body)
    tail, times = b"", []
    while data := await reader.read(1 << 16):
        tail = tail[-1000:] + data
        times.append(time.perf_counter())
    writer.close()
    return json.loads(re.findall(rb"data: (\{.*)", tail)[-1])["usage"], times


async def measure_throughput(server: ScriptedServer, streams: int, rate: int, per_step: int) -> None:
    prose = SENTENCE * 20
    call = json.dumps({"name": "write", "arguments": {"text": prose}})
    server.model.say(
        f"<think>\n{prose}\n</think>\n\n{prose}\n<tool_call>\n{call}\n</tool_call>",
        per_step=per_step,
        step_seconds=streams * per_step / rate,
    )
    process = psutil.Process(server.process.pid)
    began, cpu_before = time.perf_counter(), sum(process.cpu_times()[:2])
    results = await asyncio.gather(*(stream(server, "Go.", 4000) for _ in range(streams)))
    seconds, cpu = time.perf_counter() - began, sum(process.cpu_times()[:2]) - cpu_before
    tokens, reads = sum(usage["completion_tokens"] for usage, _ in results), sum(len(times) for _, times in results)
    print(
        f"{streams} streams, {per_step} token(s) an output: {tokens / seconds:,.0f} tokens/s, "
        f"{cpu / tokens * 1e6:.1f} µs of the API process's CPU a token, {tokens / reads:.1f} tokens a read"
    )


async def measure_stall(server: ScriptedServer, prompt_tokens: int) -> None:
    words = random.Random(0).choices(SENTENCE.split(), k=prompt_tokens)
    server.model.script(step_seconds=0.005)
    bystander = asyncio.create_task(stream(server, "Go.", 1500))
    await asyncio.sleep(1)
    began = time.perf_counter()
    usage, times = await stream(server, " ".join(words), 1)
    _, ticks = await bystander
    during = max(after - before for before, after in pairwise(ticks) if after > began and before < times[-1])
    otherwise = max(after - before for before, after in pairwise(ticks) if before > times[-1])
    print(
        f"a {usage['prompt_tokens']:,}-token prompt took {times[-1] - began:.2f} s; another stream's longest gap was "
        f"{during * 1000:.0f} ms meanwhile, and {otherwise * 1000:.0f} ms afterwards"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--rate", type=int, default=40_000, help="tokens a second that the engine offers, at most")
    parser.add_argument("--prompt-tokens", type=int, default=200_000, help="at least this many in the long prompt")
    args = parser.parse_args()
    flags = ["--max-num-seqs", args.streams, "--max-model-len", 2 * args.prompt_tokens]
    with scripted_server(*flags) as server:
        for per_step in (1, 4):
            uvloop.run(measure_throughput(server, args.streams, args.rate, per_step))
        uvloop.run(measure_stall(server, args.prompt_tokens))


if __name__ == "__main__":
    main()
