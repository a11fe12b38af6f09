"""Prefill on one server and decode on another: tickets, leases, strangers, and servers that restart."""

import copy
import hashlib
import json
import os
import random
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from support import TINY
from support.checkpoints import fine_tuned
from support.dense_models import CASES, N_GENERATED, N_PROMPT, OUTPUTS
from support.expected import text_cases
from support.handovers import (
    FLASH,
    NEEDLE,
    NEEDLES,
    PREFILL,
    SHORT,
    SIZES,
    assert_fails,
    assert_right,
    body_of,
    over_tcp,
    pair,
    prefill_server,
    redeem,
    through_proxy,
    ticket_for,
)
from support.layouts import (
    Router,
    deployed,
    free_port,
    holds_nothing,
    listening_ports,
    transfer_flags,
    wait_until,
)
from support.random_model import random_prompt, write_random_model


@pytest.fixture(autouse=True)
def on_the_cpu(glim):
    if glim.device != "cpu":
        pytest.skip("test_layouts.py has the handovers for a GPU")


@pytest.fixture(scope="module")
def servers(glim):
    with pair(glim) as both:
        yield both


# ---- Tickets ----


def test_a_ticket_serves_once_and_only_its_own_prompt(servers):
    prefill, decode = servers
    params = ticket_for(prefill)
    forged = copy.deepcopy(params)
    forged["tickets"][0]["token"] = "0" * 32
    assert_fails(redeem(decode, forged), "holds nothing for this ticket")
    other = NEEDLE | {"prompt_ids": [*NEEDLE["prompt_ids"][:9], 77, *NEEDLE["prompt_ids"][10:]]}
    assert_fails(redeem(decode, params, other), "another prompt")
    assert_right(redeem(decode, params))
    assert_fails(redeem(decode, params), "holds nothing for this ticket")
    prefill.wait_for_log("decode server at 127.0.0.1 use UCX", timeout=10)
    wait_until(lambda: holds_nothing(prefill) and holds_nothing(decode))


def test_many_handovers_leave_no_descriptor_open(servers):
    counts = []
    for _ in range(2):
        for _ in range(30):
            assert_right(redeem(servers[1], ticket_for(servers[0], NEEDLES[1]), NEEDLES[1]), NEEDLES[1])
        counts.append(sum(len(os.listdir(f"/proc/{x.process.pid}/fd")) for x in servers))
    assert counts[1] < counts[0] + 15


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"sources": [{"host": "192.0.2.1", "port": 9}]}, "not among this server's allowed_peers"),
        ({"sources": [{"host": "localhost", "port": 9}]}, "not among this server's allowed_peers"),
        ({"sources": []}, "sources must list"),
        ({"token": "zz"}, "32 hexadecimal digits"),
    ],
)
def test_a_bad_ticket_is_refused_before_any_connection(servers, change, words):
    ticket = {"id": "0" * 16, "token": "0" * 32, "sources": [{"host": "127.0.0.1", "port": servers[0].port}]}
    assert_fails(redeem(servers[1], {"do_remote_prefill": True, "tickets": [ticket | change]}), words, 400)


def test_each_server_keeps_to_its_role(servers):
    prefill, decode = servers
    assert_fails(redeem(decode, PREFILL["kv_transfer_params"]), "kv_producer or kv_both", 400)
    assert_fails(redeem(prefill, {"do_remote_prefill": True, "tickets": []}), "kv_consumer or kv_both", 400)
    assert_fails(
        redeem(decode, {"do_remote_prefill": True, "remote_block_ids": [1]}),
        "did not come from a glim prefill server",
        400,
    )


def test_strangers_learn_nothing_and_hold_nobody_up(servers):
    prefill, decode = servers
    params, noise = ticket_for(prefill), random.Random(1)
    address = ("127.0.0.1", params["tickets"][0]["sources"][0]["port"])
    assert {host for host, _ in listening_ports([x.process.pid for x in servers])} == {"127.0.0.1"}
    with ExitStack() as stack:
        for _ in range(20):
            stack.enter_context(socket.create_connection(address))
        for size in (10, 136):
            stranger = stack.enter_context(socket.create_connection(address, 10))
            stranger.sendall(
                (
                    noise.randbytes(32)
                    + b"glim-kv4"
                    + bytes.fromhex(params["tickets"][0]["id"])
                    + bytes(8)
                    + noise.randbytes(80)
                )[:size]
            )
        heard = stranger.makefile("rb").read()
        assert heard[16:].strip(b"\0") == b"\1", "more than a challenge and a refusal"
        assert_right(redeem(decode, params))


