"""What an operator sees: the log's formats, request ids, the periodic line, and /health during start-up."""

import json
import os
import re
import shutil
import time
from datetime import datetime, timezone

import pytest

from support import TINY
from support.connections import ENDLESS, ROUTE, SUM, encode, read_status, send, wait_for_state
from support.tools import user

FLASH = TINY / "tiny-flash"
SMALL = ["--max-model-len", "32K", "--max-num-seqs", 1]
STARTING = r"/health at 127\.0\.0\.1:(\d+)"


@pytest.fixture(scope="module")
def verbose(glim):
    """A server behind a proxy's prefix that logs JSON, at the debug level."""
    flags = [
        "--logging-config.formatter",
        "json",
        "--logging-config.log_level",
        "ERROR",
        "--log-level",
        "DEBUG",
    ]
    flags += ["--trust-remote-code", "--log-stats-interval", 0.05, "--root-path", "/team/llm/"]
    flags += ["--disable-access-log-for-endpoints", "/health, /metrics", "--api-key", "KEY"]
    flags += ["--speculative-config", '{"method": "mtp", "num_speculative_tokens": 2, "adaptive": false}']
    with glim.serve(FLASH, *SMALL, *flags, "--served-model-name", "org/a b") as running:
        running.http.headers["Authorization"] = "Bearer KEY"
        yield running


def records(server, start=0):
    return [json.loads(line) for line in server.log[start:].splitlines()]


def record_of(server, request_id):
    return json.loads(server.wait_for_log(rf'(?m)^.*"request_id":"{request_id}".*$')[0])


def test_every_line_starts_with_the_time_and_start_up_is_short(glim, server):
    before = datetime.now(timezone.utc).replace(microsecond=0)
    server.http.get("/version", headers={"X-Request-Id": "clock"})
    stamp = server.wait_for_log(r"(\S+)Z glim: \[clock\] 127\.0\.0\.1 GET /version 200\n")[1]
    assert before <= datetime.fromisoformat(f"{stamp}+00:00") <= datetime.now(timezone.utc)
    assert all(re.match(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z glim: ", x) for x in server.log.splitlines())
    assert ("kernel for" in server.log) == bool(glim.kernels)


def test_a_forced_kernel_brings_the_table(glim):
    with glim.serve(FLASH, *SMALL, "--device", "cpu", "--kernels", "attend=cpu/reference") as server:
        assert re.search(r"glim: kernel for attend +cpu/reference", server.log)


def test_json_lines_begin_with_the_notices_about_the_command_line(verbose):
    first, *rest = records(verbose)
    assert (first["levelname"], "--trust-remote-code" in first["message"]) == ("WARNING", True)
    assert (first["name"], first["process"]) == ("glim", verbose.process.pid)
    assert any(x["message"].startswith("kernel for") for x in rest)


def test_an_error_is_json_too_and_the_level_hides_notices(glim, tmp_path):
    flags = ["--logging-config", '{"formatter": "json", "log_level": "ERROR"}', "--trust-remote-code"]
    [line] = glim.run("serve", tmp_path / 'a"\nb', "--port", 0, *flags).stderr.splitlines()
    assert (json.loads(line)["levelname"], 'a"\nb' in json.loads(line)["message"]) == ("ERROR", True)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--log-level", "loud"], "'loud' is not a log level"),
        (["--logging-config.formatter", "xml"], "formatter must be text or json"),
        (["--logging-config.pylogging_config_file", "a.json"], "pylogging_config_file is not supported"),
    ],
)
def test_bad_settings_are_usage_errors(glim, flags, words):
    result = glim.run("serve", FLASH, *flags)
    assert (result.returncode, words in result.stderr) == (2, True), result.stderr


def test_a_request_has_one_id_in_its_header_its_body_and_its_line(verbose):
    reply = verbose.http.post(ROUTE, json=SUM)
    made = reply.headers["x-request-id"]
    assert (len(made), reply.json()["id"]) == (32, f"cmpl-{made}")
    record, usage = record_of(verbose, made), reply.json()["usage"]
    expected = {"client": "127.0.0.1", "method": "POST", "path": ROUTE, "status": 200}
    expected |= {name: usage[name] for name in ("prompt_tokens", "completion_tokens")}
    assert {name: record[name] for name in expected} == expected
    assert record["message"].endswith(f"(request {record['engine_request']})")


@pytest.mark.parametrize(
    ("route", "body", "status"),
    [
        ("/v1/chat/completions", {"messages": user("Hi"), "max_tokens": 1, "stream": True}, 200),
        ("/v1/messages", {"messages": user("Hi"), "max_tokens": 1}, 200),
        ("/v1/responses", {"input": 5}, 400),
        ("/absent", {}, 404),
    ],
)
def test_a_given_id_is_echoed_and_logged(verbose, route, body, status):
    reply = verbose.http.post(route, json=body, headers={"X-Request-Id": f"for-{route}"})
    assert (reply.status_code, reply.headers["x-request-id"]) == (status, f"for-{route}")
    assert record_of(verbose, f"for-{route}")["status"] == status


