"""What a router sees: KV events, the /render routes and /reset_prefix_cache."""

import ast
import random
import sys
import time
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import TINY
from support.images import encoded, image_part, random_image
from support.layouts import listening_ports, tier_flags

msgspec = pytest.importorskip("msgspec")
zmq = pytest.importorskip("zmq")

from support.kv_events import PAGE, endpoint_of, events_flags, index_of, replay, zmq_socket  # noqa: E402

FLASH = TINY / "tiny-flash"
SMALL = ["--max-model-len", 256, "--max-num-seqs", 2, "--enable-prompt-tokens-details", "--device", "cpu"]
EVICTING = [*SMALL, "--num-gpu-blocks-override", 6, "--server-dev-mode"]
TOPIC = "kv@pod@tiny"
KEYS = ["first-secret-key", "second-secret-key"]
HOST_BYTES = {"tiny-flash": 4 << 20, "tiny-dsa": 3 << 20}  # too few for the prompts of check_predictions()


def prompt_of(seed, length=PAGE + 1):
    return random.Random(seed).choices(range(900), k=length)


def cached_tokens(server, prompt, **fields):
    reply = server.post("/v1/completions", prompt=prompt, **{"max_tokens": 1} | fields)
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def reset(server, **parameters):
    reply = server.http.post("/reset_prefix_cache", params=parameters)
    assert reply.status_code == 200, reply.text
    return reply.json()["success"]


@pytest.fixture(scope="module")
def publisher(glim):
    flags = [*EVICTING, *events_flags(topic=TOPIC), "--api-key", *KEYS]
    with glim.serve(FLASH, *flags) as server:
        server.http.headers["Authorization"] = f"Bearer {KEYS[0]}"
        yield server


def check_predictions(server, index, n_requests, **model):
    """Sends prompts that share pages, and needs each one's cached tokens to be as the events said."""
    choices = random.Random(0)
    pages = [prompt_of(f"page {i}", PAGE) for i in range(2)]
    predictions = []
    for _ in range(n_requests):
        prompt = sum(choices.choices(pages, k=choices.choice([1, 2, 2, 3])), []) + [choices.randrange(2)]
        salt = choices.choice([None, None, None, "sält"])
        predictions.append(index.cached_tokens(prompt, salt=salt, **model))
        assert cached_tokens(server, prompt, cache_salt=salt) == predictions[-1]
    assert {0, PAGE, 2 * PAGE} <= set(predictions)
    return {(event["type"], event["medium"]) for event in index.events if "medium" in event}


def test_a_subscriber_predicts_every_hit_through_evictions(publisher):
    with index_of(publisher) as index:
        assert check_predictions(publisher, index, 16) == {("BlockStored", "GPU"), ("BlockRemoved", "GPU")}
        kinds = {
            (e["group_idx"], e["kv_cache_spec_kind"]) for e in index.events if e["type"] == "BlockStored"
        }
        assert kinds == {(0, "mla_attention"), (1, "mamba")}


def vllm_decoder(source):
    """Decodes with the message types in vLLM's source. The rest of that module would need all of vLLM."""
    tree = ast.parse((source / "distributed/kv_events.py").read_text(encoding="utf-8"))
    end = next(i for i, node in enumerate(tree.body) if getattr(node, "name", "") == "KVEventBatch")
    tree.body = [node for node in tree.body[: end + 1] if isinstance(node, ast.ClassDef)]
    module = sys.modules["vllm_kv_events"] = types.ModuleType("vllm_kv_events")
    exec("import msgspec\nfrom typing import Any\nExternalBlockHash = bytes | int", module.__dict__)
    exec(compile(tree, "kv_events.py", "exec"), module.__dict__)
    decoder = msgspec.msgpack.Decoder(type=module.KVEventBatch)

    def decode(payload):
        batch = decoder.decode(payload)
        events = [msgspec.structs.asdict(event) | {"type": type(event).__name__} for event in batch.events]
        for event, sent in zip(events, msgspec.msgpack.decode(payload)[1], strict=True):
            assert set(sent) <= set(event)
        assert abs(batch.ts - time.time()) < 3600
        return batch.ts, events, batch.data_parallel_rank

    return decode


@pytest.mark.extended
@pytest.mark.parametrize(("model", "drafts"), [("tiny-flash", 0), ("tiny-flash", 1), ("tiny-dsa", 1)])
def test_vllms_message_types_track_the_cache_through_evictions(glim, tmp_path, model, drafts):
    from support.vllm_source import find_source

    speculation = ["--speculative-config", '{"method": "mtp"}'] * drafts
    flags = [*EVICTING, *events_flags(), *speculation, *tier_flags(HOST_BYTES[model])]
    with (
        glim.serve(TINY / model, *flags) as server,
        index_of(server, decode=vllm_decoder(find_source(tmp_path))) as index,
    ):
        seen = check_predictions(server, index, 100, is_hybrid=model == "tiny-flash", lookahead=drafts)
        assert seen == {
            (kind, medium) for kind in ["BlockStored", "BlockRemoved"] for medium in ["GPU", "CPU"]
        }
        assert server.metric("prefix_cache_host_hits_total") > 0
        assert reset(server)
        index.catch_up()
        assert index.events[-1] == {"type": "AllBlocksCleared"}


