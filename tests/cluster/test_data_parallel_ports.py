"""vLLM's --data-parallel-* flags: hosts that join by them, and ports that serve only some replicas."""

import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx
import pytest
import zmq

from support import TINY
from support.handovers import NEEDLE, PREFILL, assert_right, body_of
from support.kv_events import endpoint_of, events_flags, replay, zmq_socket
from support.layouts import JOINING, free_port, rank_flags, wait_until

FLASH = TINY / "tiny-flash"
SMALL = ["--max-model-len", 2048, "--max-num-seqs", 4, "--dtype", "float32"]
QUESTION = {"prompt": "The capital of China is", "temperature": 0, "max_tokens": 8}
KEY = {"Authorization": "Bearer secret"}


@contextmanager
def hosts(glim, layout, first, second):
    """Yields two hosts' servers. The second must exit when the first does."""
    flags = [
        *SMALL,
        *rank_flags(glim, layout, 2),
        "-dpa",
        "127.0.0.1",
        "-dpp",
        free_port(),
        "--api-key",
        "secret",
    ]
    with glim.serve(FLASH, *flags, *second, ready=JOINING) as follower:
        with glim.serve(FLASH, *flags, *first) as leader:
            yield leader, follower
        follower.process.wait(60)


def client_of(server, served):
    """A client of the port that the log gives for these replicas."""
    url = server.wait_for_log(rf"for {served}, listening on (http://[\d.:]+)")[1]
    return httpx.Client(base_url=url, headers=KEY, timeout=300, trust_env=False)


def ask(client, **headers):
    reply = client.post("/v1/completions", json=QUESTION, headers=headers)
    assert reply.json()["choices"][0]["text"] == " Beijing."


def metric(client, name):
    return sum(map(float, re.findall(rf"^vllm:{name}{{.*}} (\S+)$", client.get("/metrics").text, re.M)))