@pytest.mark.parametrize(
    ("given", "taken"),
    [
        (b'a"\\%s%n', 'a"\\%s%n'),
        (b"x] 10.0.0.1 GET", "x]%2010.0.0.1%20GET"),
        (b"\x1b[2J\xe2\x80\xa8\xff", "%1B[2J%E2%80%A8%FF"),
        (b"y" * 255 + b"\xff" * 9000, "y" * 255),
    ],
)
def test_an_id_stays_text(server, given, taken):
    request = encode(SUM).replace(b"Connection: keep-alive", b"Connection: close\r\nX-Request-Id: " + given)
    with send(server, request) as connection:
        head, body = connection.makefile("rb").read().decode().split("\r\n\r\n")
    assert f"\r\nX-Request-Id: {taken}\r\n" in head
    assert json.loads(body)["id"] == f"cmpl-{taken}"
    server.wait_for_log(re.escape(f"glim: [{taken}] 127.0.0.1 POST {ROUTE} 200"))


def test_listed_paths_are_not_logged(verbose):
    for path in ["/health", "/team/llm/metrics?x=1", "/ping"]:
        assert verbose.http.get(path, headers={"X-Request-Id": "probe"}).status_code == 200
    assert record_of(verbose, "probe")["path"] == "/ping"


def test_the_periodic_line_follows_the_load_and_then_falls_silent(verbose):
    start = len(verbose.log)
    endless = encode(ENDLESS).replace(b"Host:", b"Authorization: Bearer KEY\r\nHost:")
    with send(verbose, endless), send(verbose, endless):
        line = verbose.wait_for_log(r"(?m)^.*Running: 1 reqs, Waiting: 1 reqs.*acceptance rate.*$", start)[0]
    busy = json.loads(line)
    assert (busy["generation_tokens_per_second"] > 0, 0 < busy["kv_cache_percent"] < 100) == (True, True)
    assert busy["mean_acceptance_length"] == pytest.approx(
        1 + 2 * busy["draft_acceptance_percent"] / 100, 1e-3
    )
    wait_for_state(verbose, lambda state: state["running"] + state["waiting"] == 0)
    verbose.wait_for_log(
        "generation throughput: 0.0 tokens/s, Running: 0 reqs, Waiting: 0", verbose.log.index(line)
    )


def test_routes_are_served_with_and_without_the_root_path(verbose):
    for prefix in ["", "/team/llm"]:
        assert verbose.post(f"{prefix}{ROUTE}", **SUM)["choices"][0]["text"] == "4"
        assert verbose.http.get(f"{prefix}/page/chat.js").status_code == 200
        for path in ["/v1/models", "/v1/models/org/a%20b"]:
            assert verbose.http.get(prefix + path, headers={"Authorization": ""}).status_code == 401
    assert verbose.http.get("/team/llm").headers["location"] == "/team/llm/"
    for path in ["/team/llmhealth", "/team/health", "/team/llm/team/llm/health"]:
        assert verbose.http.get(path).status_code == 404


def test_a_model_is_retrieved_by_its_id(verbose):
    openai = pytest.importorskip("openai")
    http = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=f"{verbose.url}/team/llm/v1", api_key="KEY", http_client=http) as client:
        assert client.models.retrieve("org/a b") == client.models.list().data[0]
        with pytest.raises(openai.NotFoundError, match="`org/a` does not exist"):
            client.models.retrieve("org/a")
    assert verbose.http.get("/v1/models/org/a%20b").json()["id"] == "org/a b"
    assert [verbose.http.get(f"/v1/models/{x}").status_code for x in ["", "org/a%20b%00", "%ff"]] == [404] * 3


@pytest.mark.parametrize("ranks", [[], ["-tp", 2, "--device", "cpu"]])
def test_requests_get_503_until_the_model_is_loaded(glim, tmp_path, ranks):
    # Start-up waits at the chat template, before any rank is forked, until the pipe is written.
    template = tmp_path / "template.jinja"
    os.mkfifo(template)
    with glim.serve(FLASH, *SMALL, *ranks, "--chat-template", template, ready=STARTING) as server:
        cause = "the server is starting: finding the checkpoint"
        for reply in [server.http.get("/health"), server.http.post(ROUTE, json=SUM)]:
            assert (reply.status_code, reply.json()["error"]["message"]) == (503, cause)
        reply = server.http.post("/v1/messages", json={})
        assert reply.json() == {"type": "error", "error": {"type": "api_error", "message": cause}}
        with template.open("wb") as pipe, (FLASH / "chat_template.jinja").open("rb") as source:
            shutil.copyfileobj(source, pipe)
        # One connection lasts through the fork and the change of threads.
        with send(server, b"") as connection:
            while (status := probe(connection))[0] == 503:
                assert re.search(
                    r"starting: (finding the|planning memory|loading weights, \d+% of|captur)", status[1]
                )
        assert status[0] == 200
        server.wait_for_log("GET /health 200")
        assert "GET /health 503" not in server.log
        assert server.post(ROUTE, **SUM)["choices"][0]["text"] == "4"


def probe(connection):
    time.sleep(0.005)
    connection.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
    return read_status(connection)
