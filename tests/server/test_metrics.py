import json
import re

from prometheus_client.parser import text_string_to_metric_families

from tests.server.scripted import scripted_server
from tests.serving import ROOT, wait_for


def test_counts_and_acceptance_by_position():
    with scripted_server("--skip-tokenizer-init", "--log-stats-interval", 0.3) as server:
        server.model.script(per_step=3, cached_tokens=2)
        server.post("/v1/completions", prompt=[1, 2, 3, 4, 5], max_tokens=8)
        expected = {
            "prompt_tokens_total": 5,
            "prompt_tokens_cached_total": 2,
            "generation_tokens_total": 8,
            "request_generation_tokens_sum": 8,
            "request_max_num_generation_tokens_sum": 8,
            "time_to_first_token_seconds_count": 1,
            "inter_token_latency_seconds_count": 2,
            "spec_decode_num_drafts_total": 3,
            "spec_decode_num_accepted_tokens_total": 5,
        }
        assert {name: server.metric(f"vllm:{name}") for name in expected} == expected
        assert server.metric("vllm:request_success_total", finished_reason="length", model_name="test/model") == 1
        by_position = "vllm:spec_decode_num_accepted_tokens_per_pos_total"
        assert [server.metric(by_position, position=position) for position in (0, 1)] == [3, 2]
        wait_for(lambda: re.search(r"acceptance length \d\.\d\d \(by position: 1.00", server.log()))


def test_the_dashboard_asks_only_for_metrics_that_exist(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    served = {sample.name for family in families for sample in family.samples}
    panels = json.loads((ROOT / "docs/grafana.json").read_bytes())["panels"]
    asked = {name for panel in panels for target in panel["targets"] for name in re.findall(r"\w+:\w+", target["expr"])}
    assert asked and asked <= served
    assert not any(name.endswith("_created") for name in served)
