"""Where images may come from. Every connection here is to a server that the test started on loopback."""

import base64
from ipaddress import ip_network
from urllib.parse import quote, quote_from_bytes

import pytest
import uvloop
from hypothesis import given
from hypothesis import strategies as st

from paceline.engine.config import EngineConfig
from paceline.server.errors import BadImage
from paceline.server.images.addresses import is_allowed
from paceline.server.images.sources import Sources
from paceline.server.settings import Limits, ServerSettings
from tests.images.hosting import hosting

LIMIT = 100_000
OURS = {"allowed_media_networks": ["127.0.0.1/32"]}


def read(url, timeout=5.0, **settings):
    limits = Limits(max_image_bytes=LIMIT, image_fetch_timeout=timeout)
    return uvloop.run(Sources(ServerSettings(engine=EngineConfig(model=""), limits=limits, **settings)).read(url))


def refusal(url, **settings):
    with pytest.raises(BadImage) as raised:
        read(url, **settings)
    return str(raised.value)


@pytest.fixture
def host():
    with hosting({"/a": b"image", "/a%20b": b"spaced", "/big": bytes(LIMIT + 1)}) as server:
        yield server


def test_the_address_rule():
    inner = """0.0.0.0 127.0.0.1 127.8.9.1 10.0.0.1 172.16.0.1 192.168.1.1 169.254.1.1 100.64.0.1 198.18.0.1 224.0.0.1
        255.255.255.255 :: ::1 fe80::1 fe80::1%eth0 fc00::1 fec0::1 ff0e::1 ::ffff:10.0.0.1 ::10.0.0.1
        64:ff9b::10.0.0.1 2002:a00:1::1 2001::1"""
    assert not list(filter(is_allowed, inner.split()))
    assert all(map(is_allowed, ["93.184.215.14", "2606:2800:21f::1", "::ffff:93.184.215.14", "64:ff9b::93.184.215.14"]))
    networks = [ip_network("10.2.0.0/16"), ip_network("fd00::/8")]
    allowed = [is_allowed(address, networks) for address in ("10.2.3.4", "::ffff:10.2.3.4", "fd00::1", "10.3.0.1")]
    assert allowed == [True, True, True, False]


@pytest.mark.parametrize("name", ["127.0.0.1", "localhost", "2130706433", "0x7f.1", "[::ffff:127.0.0.1]"])
def test_inner_hosts_are_refused_however_they_are_spelt(host, name):
    assert "no public address" in refusal(f"http://{name}:{host.server_port}/a")
    assert not host.seen


def test_fetching(host):
    assert read(f" {host.url}/a\n", **OURS) == b"image"
    assert read(f"{host.url}/a b", **OURS) == b"spaced"
    assert read(f"{host.url}/redirect?/a", **OURS) == b"image"
    assert read(f"HTTP://me:secret@localhost:{host.server_port}/a", **OURS) == b"image"
    assert host.seen[-1]["Host"] == f"localhost:{host.server_port}"
    assert host.seen[-1]["Authorization"] == f"Basic {base64.b64encode(b'me:secret').decode()}"


def test_each_redirect_is_judged(host, tmp_path):
    (tmp_path / "a").write_bytes(b"image")
    with hosting({"/a": b"inner"}, "127.0.0.2") as other:
        assert "no public address" in refusal(f"{host.url}/redirect?{other.url}/a", **OURS)
        assert not other.seen
    to_file = f"{host.url}/redirect?{(tmp_path / 'a').as_uri()}"
    assert "http or https" in refusal(to_file, allowed_local_media_path=str(tmp_path), **OURS)
    named, domains = f"http://localhost:{host.server_port}", {"allowed_media_domains": ["LocalHost"]}
    assert read(f"{named}/a", **OURS, **domains) == b"image"
    assert "--allowed-media-domains" in refusal(f"{named}/redirect?{host.url}/a", **OURS, **domains)
    assert "no public address" in refusal(f"{named}/a", **domains)


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("/missing", "status 404"),
        ("/big", "larger than"),
        ("/endless", "larger than"),
        ("/a?999", "fetching it failed"),
        ("/loop", "redirects more than"),
        ("/slow", "more than 0.5 seconds"),
        ("/redirect?http://127.0.0.1:port", "valid"),
    ],
)
def test_hosts_that_misbehave(host, path, cause):
    assert cause in refusal(host.url + path, timeout=0.5, **OURS)


@pytest.mark.parametrize("url", ["", "iVBORw0KGgo=", "/tmp/a.png", "ftp:a", "http:", "http://", "data:image/png"])
def test_malformed_urls(url):
    assert "URL" in refusal(url)


@given(st.binary(max_size=200))
def test_data_urls_as_people_write_them(data):
    plain = base64.b64encode(data).decode()
    forms = [plain, plain.rstrip("="), base64.urlsafe_b64encode(data).decode(), base64.encodebytes(data).decode()]
    for payload in [*forms, quote(plain, safe="")]:
        assert read(f"data:image/png;charset=utf-8;base64,{payload}") == data
    assert read(f"DATA:,{quote_from_bytes(data)}") == data


def test_data_url_limits():
    assert read("data:," + "%41" * LIMIT) == b"A" * LIMIT
    assert "larger than" in refusal("data:;base64," + "AAAA" * LIMIT)
    assert "base64" in refusal("data:;base64,A")


def test_files(tmp_path):
    shared, secret = tmp_path / "shared", tmp_path / "shared-not"
    shared.mkdir()
    secret.write_bytes(b"secret")
    (shared / "é 1.png").write_bytes(b"image")
    (shared / "big").write_bytes(bytes(LIMIT + 1))
    (shared / "link").symlink_to(secret)
    allowed, url = {"allowed_local_media_path": str(shared)}, (shared / "é 1.png").as_uri()
    for spelling in (url, url.replace("//", "//localhost"), f"file:{shared}/é 1.png"):
        assert read(spelling, **allowed) == b"image"
    assert "--allowed-local-media-path" in refusal(url)
    for path in (secret, shared / ".." / secret.name, shared / "link", shared, shared / "missing"):
        assert "not a file under" in refusal(f"file://{path}", **allowed)
    assert "larger than" in refusal(f"file://{shared}/big", **allowed)
    assert "cannot be read" in refusal(f"file://{shared}/%00", **allowed)