@pytest.fixture(scope="module")
def wide(glim):
    """llm-d's layout: four replicas that share their experts, on two hosts, with a port for each."""
    flags = ["-dpl", 2, "--data-parallel-multi-port-external-lb", "--data-parallel-supervisor-port", 0]
    first, second = ([*flags, "-dpr", rank, *events_flags(topic=f"from {rank}")] for rank in (0, 2))
    with hosts(glim, "dp4-ep", first, second) as servers, ExitStack() as stack:
        yield servers, [stack.enter_context(client_of(servers[i // 2], f"replica {i}")) for i in range(4)]


def test_each_port_serves_and_measures_its_own_replica(wide):
    _, clients = wide
    names = ["request_success_total", "prompt_tokens_total"]
    for chosen, client in enumerate(clients):
        before = [[metric(each, name) for name in names] for each in clients]
        ask(client)
        wait_until(
            lambda client=client, old=before[chosen]: all(
                metric(client, name) > x for name, x in zip(names, old, strict=True)
            )
        )
        after = [[metric(each, name) for name in names] for each in clients]
        assert [i for i in range(4) if after[i] != before[i]] == [chosen]
        assert f'engine="{chosen}"' in client.get("/metrics").text


def test_each_hosts_supervisor_answers_only_probes(wide):
    for server in wide[0]:
        with client_of(server, "the supervisor") as client:
            statuses = [
                client.get(path).status_code for path in ["/health", "/ready", "/readyz", "/metrics", "/"]
            ]
            assert statuses == [200, 200, 200, 404, 404]
            assert client.post("/v1/completions", json=QUESTION).status_code == 404


def test_a_relayed_port_needs_the_key_and_carries_large_bodies(wide):
    client = wide[1][3]
    assert client.post("/v1/completions", json=QUESTION, headers={"Authorization": "no"}).status_code == 401
    text = "59+63 is 122. " * 30000
    tokens = client.post("/tokenize", json={"prompt": text}).json()["tokens"]
    assert tokens == wide[1][0].post("/tokenize", json={"prompt": text}).json()["tokens"]


def test_a_client_that_leaves_a_relayed_port_cancels_its_request(wide):
    (leader, _), clients = wide
    start = len(leader.log)
    request = QUESTION | {"stream": True, "ignore_eos": True, "max_tokens": 2000, "n": 4}
    with clients[2].stream("POST", "/v1/completions", json=request) as reply:
        assert next(reply.iter_lines()).startswith("data: ")
    leader.wait_for_log("abandoned", start)
    wait_until(lambda: clients[2].get("/health").json()["running"] == 0, 120)


def test_each_host_publishes_its_own_replicas_events_under_its_own_topic(wide):
    servers, clients = wide
    for replica, topic in [(1, b"from 0"), (3, b"from 2")]:
        host = servers[replica // 2]
        with zmq_socket(zmq.SUB) as subscriber, zmq_socket(zmq.DEALER) as dealer:
            subscriber.subscribe("")
            subscriber.connect(endpoint_of(host, "published", replica))
            dealer.connect(endpoint_of(host, "replayed", replica))
            # A subscriber misses what is sent before its subscription arrives.
            for token in range(900):
                clients[replica].post("/v1/completions", json={"prompt": [token] * 65, "max_tokens": 1})
                if subscriber.poll(100):
                    break
            frames = subscriber.recv_multipart()
            assert frames[0] == topic
            assert frames in replay(dealer, 0)


def test_the_first_hosts_private_ports_take_no_other_address(wide):
    leader, follower = wide[0]

    def is_answered(port, address):
        with socket.create_connection(("127.0.0.1", int(port)), 60, (address, 0)) as caller:
            try:
                caller.sendall(b"GET /health HTTP/1.0\r\n\r\n" * (port == http_port))
                return caller.recv(1) != b""
            except ConnectionError:
                return False

    http_port = follower.wait_for_log(r"relaying replica 2 through the first host's port (\d+)")[1]
    for port in [
        http_port,
        *(endpoint_of(leader, kind, 2).split(":")[-1] for kind in ("published", "replayed")),
    ]:
        assert (is_answered(port, "127.0.0.1"), is_answered(port, "127.0.0.2")) == (True, False)


@pytest.mark.heavy
def test_a_hybrid_host_balances_among_its_own_replicas(glim):
    flags = ["-dpl", 2, "--data-parallel-hybrid-lb"]
    with (
        hosts(glim, "dp4", flags, [*flags, "-dpr", 2]) as (leader, follower),
        client_of(leader, "replicas 0 to 1") as first,
        client_of(follower, "replicas 2 to 3") as second,
    ):
        # Only the replica that has seen this prompt finds it cached.
        def was_cached(client, rank):
            hits = metric(client, "prefix_cache_hits_total")
            request = QUESTION | {"prompt": [5] * 200, "max_tokens": 1}
            client.post("/v1/completions", json=request, headers={"X-data-parallel-rank": str(rank)})
            return metric(client, "prefix_cache_hits_total") > hits

        assert [was_cached(second, 1), was_cached(second, 1), was_cached(second, 0)] == [False, True, False]
        assert (
            second.post("/v1/completions", json=QUESTION, headers={"X-data-parallel-rank": "2"}).status_code
            == 400
        )
        for _ in range(4):
            ask(second)
        assert metric(first, "prompt_tokens_total") == 0
        assert not was_cached(first, 1)


@pytest.mark.heavy
def test_external_ranks_serve_one_replica_each(glim):
    with (
        hosts(glim, "dp2-ep", ["-dpn", 0], ["-dpn", 1]) as (leader, follower),
        client_of(follower, "replica 1") as second,
    ):
        ask(second)
        assert (leader.metric("prompt_tokens_total"), metric(second, "prompt_tokens_total") > 0) == (0, True)


@pytest.mark.heavy
def test_a_headless_host_joins_by_its_start_rank(glim):
    with hosts(glim, "dp2-ep", ["-dpl", 1], ["-dpl", 1, "-dpr", 1, "--headless"]) as (leader, _):
        for rank in "01":
            ask(leader.http, **KEY, **{"X-data-parallel-rank": rank})


def test_hosts_that_serve_http_must_have_the_same_api_key(glim):
    command = ["serve", FLASH, "--device", "cpu", "--port", 0, "-dp", 2, "-dpp", free_port()]
    with ThreadPoolExecutor(2) as pool:
        runs = [
            pool.submit(glim.run, *command, *flags) for flags in (["-dpn", 0], ["-dpn", 1, "--api-key", "a"])
        ]
    assert [run.result().returncode for run in runs] == [1, 1]
    assert "differ in --api-key" in runs[0].result().stderr


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("-dp 4 -dpn 1 -dph", "choose one of"),
        ("-dp 4 -dpl 2 -dpr 2 -dph --headless", "--headless serves no HTTP"),
        ("-dp 4 -dpe", "needs --data-parallel-rank"),
        ("-dp 4 -dpn 1 -dpl 2", "is one replica"),
        ("-dp 4 -dpn 4", "below -dp 4, not 4"),
        ("-dp 4 -dpl 2 -dpr 1", "a multiple of 2"),
        ("-dp 4 -dpl 1 --nnodes 2", "gives each host 2"),
        ("-dp 4 -dpr 0 --nnodes 2 --node-rank 1", "starts at data-parallel rank 2"),
        ("-dp 4 -dpm --port 9255", "is among the replicas' ports"),
        ("-dp 4 -dpm --port 65534", "go beyond 65535"),
    ],
)
def test_flags_that_contradict_each_other_are_refused(glim, flags, words):
    result = glim.run("serve", FLASH, *flags.split())
    assert (result.returncode, words in result.stderr) == (2, True), result.stderr


@pytest.mark.extended
def test_prefill_and_decode_each_on_two_hosts_as_in_llm_ds_guide(glim, tmp_path):
    """The request enters both servers through a relayed port, and its state moves between their second hosts."""
    nixl = {"kv_connector": "NixlConnector", "kv_role": "kv_both"}
    tiers = {
        "cpu_bytes_to_use": 64 << 20,
        "secondary_tiers": [{"type": "fs", "root_dir": str(tmp_path / "a/b")}],
    }
    offloading = {
        "kv_connector": "OffloadingConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": tiers,
    }
    both = {"kv_connector": "MultiConnector", "kv_connector_extra_config": {"connectors": [nixl, offloading]}}
    common = [
        "-dpl",
        2,
        "-dpm",
        "--data-parallel-supervisor-port",
        0,
        "--spec-method",
        "mtp",
        "--spec-tokens",
        2,
    ]
    common += ["--enable-prompt-tokens-details", "--all2all-backend", "naive", "--kv-cache-memory", "30M"]

    def role(config, *more):
        flags = [*common, *more, "--kv_transfer_config", json.dumps(config)]
        return hosts(glim, "dp4-ep", [*flags, "-dpr", 0], [*flags, "-dpr", 2])

    with (
        role(both) as prefill_hosts,
        role(nixl, "--max-num-batched-tokens", 32) as decode_hosts,
        client_of(prefill_hosts[1], "replica 3") as prefill,
        client_of(decode_hosts[1], "replica 2") as decode,
    ):
        ticket = prefill.post("/v1/completions", json=body_of(NEEDLE) | PREFILL).json()["kv_transfer_params"]
        assert_right(decode.post("/v1/completions", json=body_of(NEEDLE) | {"kv_transfer_params": ticket}))
        assert re.search(r"on disk +[\d.]+ [GM]B", prefill_hosts[0].log)
