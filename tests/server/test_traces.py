"""Spans, as gRPC's own server and OpenTelemetry's own message types receive them."""

import os
import queue
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest import mock

import pytest

from support import TINY
from support.certificates import write_certificate
from support.connections import ENDLESS, ROUTE, SUM, encode, send, wait_for_state
from support.tools import user

grpc = pytest.importorskip("grpc")
messages = pytest.importorskip("opentelemetry.proto.collector.trace.v1.trace_service_pb2")
services = pytest.importorskip("opentelemetry.proto.collector.trace.v1.trace_service_pb2_grpc")

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
PROTOCOL = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"


def attributes(owner):
    return {x.key: getattr(x.value, x.value.WhichOneof("value")) for x in owner.attributes}


class Collector(services.TraceServiceServicer):
    def __init__(self):
        self.spans = queue.Queue()
        self.refusals = 0
        self.headers = self.resource = None

    def take(self, request, headers):
        (batch,) = request.resource_spans
        self.headers, self.resource = headers, attributes(batch.resource)
        for span in batch.scope_spans[0].spans:
            self.spans.put(span)

    def Export(self, request, context):  # noqa: N802
        if self.refusals > 0:
            self.refusals -= 1
            context.abort(grpc.StatusCode.UNAVAILABLE, "restarting")
        self.take(request, dict(context.invocation_metadata()))
        return messages.ExportTraceServiceResponse()

    def next_span(self):
        return self.spans.get(timeout=120)


@contextmanager
def grpc_collector(credentials=None):
    collector, server = Collector(), grpc.server(ThreadPoolExecutor(1))
    services.add_TraceServiceServicer_to_server(collector, server)
    address = "127.0.0.1:0"
    port = server.add_secure_port(address, credentials) if credentials else server.add_insecure_port(address)
    server.start()
    try:
        yield collector, f"127.0.0.1:{port}"
    finally:
        server.stop(None).wait()


@contextmanager
def traced(glim, endpoint, **variables):
    flags = ["--max-model-len", "32K", "--max-num-seqs", 2, "--otlp-traces-endpoint", endpoint]
    with ExitStack() as stack:
        with mock.patch.dict(
            os.environ, {"no_proxy": "127.0.0.1", "OTEL_BSP_SCHEDULE_DELAY": "1"} | variables
        ):
            server = stack.enter_context(glim.serve(TINY / "tiny-dsa", *flags, "--served-model-name", "tiny"))
        yield server


@pytest.fixture(scope="module")
def pair(glim):
    variables = {
        "OTEL_SERVICE_NAME": "decode",
        "OTEL_RESOURCE_ATTRIBUTES": "service.name=other, k8s.pod.name = a%2Cb%ff,",
        "OTEL_EXPORTER_OTLP_HEADERS": "Authorization=Basic%20c2VjcmV0==",
    }
    with grpc_collector() as (collector, address), traced(glim, f"grpc://{address}", **variables) as server:
        yield server, collector


def test_a_span_has_vllms_name_and_attributes_and_joins_the_callers_trace(pair):
    server, collector = pair
    headers = {"traceparent": f"00-{TRACE}-{PARENT}-01", "tracestate": "a=b", "X-Request-Id": "mine"}
    body = {"prompt": [1] * 30, "max_tokens": 7, "ignore_eos": True, "n": 2, "temperature": 0.7, "top_p": 0.9}
    before = time.time_ns()
    assert server.http.post(ROUTE, json=body, headers=headers).status_code == 200
    span = collector.next_span()
    assert (span.name, span.kind, span.status.code) == ("llm_request", span.SPAN_KIND_SERVER, 0)
    assert (span.trace_id.hex(), span.parent_span_id.hex(), span.trace_state) == (TRACE, PARENT, "a=b")
    assert (len(span.span_id), span.span_id != span.parent_span_id) == (8, True)
    assert before - 10**9 < span.start_time_unix_nano < span.end_time_unix_nano < time.time_ns()
    found = {key.removeprefix("gen_ai."): value for key, value in attributes(span).items()}
    seconds = {key.removeprefix("latency."): found.pop(key) for key in list(found) if "latency" in key}
    assert found == {
        "request.id": "mine",
        "request.temperature": 0.7,
        "request.top_p": 0.9,
        "request.n": 2,
        "request.max_tokens": 7,
        "response.model": "tiny",
        "usage.prompt_tokens": 30,
        "usage.completion_tokens": 14,
    }
    prefill, decode = seconds["time_in_model_prefill"], seconds["time_in_model_decode"]
    assert (prefill > 0, decode > 0, seconds["time_in_model_inference"]) == (
        True,
        True,
        pytest.approx(prefill + decode),
    )
    assert seconds["time_in_queue"] + prefill < seconds["time_to_first_token"] < seconds["e2e"] - decode
    assert (collector.resource["service.name"], collector.resource["k8s.pod.name"]) == ("decode", "a,b\ufffd")
    assert collector.headers["authorization"] == "Basic c2VjcmV0=="


