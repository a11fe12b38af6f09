"""Requests from web pages and through proxies, and keys or origin lists that were left blank."""

import re

import pytest

from support import ROOT, TINY
from support.connections import ROUTE, SUM

MODEL = TINY / "tiny-dsa"
SMALL = ["--max-model-len", 256, "--max-num-seqs", 1]
PAGE, STRANGER = "https://page.test:8443", "https://stranger.example"
PREFLIGHT = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}


def outcome(server, **headers):
    """The status of a completion with these headers, and the origin that may read the reply."""
    reply = server.http.post(ROUTE, json=SUM, headers=headers)
    return reply.status_code, reply.headers.get("access-control-allow-origin")


def test_a_keyless_server_refuses_other_origins_before_any_work(server):
    before = server.metric("prompt_tokens_total")
    for origin in [STRANGER, "null", "http://127.0.0.1:1", f"{server.url}.stranger.example"]:
        assert outcome(server, Origin=origin) == (403, None)
        assert server.http.options(ROUTE, headers={"Origin": origin, **PREFLIGHT}).status_code == 403
    error = server.http.post("/v1/messages", json={}, headers={"Origin": STRANGER}).json()["error"]
    assert error["type"] == "permission_error" and "--allowed-origins" in error["message"]
    assert server.metric("prompt_tokens_total") == before
    assert outcome(server, Origin=server.url) == (200, server.url)


def test_a_keyless_server_on_loopback_refuses_foreign_host_names(server):
    for host in [
        "stranger.example",
        "localhost.stranger.example:8000",
        "127.0.0.1.stranger.example",
        "notlocalhost",
    ]:
        # After DNS rebinding, the page's origin and the Host header agree.
        assert outcome(server, Host=host, Origin=f"http://{host}") == (403, None)
        reply = server.http.get("/metrics", headers={"Host": host})
        assert reply.status_code == 403 and "proxy" in reply.text and "--allowed-origins" in reply.text
    for host in [
        "localhost",
        "LocalHost:8000",
        "app.localhost",
        "127.0.0.2:1",
        "0.0.0.0:8000",
        "[::1]:8000",
        "[::1]",
    ]:
        assert server.http.get("/health", headers={"Host": host}).status_code == 200, host


@pytest.mark.parametrize("key", [[], ["--api-key", "secret"]])
def test_a_list_admits_its_origins_and_their_hosts_and_no_other_origin(glim, key):
    with glim.serve(MODEL, *SMALL, *key, "--allowed-origins", f"{PAGE}/", "http://box.lan") as server:
        server.http.headers["x-api-key"] = "secret"
        reply = server.http.options(ROUTE, headers={"Origin": PAGE, **PREFLIGHT})
        assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (204, PAGE)
        assert reply.headers["access-control-allow-headers"] == "authorization"
        assert outcome(server, Origin=PAGE) == (200, PAGE)
        for request in [SUM | {"stream": True}, {}]:
            reply = server.http.post(ROUTE, json=request, headers={"Origin": PAGE})
            assert reply.headers["access-control-allow-origin"] == PAGE
        for origin in [STRANGER, "https://page.test", f"{PAGE}0"]:
            assert outcome(server, Origin=origin) == (403, None)
        assert outcome(server, Host="page.test") == (200, None)
        assert outcome(server, Host="page.tes") == (200 if key else 403, None)
        # These hosts pass the check of Host, as all do off loopback. Only a private name proves the same origin.
        assert outcome(server, Host="page.test:1", Origin="http://page.test:1")[0] == (200 if key else 403)
        assert outcome(server, Host="box.lan:1", Origin="http://box.lan:1")[0] == 200


@pytest.mark.parametrize("flags", [["--api-key", "secret"], ["--allowed-origins", "*"]])
def test_a_key_alone_or_a_wildcard_admits_every_origin_and_host(glim, flags):
    with glim.serve(MODEL, *SMALL, *flags) as server:
        server.http.headers["x-api-key"] = "secret"
        assert outcome(server, Origin=STRANGER, Host="proxy.example") == (200, "*")


def every_route():
    """They are read from the table of routes, so that a new one cannot be left out."""
    routes = re.findall(r'^    {"(/[^"]*)", \.', (ROOT / "src/server/http/routes.c").read_text(), re.M)
    assert {"/health", "/v1/responses/render", "/reset_prefix_cache"} <= set(routes)
    return routes


def test_every_route_checks_the_origin_and_the_host(server):
    for route in [*every_route(), "/"]:
        for method in ["GET", "POST"]:
            for headers in [{"Origin": STRANGER}, {"Host": "stranger.example"}]:
                assert server.http.request(method, route, headers=headers).status_code == 403, route


def test_only_the_routes_for_probes_answer_without_the_key(glim):
    with glim.serve(MODEL, *SMALL, "--api-key", "secret", "--server-dev-mode", "--root-path", "/a") as server:
        for root in ["", "/a"]:
            public = {
                route
                for route in every_route()
                for method in ["GET", "POST"]
                if server.http.request(method, root + route).status_code != 401
            }
            assert public == {"/health", "/ready", "/readyz", "/ping", "/version", "/metrics"}


def start_up_error(glim, *flags):
    """The model does not exist, so a server that accepted its options would stop with another message."""
    result = glim.run("serve", TINY / "absent", "--port", 0, *flags)
    assert result.returncode != 0
    return result.stderr


@pytest.mark.parametrize(
    "line",
    [
        "api-key:",
        "api-key: #Abc123",
        "api-key: []",
        "api_key: ~",
        "api-key: ' '",
        "api-key:\n  - #Abc123",
        "allowed-origins:",
        "allowed-origins: []",
        "allowed-origins: '[\" \"]'",
    ],
)
def test_a_blank_key_or_origin_list_in_a_config_file_stops_start_up(glim, tmp_path, line):
    (tmp_path / "config.yaml").write_text(f"{line}\n")
    option = line.split(":")[0].replace("_", "-")
    assert option in start_up_error(glim, "--config", tmp_path / "config.yaml")


@pytest.mark.parametrize("value", ["", " \n"])
def test_a_blank_key_in_the_environment_stops_start_up(glim, monkeypatch, value):
    monkeypatch.setenv("VLLM_API_KEY", value)
    assert "VLLM_API_KEY is set but blank" in start_up_error(glim)


def test_one_api_key_cannot_tell_what_another_has_sent(glim):
    flags = ["--api-key", "alice", "bob", "--enable-prompt-tokens-details", "--max-model-len", 256]
    with glim.serve(TINY / "tiny-flash", *flags) as server:

        def is_cached(key, **fields):
            body = {"prompt": list(range(100, 200)), "max_tokens": 1} | fields
            reply = server.http.post("/v1/completions", json=body, headers={"x-api-key": key})
            return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

        assert [is_cached(key) for key in ("alice", "alice", "bob", "bob")] == [False, True, False, True]
        assert [is_cached(key, cache_salt="x") for key in ("alice", "bob", "bob")] == [False, False, True]
