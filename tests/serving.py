"""Runs the real server as a process of its own. Needs only httpx."""

import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx

ROOT = Path(__file__).parent.parent


@dataclass
class Server:
    url: str
    process: subprocess.Popen
    log_path: Path
    http: httpx.Client

    def log(self):
        """All that the server and its engine have printed."""
        return self.log_path.read_text(errors="replace")

    def post(self, path, **body):
        return self.http.post(path, json=body)

    def metric(self, name, **labels):
        """The sum of the samples that have this name and these labels."""
        samples = re.findall(rf"^{re.escape(name)}(?:{{(.*)}})? (\S+)$", self.http.get("/metrics").text, re.MULTILINE)
        assert samples, f"no metric {name}"
        return sum(float(value) for has, value in samples if all(f'{k}="{v}"' in has for k, v in labels.items()))

    def wait_until_healthy(self, timeout):
        def healthy():
            assert self.process.poll() is None, f"the server exited with {self.process.returncode}:\n{self.log()}"
            with suppress(httpx.TransportError):
                return self.http.get("/health").is_success

        wait_for(healthy, timeout, explain=self.log)

    def wait_until_idle(self, timeout=10):
        gauges = ["vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc"]
        wait_for(lambda: not any(map(self.metric, gauges)), timeout)


def wait_for(condition, timeout=10, explain=str):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"still waiting after {timeout} s\n{explain()}"
        time.sleep(0.05)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def running_server(*cli_args, env=None, timeout=600, wait=True, module="paceline"):
    """`python -m paceline serve *cli_args` on a free loopback port. If the block fails, its log is printed."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", module, "serve", *map(str, cli_args), "--port", str(port)]
    with (
        tempfile.NamedTemporaryFile(suffix=".log") as log,
        httpx.Client(base_url=url, timeout=timeout, trust_env=False) as http,
    ):
        process = subprocess.Popen(command, cwd=ROOT, env=os.environ | (env or {}), stdout=log, stderr=log)
        server = Server(url, process, Path(log.name), http)
        try:
            if wait:
                server.wait_until_healthy(timeout)
            yield server
        except BaseException:
            print(server.log(), file=sys.stderr)
            raise
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
            process.kill()
            process.wait()
