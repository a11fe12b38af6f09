"""Prefill on one server and decode on another: tickets, leases, strangers, and servers that stall or restart."""

import copy
import json
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import pytest

from support import ROOT, TINY, Glim
from support.dense_models import CASES, N_GENERATED, N_PROMPT, OUTPUTS
from support.expected import text_cases
from support.float_models import as_stored, read_floats, write_model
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

FLASH = TINY / "tiny-flash"
SIZES = ["--max-model-len", 1024, "--max-num-seqs", 4, "--enable-prompt-tokens-details"]
PREFILL = {
    "max_tokens": 1,
    "kv_transfer_params": {"do_remote_decode": True, "do_remote_prefill": False, "remote_host": None},
}
NEEDLES = [text_cases("tiny-flash")[name] for name in ("needle-40", "needle-8")]
NEEDLE = NEEDLES[0]


@pytest.fixture(autouse=True)
def on_the_cpu(glim):
    if glim.device != "cpu":
        pytest.skip("test_layouts.py has those for a GPU")


def body_of(case):
    return {"prompt": case["prompt_ids"], "temperature": 0, "max_tokens": 100, "return_token_ids": True}


def ticket_for(server, case=NEEDLE):
    return server.post("/v1/completions", **body_of(case) | PREFILL)["kv_transfer_params"]


def redeem(server, params, case=NEEDLE, **options):
    return server.http.post("/v1/completions", json=body_of(case) | {"kv_transfer_params": params}, **options)


def assert_right(reply, case=NEEDLE, *, is_fetched=True):
    assert reply.status_code == 200, reply.text
    assert reply.json()["choices"][0]["token_ids"] == case["output_ids"]
    assert reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] == is_fetched * (
        len(case["prompt_ids"]) - 1
    )


def assert_fails(reply, words, status=500):
    assert (reply.status_code, words in reply.text) == (status, True), reply.text


@contextmanager
def pair(glim, *flags, policy="fail", extra=None, second=FLASH, theirs=()):
    flags = [*SIZES, *flags]
    with (
        glim.serve(
            FLASH, *flags, *transfer_flags("kv_producer", extra=extra), "--shutdown-timeout", 0
        ) as prefill,
        glim.serve(second, *flags, *theirs, *transfer_flags("kv_consumer", policy)) as decode,
    ):
        yield prefill, decode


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
        redeem(decode, {"do_remote_prefill": True, "remote_block_ids": [1]}), "from no other kind", 400
    )


def test_strangers_learn_nothing_and_hold_nobody_up(servers):
    prefill, decode = servers
    params, noise = ticket_for(prefill), random.Random(1)
    address = ("127.0.0.1", params["tickets"][0]["sources"][0]["port"])
    assert {host for host, _ in listening_ports([x.process.pid for x in servers])} == {"127.0.0.1"}
    with ExitStack() as stack:
        for _ in range(20):
            stack.enter_context(socket.create_connection(address))
        for size in (10, 120):
            stranger = stack.enter_context(socket.create_connection(address, 10))
            stranger.sendall(
                (
                    noise.randbytes(32)
                    + b"glim-kv1"
                    + bytes.fromhex(params["tickets"][0]["id"])
                    + noise.randbytes(72)
                )[:size]
            )
        heard = stranger.makefile("rb").read()
        assert heard[16:].strip(b"\0") == b"\1", "more than a challenge and a refusal"
        assert_right(redeem(decode, params))


@pytest.mark.parametrize("difference", ["cache", "weights"])
def test_servers_that_differ_hand_nothing_over(glim, tmp_path, difference):
    second = FLASH
    if difference == "weights":
        config, arrays = read_floats("tiny-flash")
        arrays["model.language_model.norm.weight"][0] += 0.5
        second = write_model(
            tmp_path / "tuned", "tiny-flash", config, {name: as_stored(x) for name, x in arrays.items()}
        )
    with pair(glim, second=second, theirs=["--kv-cache-dtype", "fp8"] if difference == "cache" else []) as (
        prefill,
        decode,
    ):
        assert_fails(redeem(decode, ticket_for(prefill)), "another model or layout of state")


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


def test_pages_wait_for_a_stalled_source_even_once_their_request_is_cancelled(glim):
    with pair(glim) as (prefill, decode):
        params = ticket_for(prefill)
        prefill.process.send_signal(signal.SIGSTOP)
        try:
            with pytest.raises(httpx.ReadTimeout):
                redeem(decode, params, timeout=0.5)
            decode.wait_for_log("abandoned")
            assert not holds_nothing(decode)
            assert_right(redeem(decode, None, NEEDLES[1]), NEEDLES[1], is_fetched=False)
            with ThreadPoolExecutor(1) as pool:
                meanwhile = pool.submit(redeem, decode, None)
                prefill.process.send_signal(signal.SIGCONT)
                assert_right(meanwhile.result(), is_fetched=False)
        finally:
            prefill.process.send_signal(signal.SIGCONT)
        wait_until(lambda: holds_nothing(prefill) and holds_nothing(decode))
        assert decode.metric("handovers_fetched_total") == 1


