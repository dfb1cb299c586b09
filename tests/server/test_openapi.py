"""Requests generated from the server's own OpenAPI document, valid and not."""

import pytest
from hypothesis import HealthCheck, Phase, settings

schemathesis = pytest.importorskip("schemathesis")

api = schemathesis.pytest.from_fixture("served_schema")


@pytest.fixture(scope="module")
def served_schema(shared_server):
    phases = {"coverage": {"enabled": False}}  # thousands of requests; `schemathesis run` makes them
    return schemathesis.openapi.from_url(
        f"{shared_server.url}/openapi.json", config=schemathesis.Config.from_dict({"phases": phases})
    )


@api.parametrize()
@settings(max_examples=20, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
def test_no_request_makes_the_server_fail(case, server):
    server.model.say("Hi")
    case.call_and_validate(checks=[schemathesis.checks.not_a_server_error])
