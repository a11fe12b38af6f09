"""Streams that wait in the queue send keep-alives, which the real clients pass over."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from support import TINY
from support.connections import ENDLESS, ONE_AT_A_TIME, encode, send, wait_for_state
from support.tools import user

openai = pytest.importorskip("openai")
anthropic = pytest.importorskip("anthropic")

QUESTION, ANSWER = "What is the capital of France?", "The capital of France is Paris."
RAW_STREAMS = [
    ("/v1/completions", {"prompt": "2+2="}, ": keep-alive", 2),
    ("/v1/chat/completions", {"messages": user("Hi")}, ": keep-alive", 2),
    ("/v1/messages", {"messages": user("Hi"), "max_tokens": 1}, "event: ping", 2),
    ("/v1/responses", {"input": "Hi"}, "event: response.in_progress", 3),
]


def ask_chat(completions):
    with completions.stream(model="m", messages=user(QUESTION), temperature=0) as stream:
        return stream.get_final_completion().choices[0].message.content


def ask_responses(responses):
    with responses.stream(model="m", input=QUESTION, temperature=0) as stream:
        events = list(stream)
        assert [event.sequence_number for event in events] == list(range(len(events)))
        types = [event.type for event in events]
        assert types[:3] == ["response.created", "response.in_progress", "response.in_progress"]
        return stream.get_final_response().output_text


def ask_messages(messages):
    request = {"model": "m", "messages": user(QUESTION), "max_tokens": 200, "extra_body": {"temperature": 0}}
    with messages.stream(**request) as stream:
        return stream.get_final_text()


def test_every_dialect_keeps_a_queued_stream_alive(glim):
    flags = [*ONE_AT_A_TIME, "--served-model-name", "m", "--sse-keep-alive-interval", 1]
    with glim.serve(TINY / "tiny-flash", *flags) as server, ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor(3))
        settings = {"api_key": "unused", "max_retries": 0}
        ours = openai.OpenAI(
            base_url=f"{server.url}/v1", http_client=openai.DefaultHttpxClient(trust_env=False), **settings
        )
        theirs = anthropic.Anthropic(
            base_url=server.url, http_client=anthropic.DefaultHttpxClient(trust_env=False), **settings
        )
        stack.enter_context(ours)
        stack.enter_context(theirs)
        askers = [
            (ask_chat, ours.chat.completions),
            (ask_responses, ours.responses),
            (ask_messages, theirs.messages),
        ]
        with send(server, encode(ENDLESS)):
            wait_for_state(server, lambda state: state["running"] == 1)
            answers = [pool.submit(ask, api) for ask, api in askers]
            wait_for_state(server, lambda state: state["waiting"] == 3)
            # These streams begin later, so the clients' have had as many keep-alives by the time that these have.
            with ExitStack() as raw:
                replies = [
                    raw.enter_context(server.http.stream("POST", route, json=body | {"stream": True}))
                    for route, body, _, _ in RAW_STREAMS
                ]
                for reply, (route, _, keep_alive, count) in zip(replies, RAW_STREAMS, strict=True):
                    lines = (x for x in reply.iter_lines() if x.startswith(("event", ":", 'data: {"id"')))
                    seen = [next(lines) for _ in range(count)]
                    assert seen[-2:] == [keep_alive] * 2, route
            # An error that is found before a request is queued keeps its status.
            assert server.http.post("/v1/messages", json={"stream": True}).status_code == 400
        assert [answer.result() for answer in answers] == [ANSWER] * 3