def test_servers_with_different_caches_hand_nothing_over(glim, servers):
    with glim.serve(FLASH, *SIZES, "--kv-cache-dtype", "fp8", *transfer_flags("kv_consumer")) as decode:
        assert_fails(redeem(decode, ticket_for(servers[0])), "another model or layout of state")
        wait_until(lambda: holds_nothing(servers[0]))


@pytest.mark.parametrize(
    "tensor", ["kv_a_proj_with_mqa.weight", "experts.3.up_proj.weight", "language_model.norm.weight"]
)
def test_a_fine_tune_of_any_one_tensor_is_refused(glim, servers, tmp_path, tensor):
    tuned = fine_tuned(FLASH, tmp_path / "tuned", tensor)
    with glim.serve(tuned, *SIZES, *transfer_flags("kv_consumer")) as decode:
        assert_fails(redeem(decode, ticket_for(servers[0])), "need the same weights")


@pytest.mark.parametrize(
    "refused",
    [
        {"structured_outputs": {"json": {"type": "no such type"}}},
        {"temperature": "hot"},
        {"max_tokens": 100_000},
    ],
)
def test_a_request_that_decode_refuses_frees_the_state_at_once(servers, refused):
    """The lease lasts for 60 s, which is twice as long as this waits."""
    prefill, decode = servers
    params = ticket_for(prefill, SHORT, n=4)
    assert redeem(decode, params, SHORT, n=4, **refused).status_code == 400
    wait_until(lambda: holds_nothing(prefill) and prefill.metric("handovers_held") == 0, 30)
    assert_fails(redeem(decode, params, SHORT), "holds nothing for this ticket")


# ---- State that awaits a decode server ----


def test_unclaimed_state_holds_no_running_slot(servers):
    prefill, decode = servers
    params = ticket_for(prefill, SHORT, n=4)
    health = prefill.http.get("/health").json()
    assert (health["free_slots"], prefill.metric("handovers_held")) == (4, 4)
    assert_right(redeem(decode, ticket_for(prefill)))
    assert_all_fetched(decode, params, [SHORT] * 4, n=4)


def assert_all_fetched(decode, params, cases, **fields):
    before = decode.metric("handovers_fetched_total")
    reply = redeem(decode, params, cases[0], **fields)
    assert [choice["token_ids"] for choice in reply.json()["choices"]] == [
        case["output_ids"] for case in cases
    ]
    assert decode.metric("handovers_fetched_total") == before + len(cases)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("model", "flags"), [("tiny-flash", ["--no-enable-prefix-caching"]), ("tiny-dsa", ["-tp", 2])]
)
def test_one_request_may_have_more_prompts_than_there_are_slots(glim, model, flags):
    cases = [text_cases(model)[name] for name in ("needle-8", "two-plus-two", "chat-france")] * 3
    prompts = [case["prompt_ids"] for case in cases]
    with (
        glim.serve(TINY / model, *SIZES, *flags, *transfer_flags("kv_producer")) as prefill,
        glim.serve(TINY / model, *SIZES, *transfer_flags("kv_consumer")) as decode,
    ):
        cases = [
            case | {"output_ids": redeem(decode, None, case).json()["choices"][0]["token_ids"]}
            for case in cases[:3]
        ] * 3
        assert_all_fetched(decode, ticket_for(prefill, prompt=prompts), cases, prompt=prompts)


@pytest.mark.parametrize("lacking", ["pages", "slots"])
def test_unclaimed_state_gives_way_and_its_request_is_still_served(glim, servers, lacking):
    """One server has pages for two such prompts. The other has one slot, and four snapshots to spare."""
    sizes = {
        "pages": ["--num-gpu-blocks-override", 6, "--max-model-len", 256, "-tp", 2],
        "slots": ["--max-num-seqs", 1, "--num-gpu-blocks-override", 32],
    }
    n_fitting, evicted = {"pages": (2, 0), "slots": (5, 4)}[lacking]
    with prefill_server(
        glim, *sizes[lacking], "--no-enable-prefix-caching", extra={"kv_lease_duration": 600}
    ) as prefill:
        tickets = [ticket_for(prefill, SHORT) for _ in range(n_fitting + 1)]
        assert prefill.metric("handovers_unclaimed_total") == 1
        for i, params in enumerate(tickets):
            assert_right(redeem(servers[1], params, SHORT), SHORT, is_fetched=i != evicted)
        wait_until(lambda: holds_nothing(prefill))