@contextmanager
def meddler(params, n_messages, change=None):
    """Passes on so many messages between reader and source, and then falls silent. It yields a ticket that leads to it."""
    params = copy.deepcopy(params)
    source = params["tickets"][0]["sources"][0]
    with socket.create_server(("127.0.0.1", 0)) as listener, ExitStack() as stack:
        address, source["port"] = (source["host"], source["port"]), listener.getsockname()[1]

        def relay():
            ends = [
                stack.enter_context(socket.create_connection(address)),
                stack.enter_context(listener.accept()[0]),
            ]
            for i, size in enumerate([16, 120, 84, 16472, 192, 1][:n_messages]):
                message = ends[i % 2].recv(size, socket.MSG_WAITALL)
                ends[1 - i % 2].sendall(change(i, message) if change else message)

        thread = threading.Thread(target=relay)
        thread.start()
        yield params
        thread.join()


@pytest.mark.heavy
def test_silence_at_any_stage_costs_no_page(glim):
    with ExitStack() as stack, ThreadPoolExecutor(3) as pool:

        def stall(both, stages):
            prefill, decode = both
            with ExitStack() as meddlers, ThreadPoolExecutor(2) as clients:
                tickets = [meddlers.enter_context(meddler(ticket_for(prefill), n)) for n in stages]
                for stage, reply in zip(
                    stages, clients.map(lambda params: redeem(decode, params), tickets), strict=True
                ):
                    assert_right(reply) if stage == 5 else assert_fails(reply, "said nothing for 10 s")
                wait_until(lambda: holds_nothing(prefill) and holds_nothing(decode))
            assert_right(redeem(decode, ticket_for(prefill)))

        pairs = [stack.enter_context(pair(glim, extra={"kv_lease_duration": 5})) for _ in range(3)]
        list(pool.map(stall, pairs, [(0, 1), (2, 4), (5,)]))


def test_a_checksum_that_differs_fails_the_handover(servers):
    with meddler(
        ticket_for(servers[0]), 5, lambda i, message: bytes(len(message)) if i == 4 else message
    ) as params:
        assert_fails(redeem(servers[1], params), "damaged on its way")


def test_two_transfers_that_fill_the_cache_both_finish(glim):
    """Each needs five of the ten pages to arrive, and then another."""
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


def test_the_router_carries_samples_streams_and_scores(servers):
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


# ---- Across networks ----

WITH_OWN_SYS = ["sh", "-c", 'mount -t sysfs none /sys && exec "$@"', "sh"]
ACROSS = """
import sys
from support import Glim
from cluster.test_handovers import serve_across
serve_across(Glim([sys.argv[1]], "cpu"))
"""


def serve_across(glim):
    """Runs in a network namespace of its own, and makes a second for the prefill server."""
    with subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE) as holder:
        wait_until(
            lambda: Path(f"/proc/{holder.pid}/ns/net").readlink() != Path("/proc/self/ns/net").readlink()
        )
        there = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]
        subprocess.run(f"ip link add near type veth peer name far netns {holder.pid}".split(), check=True)
        for prefix, name, address in [([], "near", "10.77.0.1"), (there, "far", "10.77.0.2")]:
            for words in (f"address add {address}/24 dev {name}", f"link set {name} up", "link set lo up"):
                subprocess.run([*prefix, "ip", *words.split()], check=True)
        for prefix, name in [([], "near"), (there, "far")]:
            wait_until(
                lambda show=[*prefix, "ip", "link", "show", name]: (
                    b"state UP" in subprocess.check_output(show)
                )
            )
        os.environ["UCX_TLS"] = "tcp"
        flags = [*SIZES, "-tp", 4, "--dtype", "float32"]
        far_flags = ["--host", "10.77.0.2", *transfer_flags("kv_producer", kv_ip="10.77.0.2")]
        with (
            Glim([*there, "unshare", "--mount", *WITH_OWN_SYS, *glim.command], "cpu").serve(
                FLASH, *flags, *far_flags, ready=r"listening on http://\S+:(\d+)"
            ) as prefill,
            glim.serve(FLASH, *flags, *transfer_flags("kv_consumer", kv_ip="10.77.0.1")) as decode,
            Router(f"http://10.77.0.2:{prefill.port}", decode.url) as router,
        ):
            for case in NEEDLES:
                assert (
                    router.post("/v1/completions", **body_of(case))["choices"][0]["token_ids"]
                    == case["output_ids"]
                )
            assert decode.metric("handovers_fetched_total") == len(NEEDLES)


@pytest.mark.heavy
def test_four_ranks_hand_over_to_four_in_another_network_namespace(glim):
    """UCX finds devices in /sys, which shows those of the namespace that mounted it."""
    inside = ["unshare", "--user", "--map-root-user", "--net", "--mount"]
    if (
        not shutil.which("ip")
        or subprocess.run([*inside, "mount", "-t", "sysfs", "none", "/sys"], check=False).returncode
    ):
        pytest.skip("this host does not allow network namespaces")
    subprocess.run(
        [*inside, *WITH_OWN_SYS, sys.executable, "-c", ACROSS, glim.command[-1]],
        cwd=ROOT / "tests",
        timeout=120,
        check=True,
    )
