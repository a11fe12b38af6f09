"""Requests over bare sockets, for clients that misbehave, and the server's state meanwhile."""

import json
import select
import socket
import time
from http.client import HTTPResponse

ROUTE = "/v1/completions"
ENDLESS = {"prompt": [1, 2, 3], "max_tokens": 30000, "ignore_eos": True}
SUM = {"prompt": "2+2=", "temperature": 0}
ONE_AT_A_TIME = ["--max-num-seqs", 1, "--max-num-batched-tokens", 8, "--max-model-len", "32K"]


def encode(request, version="1.1", route=ROUTE):
    body = json.dumps(request)
    head = f"POST {route} HTTP/{version}\r\nHost: localhost\r\nConnection: keep-alive\r\nContent-Length: {len(body)}"
    return f"{head}\r\n\r\n{body}".encode()


def send(server, data):
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=60)
    connection.sendall(data)
    return connection


def read_json(connection):
    reply = HTTPResponse(connection)
    reply.begin()
    with reply:
        return json.load(reply)


def read_status(connection):
    """The status of the reply, and its body as text."""
    with HTTPResponse(connection) as reply:
        reply.begin()
        return reply.status, reply.read().decode()


def has_reply(connection):
    return bool(select.select([connection], [], [], 0)[0])


def wait_for_state(server, holds):
    deadline = time.monotonic() + 20
    while not holds(state := server.http.get("/health").json()):
        assert time.monotonic() < deadline, state
        time.sleep(0.01)
    return state


def is_idle(state):
    return (state["running"], state["waiting"], state["free_pages"], state["free_slots"]) == (
        (0, 0, state["pages"], state["slots"])
    )