def test_a_handover_carries_nothing_of_an_earlier_request(glim, servers):
    """Pages and slots are sent whole, though a prompt fills only a part of its last page."""
    flags = [
        "--max-num-seqs",
        1,
        "--num-gpu-blocks-override",
        1,
        "--max-model-len",
        64,
        "--no-enable-prefix-caching",
    ]
    with prefill_server(over_tcp(glim), *flags) as prefill:

        def state_after(earlier_prompt):
            prefill.post("/v1/completions", prompt=earlier_prompt, max_tokens=1)
            sent = bytearray()
            with through_proxy(ticket_for(prefill, prompt=[7, 8]), record=sent) as params:
                assert redeem(servers[1], params, prompt=[7, 8], max_tokens=1).status_code == 200
            return bytes(sent[1000:])

        states = [state_after(list(range(first, first + 63))) for first in (100, 200)]
    assert len(states[0]) > 100_000
    assert hashlib.sha256(states[0]).digest() == hashlib.sha256(states[1]).digest()


# ---- Time ----


@pytest.mark.parametrize("policy", ["fail", "recompute"])
def test_nothing_is_read_after_a_lease_has_run_out(glim, policy):
    """The cache has room for one such prompt, so the second takes the first one's pages."""
    flags = [
        "--num-gpu-blocks-override",
        len(NEEDLE["prompt_ids"]) // 64 + 2,
        "--max-model-len",
        "auto",
        "--no-enable-prefix-caching",
    ]
    with pair(glim, *flags, policy=policy, extra={"kv_lease_duration": 1}) as (prefill, decode):
        params = ticket_for(prefill)
        ticket_for(prefill, NEEDLE | {"prompt_ids": NEEDLE["prompt_ids"][::-1]})
        assert prefill.metric("handovers_unclaimed_total") == 1
        reply = decode.http.post(
            "/v1/completions", json=body_of(NEEDLE) | {"kv_transfer_params": params, "max_tokens": 50}
        )
        if policy == "fail":
            assert_fails(reply, "has expired")
        else:
            assert_right(reply, is_fetched=False)
            assert "is computed here" in decode.log
        wait_until(lambda: holds_nothing(prefill) and holds_nothing(decode))


@pytest.mark.heavy
def test_a_lease_is_renewed_while_its_request_waits_at_the_decode_server(glim):
    """Decode has one slot, which a transfer that stalls for three leases keeps busy."""
    has_stalled = threading.Event()

    def stall(byte):
        has_stalled.set()
        time.sleep(6)
        return byte

    with (
        pair(over_tcp(glim), extra={"kv_lease_duration": 2}, theirs=["--max-num-seqs", 1]) as (
            prefill,
            decode,
        ),
        through_proxy(ticket_for(prefill, SHORT), 5000, stall) as slow,
        ThreadPoolExecutor(1) as pool,
    ):
        first = pool.submit(redeem, decode, slow, SHORT)
        assert has_stalled.wait(30)
        assert_right(redeem(decode, ticket_for(prefill, SHORT), SHORT), SHORT)
        assert_right(first.result(), SHORT)


def test_two_transfers_that_fill_the_cache_both_finish(glim):
    """Each needs five of the ten pages for its transfer, and then a sixth to decode."""
    drafts = [
        "--speculative-config",
        json.dumps({"method": "mtp", "num_speculative_tokens": 3, "adaptive": False}),
    ]
    cases = [NEEDLE | {"prompt_ids": NEEDLE["prompt_ids"][i : i + 318]} for i in range(2)]
    theirs = ["--num-gpu-blocks-override", 10, "--max-model-len", 640]
    with (
        pair(glim, *drafts, "--dtype", "float32", theirs=theirs) as (prefill, decode),
        ThreadPoolExecutor(2) as pool,
    ):

        def ask(server, case, params=None):
            body = body_of(case) | {"kv_transfer_params": params, "max_tokens": 40, "ignore_eos": True}
            return server.post("/v1/completions", **body)["choices"][0]["token_ids"]

        tickets = [ticket_for(prefill, case) for case in cases]
        assert list(pool.map(ask, [decode] * 2, cases, tickets)) == [ask(prefill, case) for case in cases]
        assert holds_nothing(decode)


