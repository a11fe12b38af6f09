"""Valid, abandoned and malformed requests at once, with a small KV cache. GLIM_LOAD_SECONDS makes it long."""

import json
import os
import random
import re
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support import TINY
from support.expected import MODELS, all_cases

SECONDS = float(os.environ.get("GLIM_LOAD_SECONDS", "2"))
N_CLIENTS, N_PAGES, LONGEST_PROMPT = 12, 8, 450
HOST_TIER = {
    "kv_connector": "OffloadingConnector",
    "kv_role": "kv_both",
    "kv_connector_extra_config": {"cpu_bytes_to_use": 8 << 20},
}
FLAGS = [
    "--max-model-len", 512, "--max-num-seqs", 8, "--max-num-batched-tokens", 96,
    "--num-gpu-blocks-override", N_PAGES, "--kv-transfer-config", json.dumps(HOST_TIER),
    "--speculative-config", json.dumps({"method": "mtp", "num_speculative_tokens": 2}),
    "--disable-uvicorn-access-log",
]  # fmt: skip


def request_for(case, rng):
    """Returns the route and the body. Varying cache salts keep the prefix cache evicting."""
    body = case["request"] | {"temperature": 0, "return_token_ids": True, "cache_salt": str(rng.randrange(4))}
    body["max_tokens"] = rng.randint(1, min(len(case["output_ids"]), 24))
    return "/v1/chat/completions" if "messages" in body else "/v1/completions", body


def ask(server, case, rng):
    route, body = request_for(case, rng)
    for choice in server.post(route, **body)["choices"]:
        assert choice["token_ids"] == case["output_ids"][: body["max_tokens"]], case["name"]


def stream(server, case, rng):
    route, body = request_for(case, rng)
    choices = [choice for event in server.stream(route, **body) for choice in event["choices"]]
    ids = [token for choice in choices if choice["index"] == 0 for token in choice.get("token_ids") or []]
    assert ids == case["output_ids"][: body["max_tokens"]], case["name"]


def constrain(server, _case, rng):
    word = f"w{rng.randrange(100)}"
    reply = server.post("/v1/completions", prompt="2+2=", structured_outputs={"choice": [word]})
    assert reply["choices"][0]["text"] == word


def abandon(server, case, rng):
    route, body = request_for(case, rng)
    text = json.dumps(body | {"max_tokens": 60, "ignore_eos": True, "stream": rng.random() < 0.5})
    data = f"POST {route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(text)}\r\n\r\n{text}".encode()
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(data if rng.random() < 0.8 else data[: rng.randrange(len(data))])
        time.sleep(rng.random() * 0.2)


def garble(server, case, rng):
    route, body = request_for(case, rng)
    text = json.dumps(body)
    wrong = rng.choice([text[: rng.randrange(len(text))], json.dumps(body | {"top_p": "high"})])
    assert server.http.post(route, content=wrong).status_code == 400


def run_load(server, cases, seconds, seed):
    deadline = time.monotonic() + seconds

    def client(number):
        rng, done = random.Random(f"{seed} {number}"), Counter()
        while time.monotonic() < deadline:
            [act] = rng.choices([ask, stream, constrain, abandon, garble], [4, 4, 1, 2, 1])
            act(server, rng.choice(cases), rng)
            done[act.__name__] += 1
        return done

    with ThreadPoolExecutor(N_CLIENTS) as pool:
        return sum(pool.map(client, range(N_CLIENTS)), Counter())


def wait_until_all_is_free(server):
    deadline = time.monotonic() + 30
    while True:
        state = server.http.get("/health").json()
        held = state["pages"] - state["free_pages"], state["slots"] - state["free_slots"], state["waiting"]
        if held == (0, 0, 0):
            return state
        assert time.monotonic() < deadline, state
        time.sleep(0.05)


def resident_megabytes(server):
    """The resident memory of each mapping, keyed by its range of addresses."""
    text = Path(f"/proc/{server.process.pid}/smaps").read_text()
    found = re.findall(r"^(\w+-\w+) .*?^Rss: *(\d+)", text, re.M | re.S)
    return {addresses: int(kilobytes) / 1024 for addresses, kilobytes in found}


@pytest.mark.parametrize("model", MODELS)
def test_a_mixed_load_gets_only_right_answers_and_leaves_nothing_held(glim, model):
    cases = [case for case in all_cases(model).values() if len(case["prompt_ids"]) < LONGEST_PROMPT]
    exact = ["--dtype", "float32"] if glim.device == "cpu" else []
    with glim.serve(TINY / model, *FLAGS, *exact) as server:
        # The pools are reserved at start-up and become resident only slowly. All else counts as growth.
        done, sizes, reserved = Counter(), [], resident_megabytes(server)
        for half in range(2):
            done += run_load(server, cases, SECONDS / 2, half)
            state = wait_until_all_is_free(server)
            sizes.append(
                sum(size for place, size in resident_megabytes(server).items() if place not in reserved)
            )
    print(f"\n{done.total()} requests, {dict(done)}; {state['preemptions']} preemptions; {sizes} MB")
    assert done["ask"] and done["stream"]
    # A short load has not reached its peak by half time, and sanitizers hold on to freed memory.
    if SECONDS >= 60 and not glim.is_sanitized:
        assert sizes[1] < sizes[0] + 1
