"""Other people's programs, unmodified, against the server. Each test is skipped if its program is not installed."""

import json
import os
import shutil
import subprocess
from contextlib import suppress

import httpx
import pytest

from tests.server.scripted import CALL, PARAMETERS, THOUGHT
from tests.serving import ROOT, free_port, wait_for


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


@pytest.mark.parametrize(("provider", "path"), [("hosted_vllm", "/v1"), ("openai", "/v1"), ("anthropic", "")])
def test_litellm(server, monkeypatch, provider, path):
    for setting in ("LITELLM_LOCAL_MODEL_COST_MAP", "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS"):  # or it downloads them
        monkeypatch.setenv(setting, "True")
    litellm = pytest.importorskip("litellm")
    litellm.telemetry = False
    tools = [{"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}]
    target = {"model": f"{provider}/alias", "api_base": server.url + path, "api_key": "unused", "tools": tools}
    messages = [{"role": "user", "content": "Weather?"}]
    server.model.say(THOUGHT + CALL)
    whole = litellm.completion(**target, messages=messages)
    streamed = litellm.stream_chunk_builder(list(litellm.completion(**target, messages=messages, stream=True)))
    for choice in (whole.choices[0], streamed.choices[0]):
        assert (choice.finish_reason, choice.message.reasoning_content) == ("tool_calls", "Let me think.")
        assert json.loads(choice.message.tool_calls[0].function.arguments) == {"city": "Zürich"}

    server.model.say("It rains.")
    message = whole.choices[0].message
    messages += [message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "rain"}]
    assert litellm.completion(**target, messages=messages).choices[0].message.content == "It rains."
    assert CALL in server.model.last_prompt()
    with pytest.raises(litellm.ContextWindowExceededError):
        litellm.completion(**target, messages=[{"role": "user", "content": "word " * 5000}])


def test_prometheus_answers_every_query_of_the_dashboard(server, tmp_path):
    address = f"127.0.0.1:{free_port()}"
    job = {"job_name": "paceline", "static_configs": [{"targets": [server.url.removeprefix("http://")]}]}
    (tmp_path / "prometheus.yml").write_text(json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}))
    command = [program("prometheus"), "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    panels = json.loads((ROOT / "docs/grafana.json").read_bytes())["panels"]
    unanswered = {target["expr"] for panel in panels for target in panel["targets"]}
    server.model.script(per_step=3, cached_tokens=1)

    def all_answered():
        server.post("/v1/completions", prompt=[1, 2, 3])
        with suppress(httpx.HTTPError):
            for expression in list(unanswered):
                query = expression.replace("$model", "test/model").replace("$__rate_interval", "1m")
                reply = httpx.get(f"http://{address}/api/v1/query", params={"query": query}).raise_for_status()
                if any(series["value"][1] != "NaN" for series in reply.json()["data"]["result"]):
                    unanswered.remove(expression)
        return not unanswered

    with subprocess.Popen([*command, f"--web.listen-address={address}"], cwd=tmp_path) as prometheus:
        try:
            wait_for(all_answered, 60, explain=lambda: "\n".join(unanswered))
        finally:
            prometheus.terminate()


def test_llama_benchy(server, tmp_path):
    server.model.script(tokens=server.model.encode(" Paris"), per_step=2, step_seconds=0.02, prefill_seconds=0.1)
    options = {
        "--base-url": f"{server.url}/v1",
        "--model": "test/model",
        "--tokenizer": server.model.folder,
        "--book-url": f"{server.url}/openapi.json",  # any long text will do
        "--pp": 500,
        "--depth": 200,
        "--format": "json",
        "--save-result": tmp_path / "result.json",
    }
    arguments = [str(word) for option in options.items() for word in option]
    command = [program("llama-benchy"), *arguments, "--exact-tg", "--exit-on-first-fail"]
    subprocess.run(command, env=os.environ | {"HOME": str(tmp_path)}, check=True)
    (result,) = json.loads((tmp_path / "result.json").read_bytes())["benchmarks"]
    # The script's pauses bound both rates from above. A chunk sent early, or counted twice, would break the bound.
    assert 0 < result["tg_throughput"]["mean"] < 120 and 0 < result["pp_throughput"]["mean"] < 7000