def receive_some(server, subscriber):
    """A subscription takes a moment to reach the publisher, so this asks until it has."""
    deadline = time.monotonic() + 120
    while not subscriber.poll(50):
        assert time.monotonic() < deadline
        cached_tokens(server, prompt_of(time.monotonic()))
    return subscriber.recv_multipart()


def test_live_batches_are_those_that_are_replayed(publisher):
    with zmq_socket(zmq.SUB) as subscriber, zmq_socket(zmq.DEALER) as dealer:
        subscriber.subscribe("kv@")
        subscriber.connect(endpoint_of(publisher, "published"))
        dealer.connect(endpoint_of(publisher, "replayed"))
        first = receive_some(publisher, subscriber)
        cached_tokens(publisher, prompt_of("one more"))
        for malformed in [[b""], [b"", b"short"], [b"", bytes(8), b"more"]]:
            dealer.send_multipart(malformed)
        replayed = replay(dealer, int.from_bytes(first[1], "big"))
        assert first[0] == TOPIC.encode() and len(replayed) > 1
        assert replayed == [first, *(subscriber.recv_multipart() for _ in replayed[1:])]
        assert replay(dealer, 2**64 - 1) == []


def test_events_have_the_salt_and_the_images_that_a_router_knows_and_not_the_api_key(publisher):
    content = [{"type": "text", "text": "Look. " * 4}, image_part(encoded(random_image(224, 224)))]
    body = {"messages": [{"role": "user", "content": [*content, {"type": "text", "text": "What? " * 20}]}]}
    body |= {"cache_salt": "pepper", "max_tokens": 1}
    rendered = publisher.post("/v1/chat/completions/render", **body, stream=True)
    with index_of(publisher) as index:
        index.catch_up()
        index.events.clear()
        reply = publisher.post("/v1/chat/completions", **body, return_token_ids=True)
        index.catch_up()
    assert rendered["token_ids"] == reply["prompt_token_ids"]
    (digest,) = rendered["features"]["mm_hashes"]["image"]
    (place,) = rendered["features"]["mm_placeholders"]["image"]
    start, end = place["offset"], place["offset"] + place["length"]
    assert len(set(rendered["token_ids"][start:end])) == 1 and start < PAGE < end
    stored = [event for event in index.events if event.get("token_ids")]
    n_pages = len(rendered["token_ids"]) // PAGE
    expected = [[[digest, start - i * PAGE]] if i * PAGE < end else None for i in range(n_pages)]
    expected[0].append("pepper")
    assert [keys for event in stored for keys in event["extra_keys"]] == expected
    assert [token for event in stored for token in event["token_ids"]] == rendered["token_ids"][
        : n_pages * PAGE
    ]


def test_render_gives_the_tokens_of_each_api(server):
    messages = [{"role": "user", "content": "What is 59+63?"}]
    tokens = server.post("/tokenize", messages=messages)["tokens"]
    for route, body in [
        ("chat/completions", {"messages": messages}),
        ("messages", {"messages": messages, "max_tokens": 5, "model": "tiny"}),
        ("responses", {"input": messages}),
    ]:
        rendered = server.post(f"/v1/{route}/render", **body, stream=True)
        assert (rendered["token_ids"], rendered["features"], rendered["model"]) == (tokens, None, "tiny")
    rendered = server.post("/v1/completions/render", prompt=["Hello", [5, 6]])
    assert [each["token_ids"] for each in rendered] == [
        server.post("/tokenize", prompt="Hello")["tokens"],
        [5, 6],
    ]
    assert server.http.post("/v1/chat/completions/render", json={"messages": 1}).status_code == 400


def test_a_reset_needs_dev_mode_and_a_key(server, publisher):
    reply = server.http.post("/reset_prefix_cache")
    assert (reply.status_code, "VLLM_SERVER_DEV_MODE=1" in reply.text) == (404, True)
    assert publisher.http.post("/reset_prefix_cache", headers={"Authorization": ""}).status_code == 401
    for query in ["reset_external=perhaps", "reset_external"]:
        assert publisher.http.post(f"/reset_prefix_cache?{query}").status_code == 400


def test_a_reset_empties_the_cache(publisher):
    prompt = prompt_of("reset")
    with index_of(publisher) as index:
        assert [cached_tokens(publisher, prompt) for _ in range(2)] == [0, PAGE]
        assert reset(publisher)
        assert index.cached_tokens(prompt) == 0 and not index.blocks
        assert cached_tokens(publisher, prompt) == 0


