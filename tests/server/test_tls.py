"""HTTPS: real clients, client certificates, and the limits that hold for plain HTTP."""

import json
import re
import socket
import ssl
from contextlib import ExitStack, contextmanager
from http.client import BadStatusLine, HTTPResponse

import httpx
import pytest

from support import TINY
from support.certificates import write_certificate
from support.connections import ENDLESS, ROUTE, SUM, encode, is_idle, read_json, read_status, wait_for_state
from support.tools import user

MODEL = TINY / "tiny-dsa"
# It makes each chunk of a stream 100 kB, so that a short answer overfills every buffer on the way.
LONG_NAME = "m" * 100_000
MAX_CONNECTIONS, SPARE_CONNECTIONS = 8, 64


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Self-signed certificates for 127.0.0.1, as NAME.crt and NAME.key."""
    folder = tmp_path_factory.mktemp("tls")
    for name in ["server", "friend", "stranger"]:
        write_certificate(folder, name)
    write_certificate(folder, "locked", password="secret")
    return folder


def trusting(files, identity=None):
    context = ssl.create_default_context(cafile=files / "server.crt")
    if identity:
        context.load_cert_chain(files / f"{identity}.crt", files / f"{identity}.key")
    return context


@contextmanager
def serve_tls(glim, context, *flags):
    with glim.serve(MODEL, "--max-model-len", "32K", "--max-num-seqs", 2, *flags) as server:
        server.url = server.url.replace("http:", "https:")
        server.context = context
        limits = httpx.Limits(max_connections=None)
        with httpx.Client(
            base_url=server.url, verify=context, timeout=120, trust_env=False, limits=limits
        ) as http:
            server.http = http
            yield server


@pytest.fixture(scope="module")
def secure(glim, files):
    flags = ["--ssl-certfile", files / "server.crt", "--ssl-keyfile", files / "server.key"]
    flags += ["--served-model-name", LONG_NAME, "tiny", "--max-connections", MAX_CONNECTIONS]
    with serve_tls(glim, trusting(files), *flags) as running:
        yield running


def connect(server):
    return socket.create_connection(("127.0.0.1", server.port), timeout=120)


def send(server, data):
    connection = server.context.wrap_socket(
        connect(server), server_hostname="127.0.0.1", suppress_ragged_eofs=False
    )
    connection.sendall(data)
    return connection


def test_the_openai_client_streams(secure):
    openai = pytest.importorskip("openai")
    assert f"listening on {secure.url}" in secure.log
    http = openai.DefaultHttpxClient(verify=secure.context, trust_env=False)
    with openai.OpenAI(
        base_url=f"{secure.url}/v1", api_key="unused", max_retries=0, http_client=http
    ) as client:
        messages = user("What is the capital of France?")
        chunks = client.chat.completions.create(model="tiny", messages=messages, temperature=0, stream=True)
        text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert text == "The capital of France is Paris."


def test_a_stream_over_http_1_0_ends_with_close_notify(secure):
    with send(secure, encode(SUM | {"stream": True}, "1.0")) as connection:
        assert connection.makefile("rb").read().endswith(b"data: [DONE]\n\n")


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_has_its_request_cancelled(secure, stream):
    start = len(secure.log)
    with send(secure, encode(ENDLESS | {"stream": stream})):
        wait_for_state(secure, lambda state: state["running"] == 1)
    generated = secure.wait_for_log(r"abandoned: \d+ prompt tokens, (\d+) generated", start)[1]
    assert int(generated) < ENDLESS["max_tokens"]
    wait_for_state(secure, is_idle)


@pytest.mark.heavy
def test_a_stalled_reader_is_not_queued_for_and_loses_nothing(secure):
    n_tokens, before = 400, wait_for_state(secure, is_idle)["steps"]
    request = ENDLESS | {"max_tokens": n_tokens, "stream": True, "return_token_ids": True}
    with send(secure, encode(request)) as connection:
        wait_for_state(secure, lambda state: state["steps"] >= before + n_tokens)
        *events, _ = re.findall(r"data: (.*)\n\n", read_status(connection)[1])
    assert sum(len(json.loads(event)["choices"][0]["token_ids"]) for event in events) == n_tokens
    assert len(events) < n_tokens / 2


def test_a_pipelined_request_that_ends_just_past_the_read_limit_is_answered(secure):
    with send(secure, encode(ENDLESS | {"max_tokens": 100})) as connection:
        second = encode(SUM | {"padding": "x" * (66 << 10)}).replace(b"keep-alive", b"close")
        # The short first record makes the limit of 64 KiB fall inside the last one.
        connection.sendall(second[:9000])
        connection.sendall(second[9000:])
        assert connection.makefile("rb").read().count(b"HTTP/1.1 200") == 2


def test_a_body_that_is_too_large_gets_its_413(secure):
    assert secure.http.post(ROUTE, content=b" " * ((32 << 20) + 1)).status_code == 413


def test_idle_connections_and_unfinished_handshakes_make_room(secure):
    with ExitStack() as stack:
        idle = stack.enter_context(send(secure, b"GET /version HTTP/1.1\r\n\r\n"))
        assert read_status(idle)[0] == 200
        silent = [
            stack.enter_context(connect(secure)) for _ in range(MAX_CONNECTIONS + SPARE_CONNECTIONS + 1)
        ]
        assert "too many connections" in read_json(idle)["error"]["message"]
        assert silent[0].recv(1) == b""
        with send(secure, encode(SUM)) as connection:
            assert read_json(connection)["choices"][0]["text"] == "4"


def test_plain_http_gets_no_answer_and_harms_nobody(secure):
    with connect(secure) as connection, HTTPResponse(connection) as reply:
        connection.sendall(encode(SUM))
        with pytest.raises((ConnectionError, BadStatusLine)):
            reply.begin()
    with send(secure, encode(SUM)) as connection:
        assert read_json(connection)["choices"][0]["text"] == "4"


def test_client_certificates_ciphers_and_a_combined_file_saved_on_windows(glim, files, tmp_path):
    both = (files / "server.crt").read_text() + (files / "server.key").read_text()
    (tmp_path / "both.pem").write_text(both, encoding="utf-8-sig", newline="\r\n")
    cipher = "ECDHE-ECDSA-CHACHA20-POLY1305"
    flags = ["--ssl-certfile", tmp_path / "both.pem", "--ssl-ciphers", cipher]
    flags += ["--ssl-cert-reqs", 2, "--ssl-ca-certs", files / "friend.crt"]
    with serve_tls(glim, trusting(files, "friend"), *flags) as server:
        assert server.http.get("/health").status_code == 200
        for identity in [None, "stranger"]:
            with pytest.raises(httpx.TransportError):
                httpx.get(
                    f"{server.url}/health", verify=trusting(files, identity), trust_env=False, timeout=120
                )
        server.context.maximum_version = ssl.TLSVersion.TLSv1_2
        with send(server, b"") as connection:
            assert connection.cipher()[0] == cipher


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--ssl-keyfile server.key", "need --ssl-certfile"),
        ("--ssl-certfile absent.crt", "absent.crt cannot be used: No such file"),
        ("--ssl-certfile server.crt", "give --ssl-keyfile too"),
        ("--ssl-certfile server.key", "server.key cannot be used"),
        (
            "--ssl-certfile server.crt --ssl-keyfile friend.key",
            "friend.key cannot be used: key values mismatch",
        ),
        ("--ssl-certfile locked.crt --ssl-keyfile locked.key", "has a password"),
        ("--ssl-certfile server.crt --ssl-keyfile server.key --ssl-cert-reqs 2", "needs --ssl-ca-certs"),
        ("--ssl-certfile server.crt --ssl-keyfile server.key --ssl-ciphers none", "no cipher match"),
        ("--ssl-certfile=", "--ssl-certfile"),
    ],
)
def test_bad_settings_stop_start_up_before_the_model_is_read(glim, files, monkeypatch, flags, words):
    monkeypatch.chdir(files)
    result = glim.run("serve", "absent", "--port", 0, *flags.split())
    assert (result.returncode != 0, words in result.stderr) == (True, True), result.stderr
