"""Requests generated from the server's own OpenAPI document."""

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

schemathesis = pytest.importorskip("schemathesis")

USER = [{"role": "user", "content": "Hi"}]
ESSENTIALS = {
    "/v1/chat/completions": {"messages": USER},
    "/v1/completions": {"prompt": "Hi"},
    "/v1/messages": {"messages": USER},
    "/v1/messages/count_tokens": {"messages": USER},
    "/v1/responses": {"input": "Hi"},
    "/tokenize": {"messages": USER},
    "/detokenize": {"tokens": [5]},
}


@pytest.mark.parametrize("path", ESSENTIALS)
def test_no_request_makes_the_server_fail(server, path):
    server.model.say("Hi")
    operation = schemathesis.openapi.from_dict(server.http.get("/openapi.json").json())[path]["POST"]
    names = ["not_a_server_error", "status_code_conformance", "content_type_conformance"]
    checks = [getattr(schemathesis.checks, name) for name in names]

    @settings(max_examples=12, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    @given(st.one_of([operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode]))
    def check(case):
        case.call_and_validate(base_url=server.url, checks=checks)
        # Most generated bodies fail at their first field, so each field also goes alone into a good request.
        for key, value in case.body.items() if isinstance(case.body, dict) else ():
            if key != "n":  # thousands of choices are allowed, and slow
                assert server.http.post(path, json=ESSENTIALS[path] | {key: value}).status_code < 500

    check()
