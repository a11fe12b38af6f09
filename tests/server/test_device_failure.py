"""When the device fails, every client is told in its own dialect, and so is the health check."""

import json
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
    with faulty_glim.serve(TINY / "tiny-flash", *flags) as server, ExitStack() as stack:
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
