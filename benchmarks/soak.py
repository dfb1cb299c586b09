"""Starts a server, keeps mixed streams open against it, and reports failures, memory over time and the cache's pages.

python -m benchmarks.soak [--streams 200] [--seconds 300] [--longest 8192] MODEL [flags of `paceline serve`]

Prompts are token ids, so `--load-format dummy --skip-tokenizer-init` will do. The exit status is 1 if a request failed
or a page stayed held.
"""

import argparse
import json
import random
import shutil
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from http.client import HTTPConnection, HTTPException

import psutil

from tests.serving import Server, running_server

VOCABULARY = range(3, 512)
SAMPLINGS = [
    {"temperature": 0},
    {"temperature": 1.0},
    {"temperature": 1.0, "top_k": 64, "top_p": 0.95},
    {"temperature": 0.7, "min_p": 0.05, "logprobs": 5},
    {"temperature": 0.8, "repetition_penalty": 1.1, "presence_penalty": 0.5, "frequency_penalty": 0.2},
    {"temperature": 1.0, "logit_bias": {"7": 60, "8": 60}},  # so that drafts are accepted, whatever the weights
    {"temperature": 1.0, "n": 3},
]
FINE = "finished", "disconnected"
MIB = 1 << 20


def request(chance: random.Random, prefixes: list[list[int]], longest: int) -> dict:
    """Lengths are spread evenly on a log scale. Half of the prompts start as others did."""
    shared = chance.choice(prefixes)[: chance.randrange(longest // 2)] if chance.random() < 0.5 else []
    prompt = shared + chance.choices(VOCABULARY, k=int((longest / 2) ** chance.random()))
    body = {"prompt": prompt, "max_tokens": int((longest / 8) ** chance.random()), "seed": chance.getrandbits(63)}
    return body | chance.choice(SAMPLINGS) | {"stream": True, "ignore_eos": True, "return_token_ids": True}


def outcome(port: int, body: dict, leave_after: int | None) -> str:
    """Hangs up after `leave_after` lines of the reply, which may be none."""
    with closing(HTTPConnection("127.0.0.1", port, timeout=300)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
        if leave_after == 0:
            time.sleep(0.02)
            return "disconnected"
        reply, tokens = connection.getresponse(), 0
        if reply.status != 200:
            return f"status {reply.status}: {reply.read(200).decode(errors='replace')}"
        for count, line in enumerate(reply):
            if count == leave_after:
                return "disconnected"
            if line.startswith(b"data: {"):
                event = json.loads(line[6:])
                if "error" in event:
                    return f"error: {event['error']['message']}"
                tokens += sum(len(choice["token_ids"] or ()) for choice in event["choices"])
    return "finished" if tokens == body["max_tokens"] * body.get("n", 1) else "a wrong number of tokens"


def stream(port: int, seed: int, prefixes: list[list[int]], longest: int, end: float) -> Counter[str]:
    chance, outcomes = random.Random(seed), Counter()
    while time.monotonic() < end:
        leave_after = chance.choice([0, 2, 20]) if chance.random() < 0.15 else None
        try:
            outcomes[outcome(port, request(chance, prefixes, longest), leave_after)] += 1
        except (OSError, HTTPException) as error:
            outcomes[repr(error)] += 1
            break
    return outcomes


def gpu_memory() -> str:
    """Of whole GPUs: inside a container, the driver does not know our process ids."""
    if not shutil.which("nvidia-smi"):
        return "-"
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return "+".join(subprocess.run(query, capture_output=True, text=True, check=False).stdout.split())


def show(server: Server, began: float) -> None:
    api = psutil.Process(server.process.pid)
    engine = sum(child.memory_info().rss for child in api.children(recursive=True))
    names = "num_requests_running", "num_requests_waiting", "generation_tokens_total", "num_preemptions_total"
    running, waiting, tokens, preemptions = (int(server.metric(f"vllm:{name}")) for name in names)
    print(
        f"{time.monotonic() - began:4.0f} s: API {api.memory_info().rss // MIB} MiB, engine {engine // MIB} MiB, "
        f"GPU {gpu_memory()} MiB; cache {server.metric('vllm:kv_cache_usage_perc'):.1%}, {running} running, "
        f"{waiting} waiting; {tokens} tokens and {preemptions} preemptions so far",
        flush=True,
    )


def soak(server: Server, streams: int, seconds: float, longest: int) -> bool:
    chance, began = random.Random(0), time.monotonic()
    prefixes = [chance.choices(VOCABULARY, k=longest // 2) for _ in range(8)]
    with ThreadPoolExecutor(streams) as pool:
        port, end = server.http.base_url.port, began + seconds
        futures = [pool.submit(stream, port, seed, prefixes, longest, end) for seed in range(streams)]
        while wait(futures, seconds / 10).not_done:
            show(server, began)
    outcomes = sum((future.result() for future in futures), Counter())
    for what, count in outcomes.most_common():
        print(f"{count:7} {what}")
    server.wait_until_idle()  # raises if a page stays held
    show(server, began)
    failed = outcomes.total() - sum(outcomes[what] for what in FINE)
    compiles = server.log().count("waited for a kernel")
    print(f"{failed} requests failed, {compiles} waited for a kernel to compile, and every page returned.")
    return failed == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--streams", type=int, default=200)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--longest", type=int, default=8192, help="tokens in a prompt; replies have up to an eighth")
    asked, flags = parser.parse_known_args()
    with running_server(*flags, "--no-access-log") as server:
        return int(not soak(server, asked.streams, asked.seconds, asked.longest))


if __name__ == "__main__":
    sys.exit(main())