def test_a_server_that_is_told_to_stop_first_hands_over_what_it_holds(glim, servers):
    with glim.serve(FLASH, *SIZES, *transfer_flags("kv_both")) as prefill:
        params = ticket_for(prefill)
        prefill.process.send_signal(signal.SIGTERM)
        prefill.wait_for_log("stopping on SIGTERM")
        assert_right(redeem(servers[1], params))
        prefill.process.wait(10)


# ---- Behind the router ----


def test_samples_streams_and_prompt_logprobs_work_through_the_router(servers):
    with Router(*(x.url for x in servers)) as router:
        before = servers[1].metric("handovers_fetched_total")
        choices = router.post("/v1/completions", **body_of(NEEDLE), n=3)["choices"]
        assert [x["token_ids"] for x in choices] == 3 * [NEEDLE["output_ids"]]
        events = router.stream(
            "/v1/chat/completions", **NEEDLE["request"], temperature=0, return_token_ids=True
        )
        assert [x for event in events for x in event["choices"][0]["token_ids"]] == NEEDLE["output_ids"]
        assert servers[1].metric("handovers_fetched_total") == before + 4
        for asked in ({"echo": True, "logprobs": 1}, {"prompt_logprobs": 1}):
            through, direct = (
                x.post("/v1/completions", **body_of(NEEDLES[1]), **asked)["choices"][0]
                for x in (router, servers[1])
            )
            assert through["text"] == direct["text"]
            assert len(through.get("prompt_logprobs") or []) == len(direct.get("prompt_logprobs") or [])
            assert (through["logprobs"] or {}).get("tokens") == (direct["logprobs"] or {}).get("tokens")


@pytest.mark.heavy
@pytest.mark.parametrize("layout", ["tp2>tp2", "tp1>tp2"])
def test_a_dense_model_is_disaggregated(glim, tmp_path, layout):
    name = next(
        name
        for name, config in CASES.items()
        if config["num_attention_heads"] % 2 == 0 == config["num_key_value_heads"] % 2
    )
    write_random_model(tmp_path, CASES[name])
    with deployed(
        glim, tmp_path, layout, ["--skip-tokenizer-init", "--dtype", "float32", "--max-model-len", 1024]
    ) as (router, both):
        body = {
            "prompt": random_prompt(CASES[name], N_PROMPT),
            "max_tokens": N_GENERATED,
            "temperature": 0,
            "ignore_eos": True,
        }
        assert (
            router.post("/v1/completions", **body)["choices"][0]["token_ids"]
            == json.loads(OUTPUTS.read_text())[name]["output_ids"]
        )
        assert both[1].metric("handovers_fetched_total") == 1


@pytest.mark.heavy
def test_service_recovers_after_either_server_is_killed_under_load(glim):
    ports = [free_port(), free_port()]
    roles = [
        transfer_flags("kv_producer", extra={"kv_lease_duration": 2}, kv_port=free_port()),
        transfer_flags("kv_consumer"),
    ]
    outcomes, is_over = [], threading.Event()

    def start(side):
        return stack.enter_context(
            glim.serve(FLASH, *SIZES, "--port", ports[side], *roles[side], exit_status=None)
        )

    def keep_asking(case):
        while not is_over.is_set():
            reply = router.http.post("/v1/completions", json=body_of(case))
            if reply.status_code == 200:
                assert reply.json()["choices"][0]["token_ids"] == case["output_ids"]
            else:
                assert reply.status_code >= 500
                time.sleep(0.1)
            outcomes.append(reply.status_code)

    def await_service():
        first = len(outcomes)
        wait_until(lambda: outcomes[first:][-6:] == [200] * 6 or any(x.done() for x in clients), 60)

    with ExitStack() as stack, ThreadPoolExecutor(3) as pool:
        both = [start(0), start(1)]
        router = stack.enter_context(
            Router(*(x.url for x in both), "--disable-circuit-breaker", "--health-check-interval-secs", "1")
        )
        clients = [pool.submit(keep_asking, case) for case in [*NEEDLES, NEEDLE]]
        try:
            for side in (0, 1):
                await_service()
                both[side].stop(signal.SIGKILL)
                both[side] = start(side)
            await_service()
        finally:
            is_over.set()
        for client in clients:
            client.result()
        assert both[1].metric("handovers_fetched_total") > 0
        wait_until(lambda: all(map(holds_nothing, both)))