@pytest.mark.parametrize(
    "header",
    [
        f"00-{TRACE}-{PARENT}-01",
        f"01-{TRACE}-{PARENT}-03-later",
        f"00-{TRACE}-{PARENT}-01-later",
        f"ff-{TRACE}-{PARENT}-01",
        f"00-{TRACE.upper()}-{PARENT}-01",
        f"00-{'0' * 32}-{PARENT}-01",
        f"00-{TRACE}-{'0' * 16}-01",
        f"00-{TRACE}-{PARENT}",
        f"00-{TRACE}0-{PARENT}-01",
        "00",
    ],
)
def test_traceparent_is_read_as_opentelemetry_reads_it(pair, header):
    trace = pytest.importorskip("opentelemetry.trace")
    reader = pytest.importorskip(
        "opentelemetry.trace.propagation.tracecontext"
    ).TraceContextTextMapPropagator()
    is_valid = trace.get_current_span(reader.extract({"traceparent": header})).get_span_context().is_valid
    server, collector = pair
    body = {"messages": user("Hi"), "max_tokens": 1}
    assert server.http.post("/v1/messages", json=body, headers={"traceparent": header}).status_code == 200
    span = collector.next_span()
    assert (span.trace_id.hex() == TRACE, span.parent_span_id.hex()) == (is_valid, PARENT if is_valid else "")
    assert len(span.trace_id) == 16


def test_only_sampled_requests_that_reach_the_engine_have_spans(pair):
    server, collector = pair
    server.http.post(ROUTE, json=SUM, headers={"traceparent": f"00-{TRACE}-{PARENT}-00"})
    server.http.post(ROUTE, json={"prompt": 1})
    server.post("/tokenize", prompt="a")
    with send(server, encode(ENDLESS)):
        wait_for_state(server, lambda state: state["running"] == 1)
    assert attributes(collector.next_span())["gen_ai.request.max_tokens"] == ENDLESS["max_tokens"]


def test_a_batch_is_sent_again_and_then_reported_lost(pair):
    server, collector = pair
    collector.refusals = 1
    server.post(ROUTE, **SUM)
    collector.next_span()
    collector.refusals = 3
    server.post(ROUTE, **SUM)
    server.wait_for_log("1 span did not reach --otlp-traces-endpoint: gRPC status 14: restarting")


def test_grpc_over_tls(glim, tmp_path):
    certificate, key = write_certificate(tmp_path, "collector")
    credentials = grpc.ssl_server_credentials([(key.read_bytes(), certificate.read_bytes())])
    with (
        grpc_collector(credentials) as (collector, address),
        traced(glim, f"https://{address}", OTEL_EXPORTER_OTLP_CERTIFICATE=str(certificate)) as server,
    ):
        server.post(ROUTE, **SUM)
        assert collector.next_span().name == "llm_request"


def test_http_with_a_ratio_and_the_last_batch_at_exit(glim):
    collector = Collector()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            collector.take(
                messages.ExportTraceServiceRequest.FromString(body), (self.path, self.headers["Content-Type"])
            )
            self.send_response(200)
            self.end_headers()

    variables = {PROTOCOL: "http/protobuf", "OTEL_BSP_SCHEDULE_DELAY": "9000000"}
    variables |= {"OTEL_TRACES_SAMPLER": "traceidratio", "OTEL_TRACES_SAMPLER_ARG": "0.25"}
    with HTTPServer(("127.0.0.1", 0), Handler) as receiver:
        threading.Thread(target=receiver.handle_request, daemon=True).start()
        with traced(glim, f"http://127.0.0.1:{receiver.server_port}/v1/traces", **variables) as server:
            for low, flags in [("4" + "0" * 15, "01"), ("3" + "f" * 15, "00")]:
                server.http.post(
                    ROUTE, json=SUM, headers={"traceparent": f"00-{'f' * 16}{low}-{PARENT}-{flags}"}
                )
        assert (collector.next_span().trace_id.hex()[16:], collector.spans.empty()) == ("3" + "f" * 15, True)
    assert (collector.headers, collector.resource["service.name"]) == (
        ("/v1/traces", "application/x-protobuf"),
        "glim",
    )


def test_a_silent_collector_holds_up_neither_requests_nor_the_exit(glim):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(120)
        with ExitStack() as held, traced(glim, f"127.0.0.1:{silent.getsockname()[1]}") as server:
            server.post(ROUTE, **SUM)
            held.enter_context(silent.accept()[0])
            assert server.post(ROUTE, **SUM)["choices"][0]["text"] == "4"
    assert "did not reach --otlp-traces-endpoint: the collector did not answer in time" in server.log


@pytest.mark.parametrize(
    ("endpoint", "variables", "words"),
    [
        ("http://127.0.0.1:4318/v1/traces", {}, f"set {PROTOCOL}=http/protobuf"),
        ("127.0.0.1:4318", {PROTOCOL: "http/protobuf"}, "takes a whole URL"),
        ("127.0.0.1:4317", {PROTOCOL: "http/json"}, "must be grpc or http/protobuf"),
        ("127.0.0.1:4317", {"OTEL_TRACES_SAMPLER": "jaeger_remote"}, "not 'jaeger_remote'"),
        (
            "127.0.0.1:4317",
            {"OTEL_TRACES_SAMPLER": "traceidratio", "OTEL_TRACES_SAMPLER_ARG": "10"},
            "from 0 to 1",
        ),
        ("127.0.0.1:4317", {"OTEL_EXPORTER_OTLP_HEADERS": "a=secret%0Ab: c"}, "control character"),
        ("127.0.0.1:4317", {"OTEL_EXPORTER_OTLP_HEADERS": "secret"}, "key=value"),
    ],
)
def test_bad_settings_stop_start_up_before_the_model_is_read(glim, endpoint, variables, words):
    with mock.patch.dict(os.environ, variables):
        result = glim.run("serve", "absent", "--port", 0, "--otlp-traces-endpoint", endpoint)
    assert (result.returncode, words in result.stderr, "secret" in result.stderr) == (1, True, False), (
        result.stderr
    )
