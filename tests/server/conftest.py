import pytest

from tests.server.scripted import scripted_server


@pytest.fixture(scope="session")
def shared_server():
    with scripted_server("--max-num-seqs", 8, "--sse-keep-alive-interval", 0.2) as server:
        yield server


@pytest.fixture
def server(shared_server):
    """After each test, nothing may be left in the engine, and nothing may have raised in the server."""
    shared_server.model.script()
    shared_server.model.forget()
    logged = len(shared_server.log())
    yield shared_server
    shared_server.wait_until_idle()
    assert "Traceback" not in shared_server.log()[logged:], shared_server.log()[logged:]


@pytest.fixture
def client(server):
    import openai  # slow to import, and most tests here do without it

    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client