@pytest.mark.parametrize("n_stages", [1, pytest.param(2, marks=pytest.mark.extended)])
def test_a_reset_fails_beside_running_requests_unless_it_may_preempt_them(glim, n_stages):
    body = {"prompt": prompt_of(1), "max_tokens": 80, "ignore_eos": True, "temperature": 0}
    flags = [*EVICTING, "--dtype", "float32", "-pp", n_stages]
    with glim.serve(FLASH, *flags) as server, ThreadPoolExecutor(1) as pool:
        alone = server.post("/v1/completions", **body)["choices"]
        # The request may end before the resets arrive, in which case it is sent again.
        for _ in range(20):
            request = pool.submit(server.post, "/v1/completions", **body)
            has_failed = False
            while not has_failed and not request.done():
                has_failed = not reset(server)
            assert reset(server, reset_running_requests=True)
            assert request.result()["choices"] == alone
            if has_failed and server.metric("num_preemptions_total") > 0:
                return
        pytest.fail("no reset met a running request")


def test_the_disk_tier_is_announced_after_a_restart_and_is_reset_only_on_request(glim, tmp_path):
    flags = [*EVICTING, *events_flags(), *tier_flags(32 << 20, tmp_path)]
    prompt = prompt_of("disk")
    with glim.serve(FLASH, *flags) as server, index_of(server) as index:
        cached_tokens(server, prompt)
        assert reset(server)
        assert index.cached_tokens(prompt, media=["GPU", "CPU"]) == 0
        assert index.cached_tokens(prompt) == cached_tokens(server, prompt) == PAGE
        on_disk = {block for block in index.blocks if block[0] == "STORAGE"}
    with glim.serve(FLASH, *flags) as server, index_of(server) as index:
        index.catch_up()
        assert index.blocks == on_disk
        assert reset(server, reset_external=True)
        assert {file.stat().st_size for file in tmp_path.glob("glim-kv-cache/*")} == {0}
        index.catch_up()
        assert not index.blocks and cached_tokens(server, prompt) == 0


@pytest.mark.heavy
def test_it_connects_to_a_plain_address_and_keeps_only_the_latest_batches(glim):
    with zmq_socket(zmq.SUB) as subscriber:
        subscriber.subscribe("")
        port = subscriber.bind_to_random_port("tcp://127.0.0.1")
        flags = events_flags(endpoint=f"tcp://127.0.0.1:{port}", buffer_steps=2)
        with glim.serve(FLASH, *SMALL, *flags) as server, zmq_socket(zmq.DEALER) as dealer:
            receive_some(server, subscriber)
            for seed in range(3):
                cached_tokens(server, prompt_of(seed))
            dealer.connect(endpoint_of(server, "replayed"))
            older, newer = (int.from_bytes(number, "big") for _, number, _ in replay(dealer, 0))
            assert 0 < older == newer - 1


@pytest.mark.heavy
def test_each_replica_publishes_its_own_events(glim, tmp_path):
    flags = events_flags(endpoint=f"ipc://{tmp_path}/e")
    prompt = prompt_of("replica")
    with (
        glim.serve(FLASH, *EVICTING, "-dp", 2, *flags) as server,
        index_of(server, rank=0) as first,
        index_of(server, rank=1) as second,
    ):
        assert endpoint_of(server, "published", 1) == f"ipc://{tmp_path}/e_dp1"
        server.http.headers["X-data-parallel-rank"] = "1"
        cached_tokens(server, prompt)
        assert (first.cached_tokens(prompt), second.cached_tokens(prompt)) == (0, PAGE)
        assert reset(server)
        assert second.cached_tokens(prompt) == cached_tokens(server, prompt) == 0


@pytest.mark.heavy
def test_without_an_endpoint_events_stay_on_loopback(glim):
    with glim.serve(FLASH, *SMALL, "-dp", 2, "--kv-events-config.enable_kv_cache_events", "true") as server:
        assert listening_ports([server.process.pid]) == {
            ("127.0.0.1", port) for port in [server.port, 5557, 5558]
        }


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"endpoint": "inproc://events"}, "does not start with tcp:// or ipc://"),
        ({"replay_endpoint": "tcp://127.0.0.1"}, "does not end in a port"),
        ({"publisher": "kafka"}, "publisher must be zmq or null"),
        ({"buffer_step": 1}, "buffer_step is not supported"),
    ],
)
def test_a_bad_config_is_refused(glim, keys, words):
    result = glim.run("serve", FLASH, "--port", 0, *events_flags(**keys))
    assert result.returncode != 0 and words in result.stderr


def test_a_busy_port_stops_start_up(glim, publisher):
    busy = endpoint_of(publisher, "replayed")
    result = glim.run("serve", FLASH, "--port", 0, *SMALL, *events_flags(replay_endpoint=busy))
    assert result.returncode == 1 and f"cannot listen on {busy}" in result.stderr
