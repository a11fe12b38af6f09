"""When the device fails or hangs, every client and the health check are told, and the process ends."""

import json
import time
from contextlib import ExitStack

from support import TINY
from support.tools import user

FATAL_TOKEN = 7  # as in cli/faulty_kernels.c
CAUSE = "the device has failed: it has fallen off the bus"
ENDLESS = {"temperature": 0, "ignore_eos": True, "max_tokens": 8000}
REQUESTS = {
    "/v1/completions": {"prompt": "2+2="},
    "/v1/chat/completions": {"messages": user("Hi")},
    "/v1/messages": {"messages": user("Hi")},
    "/v1/responses": {"input": "Hi"},
}


def last_event(lines):
    events = [line.removeprefix("data: ") for line in lines if line.startswith("data: {")]
    return json.loads(events[-1])


def test_running_requests_end_in_the_error_and_later_ones_get_503(faulty_glim):
    flags = ["--kernels", "faulty/lost-device", "--max-model-len", "8K", "--num-gpu-blocks-override", 256]
    with faulty_glim.serve(TINY / "tiny-flash", *flags, exit_status=1) as server, ExitStack() as stack:
        streams = []
        for route, request in REQUESTS.items():
            body = request | ENDLESS | {"stream": True}
            streams.append(stack.enter_context(server.http.stream("POST", route, json=body)).iter_lines())
            next(streams[-1])
        assert server.http.get("/health").status_code == 200

        fatal = server.http.post("/v1/completions", json={"prompt": [FATAL_TOKEN]})
        assert (fatal.status_code, fatal.json()["error"]["message"]) == (500, CAUSE)
        text, chat, message, response = map(last_event, streams)
        assert text == chat == fatal.json()
        assert message == {"type": "error", "error": {"type": "api_error", "message": CAUSE}}
        assert (response["type"], response["response"]["error"]["message"]) == ("response.failed", CAUSE)

        later = [server.http.post(route, json=request | ENDLESS) for route, request in REQUESTS.items()]
        for reply in [*later, server.http.get("/health")]:
            assert (reply.status_code, reply.json()["error"]["message"]) == (503, CAUSE)
        server.process.wait(20)


def test_a_step_that_never_ends_fails_its_client_and_the_process(faulty_glim):
    flags = ["--kernels", "faulty/endless-step", "--step-timeout", 2, "--max-model-len", "8K"]
    with faulty_glim.serve(TINY / "tiny-dsa", *flags, exit_status=1) as server:
        # Neither an idle engine nor a busy one is stuck.
        time.sleep(4)
        deadline = time.monotonic() + 4
        while time.monotonic() < deadline:
            server.post("/v1/completions", **ENDLESS | {"prompt": "2+2=", "max_tokens": 200})

        fatal = server.http.post("/v1/completions", json={"prompt": [FATAL_TOKEN]})
        for reply in [fatal, server.http.get("/health")]:
            assert reply.status_code == 503
            assert "a step has not ended in 2 s (--step-timeout)" in reply.json()["error"]["message"]
        server.process.wait(20)
